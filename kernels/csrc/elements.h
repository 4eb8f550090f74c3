// The floating-point types that weights and KV are stored in: `read` widens LANES of them to FP32, short of a factor
// READ_SCALE, and `narrow` rounds LANES floats to the nearest stored value, ties to even.
#pragma once

#include "api.h"
#include "vector_math.h"

// Saturates, because one infinite key would turn every later row of its request into NaN.
template <int EXPONENT_BITS, int FRACTION_BITS>
INLINE U32 round_to_small_float(F32 value, float largest) {
  constexpr int BIAS = (1 << (EXPONENT_BITS - 1)) - 1, DROPPED = 23 - FRACTION_BITS;
  constexpr float SMALLEST_NORMAL = 1.0f / (1 << (BIAS - 1));
  const F32 magnitude = min(abs(value), splat(largest));
  const U32 bits = (U32)magnitude;
  const U32 normal = (bits - ((127 - BIAS) << 23) + ((1 << (DROPPED - 1)) - 1) + (bits >> DROPPED & 1)) >> DROPPED;
  const U32 subnormal = (U32)round_to_int(magnitude * ((1 << FRACTION_BITS) / SMALLEST_NORMAL));
  return (magnitude < SMALLEST_NORMAL ? subnormal : normal) | (U32)value >> 31 << (EXPONENT_BITS + FRACTION_BITS);
}

struct Float32 {
  using Stored = float;
  static constexpr float READ_SCALE = 1;
  static INLINE F32 read(const void* from) { return load<F32>(from); }
  static INLINE F32 narrow(F32 value) { return value; }
};

struct Bfloat16 {
  using Stored = uint16_t;
  static constexpr float READ_SCALE = 1;
#if defined(__aarch64__)
  // One instruction, where GCC 12 would widen and then shift.
  static INLINE F32 read(const void* from) { return (F32)vshll_n_u16(load<U16>(from), 16); }
#else
  static INLINE F32 read(const void* from) { return (F32)(widen(load<U16>(from)) << 16); }
#endif
  static INLINE U16 narrow(F32 value) {
    const U32 bits = (U32)value;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, U16);
  }
};

struct Float16 {
  using Stored = uint16_t;
  static constexpr float READ_SCALE = 1;
  static INLINE F32 read(const void* from) { return from_float16(load<U16>(from)); }
  static INLINE U16 narrow(F32 value) { return __builtin_convertvector(round_to_small_float<5, 10>(value, 65504), U16); }
};

// Read as an FP16 whose top exponent bit is clear, which is right for subnormals too.
struct Float8E4M3 {
  using Stored = uint8_t;
  static constexpr float READ_SCALE = 256, LARGEST = 448;
  static INLINE F32 read(const void* from) { return from_float16(widen(load<I8>(from)) << 7 & 0xbfff); }
  static INLINE U8 narrow(F32 value) { return __builtin_convertvector(round_to_small_float<4, 3>(value, LARGEST), U8); }
};

// The upper byte of an FP16.
struct Float8E5M2 {
  using Stored = uint8_t;
  static constexpr float READ_SCALE = 1, LARGEST = 57344;
  static INLINE F32 read(const void* from) { return from_float16(widen(load<I8>(from)) << 8); }
  static INLINE U8 narrow(F32 value) { return __builtin_convertvector(round_to_small_float<5, 2>(value, LARGEST), U8); }
};

template <class Visitor>
void with_element(ElementType type, Visitor visit) {
  if (type == BFLOAT16) return visit(Bfloat16{});
  if (type == FLOAT16) return visit(Float16{});
  if (type == E4M3) return visit(Float8E4M3{});
  if (type == E5M2) return visit(Float8E5M2{});
  visit(Float32{});
}
