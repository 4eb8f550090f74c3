cmake_minimum_required(VERSION 3.20)
project(specserve_kernels LANGUAGES CXX)

set(SPECSERVE_EMULATION_HEADER "" CACHE FILEPATH
    "Build only the AVX-512 paths, for any x86 processor, with this header standing in for their instructions")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()
find_package(Threads REQUIRED)

# The compiler must not fuse a multiply with an add by itself: it could do so in one tile shape and
# not in another, and a row's bits would then depend on its batch.
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=off -fno-math-errno)

# With these, GCC leaves a tile's sums in their registers between its loops: a tenth faster on 4-bit weights.
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  set_source_files_properties(csrc/matmul.cpp PROPERTIES COMPILE_OPTIONS "-fira-region=one;-fno-tree-ch")
endif()

# A library per instruction set, so that the linker can never hand one set's inline function to another.
function(add_kernel_library isa)
  cmake_parse_arguments(ARG "" "" "DEFINE;FLAGS" ${ARGN})
  add_library(${isa} MODULE
    csrc/attention.cpp csrc/copies.cpp csrc/layout.cpp csrc/matmul.cpp csrc/pack.cpp csrc/peak.cpp csrc/rope.cpp
    csrc/activate.cpp csrc/lora.cpp csrc/recurrent.cpp
    csrc/routing.cpp csrc/runtime.cpp csrc/sampling.cpp csrc/thread_pool.cpp csrc/trees.cpp csrc/collectives.cpp)
  target_compile_definitions(${isa} PRIVATE ${ARG_DEFINE})
  target_compile_options(${isa} PRIVATE ${ARG_FLAGS})
  target_link_libraries(${isa} PRIVATE Threads::Threads)
  set_target_properties(${isa} PROPERTIES PREFIX "libspecserve_" SUFFIX ".so")
  install(TARGETS ${isa} LIBRARY DESTINATION specserve_kernels/cpu)
endfunction()

set(AVX2 -mavx2 -mfma -mf16c)
set(AVX512 ${AVX2} -mavx512f -mavx512bw -mavx512dq -mavx512vl)

if(SPECSERVE_EMULATION_HEADER)
  # -O1 unrolls the tiles, which takes five times as long to compile.
  set(EMULATED -Og -include ${SPECSERVE_EMULATION_HEADER})
  add_kernel_library(avx512 DEFINE ISA_AVX512 FLAGS ${EMULATED})
  add_kernel_library(avx512_vnni DEFINE ISA_AVX512 ISA_VNNI FLAGS ${EMULATED})
  add_kernel_library(avx512_bf16 DEFINE ISA_AVX512 ISA_VNNI ISA_BF16 FLAGS ${EMULATED})
  return()
endif()

add_kernel_library(portable)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "^(x86_64|AMD64|amd64)$")
  add_kernel_library(avx2 DEFINE ISA_AVX2 FLAGS ${AVX2})
  add_kernel_library(avx512 DEFINE ISA_AVX512 FLAGS ${AVX512})
  add_kernel_library(avx512_vnni DEFINE ISA_AVX512 ISA_VNNI FLAGS ${AVX512} -mavx512vnni)
  add_kernel_library(avx512_bf16 DEFINE ISA_AVX512 ISA_VNNI ISA_BF16 FLAGS ${AVX512} -mavx512vnni -mavx512bf16)
elseif(CMAKE_SYSTEM_PROCESSOR MATCHES "^(aarch64|arm64)$")
  add_kernel_library(neon_dotprod DEFINE ISA_DOTPROD FLAGS -march=armv8.2-a+dotprod)
endif()
