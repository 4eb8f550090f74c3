// Vector types and the few primitives that differ between instruction sets.
// The kernels are written once on top of these, with the compiler's vector operators.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(EMULATED_INTRINSICS)
#elif defined(__x86_64__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

#if defined(ISA_AVX512)
constexpr int LANES = 16, REGISTERS = 32;
#elif defined(ISA_AVX2)
constexpr int LANES = 8, REGISTERS = 16;
#elif defined(__aarch64__)
constexpr int LANES = 4, REGISTERS = 32;
#else
constexpr int LANES = 4, REGISTERS = 16;
#endif

constexpr int CACHE_LINE = 64;

using F32 = float __attribute__((vector_size(LANES * 4)));
using I32 = int32_t __attribute__((vector_size(LANES * 4)));
using U32 = uint32_t __attribute__((vector_size(LANES * 4)));
using I16 = int16_t __attribute__((vector_size(LANES * 2)));
using U16 = uint16_t __attribute__((vector_size(LANES * 2)));
using I8Pairs = int8_t __attribute__((vector_size(LANES * 2)));
using I16Pairs = int16_t __attribute__((vector_size(LANES * 4)));

constexpr int ceil_div(int a, int b) { return (a + b - 1) / b; }
constexpr int round_up(int a, int b) { return ceil_div(a, b) * b; }

// Not memcpy, which GCC carries out in integer registers: sums loaded that way end up on the stack.
template <class T>
struct __attribute__((packed, may_alias)) Unaligned {
  T value;
};

template <class T>
INLINE T load(const void* from) {
  return static_cast<const Unaligned<T>*>(from)->value;
}

template <class T>
INLINE void store(void* to, T value) {
  static_cast<Unaligned<T>*>(to)->value = value;
}

// A row's tail goes through the same vector instructions as its body, padded with zeros.
INLINE F32 load_up_to(const float* from, int count) {
  if (count >= LANES) return load<F32>(from);
  F32 value{};
  if (count > 0) std::memcpy(&value, from, count * sizeof(float));
  return value;
}

INLINE void store_up_to(float* to, F32 value, int count) {
  if (count >= LANES) return store(to, value);
  if (count > 0) std::memcpy(to, &value, count * sizeof(float));
}

INLINE F32 splat(float value) { return value - F32{}; }
INLINE I32 splat(int32_t value) { return value - I32{}; }
INLINE F32 to_float(I32 value) { return __builtin_convertvector(value, F32); }
INLINE F32 max(F32 a, F32 b) { return a > b ? a : b; }  // b where a is NaN
INLINE F32 min(F32 a, F32 b) { return a < b ? a : b; }
INLINE F32 abs(F32 a) { return (F32)((I32)a & 0x7fffffff); }

INLINE I32 lane_ids() {
  constexpr int32_t ids[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<I32>(ids);
}

template <class Vector>
INLINE auto sum_lanes(Vector value) {
  auto total = value[0];
  for (int lane = 1; lane < LANES; lane++) total += value[lane];
  return total;
}

INLINE float max_lanes(F32 value) {
  float best = value[0];
  for (int lane = 1; lane < LANES; lane++) best = value[lane] > best ? value[lane] : best;
  return best;
}

// madd:         a * b + c.
// accumulate:   the same bits, for the running sums of an inner loop.
// upper_halves: each 32-bit lane with its low 16 bits cleared.
// widen:        each 16-bit lane zero-extended, or each 8-bit lane sign-extended.
// dot_int16:    sum plus, in each lane, the products of the two int16 pairs.
// dot_bfloat16: the same for pairs of BF16.
#if defined(ISA_AVX512) || defined(ISA_AVX2)

// A tile keeps nearly all registers busy. Given intrinsics, GCC reorders it and spills its sums to the stack.
#if !defined(EMULATED_INTRINSICS)
#define ADD_INTO(sum, instruction, a, b) asm volatile(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define MULTIPLY_AND_ADD_INTO(sum, instruction, a, b, products) \
  asm volatile(#instruction " %3, %2, %1; vpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b))
#endif

INLINE F32 accumulate(F32 a, F32 b, F32 sum) {
  ADD_INTO(sum, vfmadd231ps, a, b);
  return sum;
}

INLINE I32 dot_int16(I32 a, I32 b, I32 sum) {
#if defined(ISA_VNNI)
  ADD_INTO(sum, vpdpwssd, a, b);
#else
  I32 products;
  MULTIPLY_AND_ADD_INTO(sum, vpmaddwd, a, b, products);
#endif
  return sum;
}

#if defined(ISA_BF16)
INLINE F32 dot_bfloat16(I32 a, I32 b, F32 sum) {
  ADD_INTO(sum, vdpbf16ps, a, b);
  return sum;
}
#endif

#if defined(ISA_AVX512)
INLINE F32 madd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
INLINE U32 upper_halves(U32 a) { return a & 0xffff0000; }
INLINE U32 widen(U16 a) { return (U32)_mm512_cvtepu16_epi32((__m256i)a); }
INLINE I32 widen(I8Pairs a) { return (I32)_mm512_cvtepi8_epi16((__m256i)a); }
INLINE F32 from_float16(U16 a) { return _mm512_cvtph_ps((__m256i)a); }
#else
INLINE F32 madd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
// The mask is read from memory each time, because a tile has no register left for it.
INLINE U32 upper_halves(U32 a) {
  static constexpr U32 MASK = U32{} + 0xffff0000;
  asm("vpand %1, %0, %0" : "+x"(a) : "m"(MASK));
  return a;
}
INLINE U32 widen(U16 a) { return (U32)_mm256_cvtepu16_epi32((__m128i)a); }
INLINE I32 widen(I8Pairs a) { return (I32)_mm256_cvtepi8_epi16((__m128i)a); }
INLINE F32 from_float16(U16 a) { return _mm256_cvtph_ps((__m128i)a); }
#endif

#else

INLINE U32 widen(U16 a) { return __builtin_convertvector(a, U32); }
INLINE I32 widen(I8Pairs a) { return (I32) __builtin_convertvector(a, I16Pairs); }

#if defined(__aarch64__)
INLINE F32 madd(F32 a, F32 b, F32 c) { return (F32)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b); }
INLINE F32 from_float16(U16 a) { return (F32)vcvt_f32_f16((float16x4_t)a); }
INLINE I32 dot_int16(I32 a, I32 b, I32 sum) {
  const int16x8_t x = (int16x8_t)a, y = (int16x8_t)b;
  return sum + (I32)vpaddq_s32(vmull_s16(vget_low_s16(x), vget_low_s16(y)), vmull_high_s16(x, y));
}
#else
INLINE F32 madd(F32 a, F32 b, F32 c) { return a * b + c; }
// Finite values only. Subnormals go through an integer, since the kernels flush subnormal floats.
INLINE F32 from_float16(U16 a) {
  const I32 bits = (I32)widen(a), magnitude = bits & 0x7fff;
  const F32 value = magnitude < 0x400 ? to_float(magnitude) * 0x1p-24f : (F32)((magnitude << 13) + (112 << 23));
  return (F32)((U32)value | (U32)(bits & 0x8000) << 16);
}
INLINE I32 dot_int16(I32 a, I32 b, I32 sum) {
  return sum + ((I32)((U32)a << 16) >> 16) * ((I32)((U32)b << 16) >> 16) + (a >> 16) * (b >> 16);
}
#endif

INLINE F32 accumulate(F32 a, F32 b, F32 sum) { return madd(a, b, sum); }
INLINE U32 upper_halves(U32 a) { return a & 0xffff0000; }

#endif
