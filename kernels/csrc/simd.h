// Vector types and the few primitives that differ between instruction sets.
// The kernels are written once on top of these, with the compiler's vector operators.
#pragma once

#include <cstdint>
#include <cstring>

#if defined(EMULATED_INTRINSICS)
#elif defined(__x86_64__)
// GCC 12 warns about the placeholder operands in its own AVX-512 intrinsics.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#if !defined(__clang__)
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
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
using I8 = int8_t __attribute__((vector_size(LANES)));
using U8 = uint8_t __attribute__((vector_size(LANES)));
using I16 = int16_t __attribute__((vector_size(LANES * 2)));
using U16 = uint16_t __attribute__((vector_size(LANES * 2)));
using I8Pairs = int8_t __attribute__((vector_size(LANES * 2)));
using I16Pairs = int16_t __attribute__((vector_size(LANES * 4)));
using U16Pairs = uint16_t __attribute__((vector_size(LANES * 4)));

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

// Combines the two halves of a vector until four lanes are left.
template <class Lane, class Vector, class Combine>
INLINE auto fold_to_four(Vector value, Combine combine) {
  if constexpr (sizeof(Vector) == 4 * sizeof(Lane)) {
    return value;
  } else {
    typedef Lane Half __attribute__((vector_size(sizeof(Vector) / 2)));
    Half halves[2];
    std::memcpy(halves, &value, sizeof value);
    return fold_to_four<Lane>(combine(halves[0], halves[1]), combine);
  }
}

INLINE float max_lanes(F32 value) {
  const auto larger = [](auto a, auto b) { return a > b ? a : b; };
  const auto four = fold_to_four<float>(value, larger);
  return larger(larger(four[0], four[1]), larger(four[2], four[3]));
}

// A scalar that multiplies every lane. NEON's multiplications take it from one lane, which saves the broadcast.
#if defined(__aarch64__)
using F32Factor = float;
using I32Factor = int32_t;
template <class Scalar>
INLINE Scalar factor(Scalar value) {
  return value;
}
#else
using F32Factor = F32;
using I32Factor = I32;
template <class Scalar>
INLINE auto factor(Scalar value) {
  return splat(value);
}
#endif

// The first or the second int16 of each lane's pair. The two are neighbours, except on Arm: NEON widens and
// multiplies half a vector at a time, so there the first of every pair is in the lower half.
#if defined(__aarch64__)
INLINE I32 one_of_pairs(I32 pairs, int which) {
  return which ? vmovl_high_s16((int16x8_t)pairs) : vmovl_s16(vget_low_s16((int16x8_t)pairs));
}
#else
INLINE I32 one_of_pairs(I32 pairs, int which) { return (I32)((U32)pairs << (which ? 0 : 16)) >> 16; }
#endif

// madd:         a * b + c.
// accumulate:   the same bits, for the running sums of an inner loop.
// masked:       each 32-bit lane and a constant.
// widen:        each 16-bit lane zero-extended, or each 8-bit lane sign-extended.
// widen_bytes:  LANES bytes from memory, each zero-extended to a lane.
// look_up_bytes: for each byte of `indexes`, which is under 16, that entry of a table. Not in the portable library for x86.
// dot_int16:    sum plus, in each lane, the products of the two int16 pairs.
// dot_bfloat16: the same for pairs of BF16.
// dot_bytes:    the same for four bytes of `a` and four signed ones of `b`. With VNNI those of `a` are unsigned, and
//               otherwise they must be under 128. Without VNNI or SDOT, a lane of the sum is two int16, for the first
//               and the last two bytes, which wrap around.
#if defined(ISA_AVX512) || defined(ISA_AVX2)

// A tile keeps nearly all registers busy. Given intrinsics, GCC reorders it and spills its sums to the stack.
#if !defined(EMULATED_INTRINSICS)
#define ADD_INTO(sum, instruction, a, b) asm volatile(#instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#define MULTIPLY_AND_ADD_INTO(sum, multiply, add, a, b, products) \
  asm volatile(#multiply " %3, %2, %1; " #add " %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b))
#endif

// For the two ends of a running sum. Left to itself, GCC copies every sum to another register at both.
#if defined(EMULATED_INTRINSICS)
INLINE I32 fresh_sum() { return I32{}; }
INLINE F32 sum_to_float(I32 sum) { return to_float(sum); }
#else
INLINE I32 fresh_sum() {
  I32 sum;
  asm volatile("vxorps %x0, %x0, %x0" : "=v"(sum));
  return sum;
}
INLINE F32 sum_to_float(I32 sum) {
  asm volatile("vcvtdq2ps %0, %0" : "+v"(sum));
  return (F32)sum;
}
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
  MULTIPLY_AND_ADD_INTO(sum, vpmaddwd, vpaddd, a, b, products);
#endif
  return sum;
}

INLINE I32 dot_bytes(I32 a, I32 b, I32 sum) {
#if defined(ISA_VNNI)
  ADD_INTO(sum, vpdpbusd, a, b);
#else
  I32 products;
  MULTIPLY_AND_ADD_INTO(sum, vpmaddubsw, vpaddw, a, b, products);
#endif
  return sum;
}

INLINE I32 add_int16_pairs(I32 sum) {
  static constexpr I32 ONES = I32{} + 0x10001;
#if defined(EMULATED_INTRINSICS)
  return dot_int16(sum, ONES, I32{});
#else
  asm volatile("vpmaddwd %1, %0, %0" : "+v"(sum) : "m"(ONES));
  return sum;
#endif
}

#if defined(ISA_BF16)
INLINE F32 dot_bfloat16(I32 a, I32 b, F32 sum) {
  ADD_INTO(sum, vdpbf16ps, a, b);
  return sum;
}
#endif

#if defined(ISA_AVX512)
INLINE F32 madd(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
template <uint32_t BITS>
INLINE U32 masked(U32 a) {
  return a & BITS;
}
INLINE U16 widen(I8 a) { return (U16)_mm256_cvtepi8_epi16((__m128i)a); }
INLINE U32 widen(U16 a) { return (U32)_mm512_cvtepu16_epi32((__m256i)a); }
INLINE I32 widen(I8Pairs a) { return (I32)_mm512_cvtepi8_epi16((__m256i)a); }
INLINE U32 widen_bytes(const void* from) { return (U32)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)from)); }
INLINE I32 look_up_bytes(const void* table, U32 indexes) {
  return (I32)_mm512_shuffle_epi8(_mm512_broadcast_i32x4(_mm_loadu_si128((const __m128i*)table)), (__m512i)indexes);
}
INLINE F32 from_float16(U16 a) { return _mm512_cvtph_ps((__m256i)a); }
#else
INLINE F32 madd(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
// The mask is read from memory each time, because a tile has no register left for it.
template <uint32_t BITS>
INLINE U32 masked(U32 a) {
  static constexpr U32 MASK = U32{} + BITS;
  asm("vpand %2, %1, %0" : "=x"(a) : "x"(a), "m"(MASK));
  return a;
}
INLINE U16 widen(I8 a) { return (U16)_mm_cvtepi8_epi16(_mm_cvtsi64_si128((long long)a)); }
INLINE U32 widen(U16 a) { return (U32)_mm256_cvtepu16_epi32((__m128i)a); }
INLINE I32 widen(I8Pairs a) { return (I32)_mm256_cvtepi8_epi16((__m128i)a); }
INLINE U32 widen_bytes(const void* from) { return (U32)_mm256_cvtepu8_epi32(_mm_loadu_si64(from)); }
INLINE I32 look_up_bytes(const void* table, U32 indexes) {
  return (I32)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(_mm_loadu_si128((const __m128i*)table)), (__m256i)indexes);
}
INLINE F32 from_float16(U16 a) { return _mm256_cvtph_ps((__m128i)a); }
#endif

#elif defined(__aarch64__)

// As on x86, GCC reorders a tile's intrinsics and spills its sums. It does keep these in their order.
INLINE F32 accumulate(F32 a, float b, F32 sum) {
  asm volatile("fmla %0.4s, %1.4s, %2.s[0]" : "+w"(sum) : "w"(a), "w"(b));
  return sum;
}

// A 16-bit lane can be taken only from the first 16 registers, which "x" asks for. Clang allows that only for a
// whole vector, and GCC would spend an instruction on making one.
INLINE I32 dot_int16(I32 a, int32_t b, I32 sum) {
#if defined(__clang__)
  const I32 pair = __builtin_shufflevector(I32{b}, I32{}, 0, -1, -1, -1);  // -1 leaves a lane undefined
#else
  const int32_t pair = b;
#endif
  asm volatile("smlal %0.4s, %1.4h, %2.h[0]" : "+w"(sum) : "w"(a), "x"(pair));
  asm volatile("smlal2 %0.4s, %1.8h, %2.h[1]" : "+w"(sum) : "w"(a), "x"(pair));
  return sum;
}

INLINE I32 dot_bytes(I32 a, int32_t b, I32 sum) {
#if defined(ISA_DOTPROD)
  asm volatile("sdot %0.4s, %1.16b, %2.4b[0]" : "+w"(sum) : "w"(a), "w"(b));
#else
  const I16Pairs x = (I16Pairs)a, y = (I16Pairs)splat(b);
  asm volatile("mla %0.8h, %1.8h, %2.8h" : "+w"(sum) : "w"(x & 0xff), "w"(y << 8 >> 8));
  asm volatile("mla %0.8h, %1.8h, %2.8h" : "+w"(sum) : "w"(x >> 8), "w"(y >> 8));
#endif
  return sum;
}

INLINE F32 madd(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
INLINE F32 accumulate(F32 a, F32 b, F32 sum) { return madd(a, b, sum); }
INLINE F32 accumulate(float a, F32 b, F32 sum) { return accumulate(b, a, sum); }
INLINE I32 add_int16_pairs(I32 sum) { return vpaddlq_s16((int16x8_t)sum); }
INLINE I32 fresh_sum() { return I32{}; }
INLINE F32 sum_to_float(I32 sum) { return to_float(sum); }
template <uint32_t BITS>
INLINE U32 masked(U32 a) {
  return a & BITS;
}
// GCC 12 turns the generic conversions into a load and a move for each lane.
INLINE U16 widen(I8 a) {
  U16 wide;
  asm("sxtl %0.8h, %1.8b" : "=w"(wide) : "w"((int32_t)a));
  return wide;
}
INLINE U32 widen(U16 a) { return vmovl_u16(a); }
INLINE I32 widen(I8Pairs a) { return (I32)vmovl_s8(a); }
INLINE U32 widen_bytes(const void* from) { return widen(widen(load<I8>(from))) & 0xff; }
INLINE I32 look_up_bytes(const void* table, U32 indexes) {
  return (I32)vqtbl1q_u8(vld1q_u8((const uint8_t*)table), (uint8x16_t)indexes);
}
INLINE F32 from_float16(U16 a) { return vcvt_f32_f16((float16x4_t)a); }

#else

INLINE U16 widen(I8 a) { return __builtin_convertvector(a, U16); }
INLINE U32 widen(U16 a) { return __builtin_convertvector(a, U32); }
INLINE I32 widen(I8Pairs a) { return (I32) __builtin_convertvector(a, I16Pairs); }
INLINE U32 widen_bytes(const void* from) { return __builtin_convertvector(load<U8>(from), U32); }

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

INLINE I32 add_int16_pairs(I32 sum) { return dot_int16(sum, splat(0x10001), I32{}); }
INLINE I32 fresh_sum() { return I32{}; }
INLINE F32 sum_to_float(I32 sum) { return to_float(sum); }
INLINE F32 accumulate(F32 a, F32 b, F32 sum) { return madd(a, b, sum); }
template <uint32_t BITS>
INLINE U32 masked(U32 a) {
  return a & BITS;
}
INLINE I32 dot_bytes(I32 a, I32 b, I32 sum) {
  const U16Pairs x = (U16Pairs)a, even = (U16Pairs)((I16Pairs)((U16Pairs)b << 8) >> 8), odd = (U16Pairs)((I16Pairs)b >> 8);
  return (I32)((U16Pairs)sum + (x & 0xff) * even + (x >> 8) * odd);
}

#endif

// `dot_bytes` from a sum of zero.
INLINE I32 multiply_bytes(I32 a, I32Factor b) {
#if (defined(ISA_AVX2) || defined(ISA_AVX512)) && !defined(ISA_VNNI) && !defined(EMULATED_INTRINSICS)
  I32 products;
  asm volatile("vpmaddubsw %2, %1, %0" : "=v"(products) : "v"(a), "v"(b));
  return products;
#else
  return dot_bytes(a, b, fresh_sum());
#endif
}
