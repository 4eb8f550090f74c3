// The floating-point types that weights and KV are stored in: `read` widens LANES of them to FP32,
// `narrow` rounds LANES floats to the nearest stored value, ties to even.
#pragma once

#include "api.h"
#include "vector_math.h"

struct Float32 {
  using Stored = float;
  static INLINE F32 read(const void* from) { return load<F32>(from); }
  static INLINE F32 narrow(F32 value) { return value; }
};

struct Bfloat16 {
  using Stored = uint16_t;
  static INLINE F32 read(const void* from) { return (F32)(widen(load<U16>(from)) << 16); }
  static INLINE U16 narrow(F32 value) {
    const U32 bits = (U32)value;
    return __builtin_convertvector((bits + 0x7fff + (bits >> 16 & 1)) >> 16, U16);
  }
};

struct Float16 {
  using Stored = uint16_t;
  static INLINE F32 read(const void* from) { return from_float16(load<U16>(from)); }
  // Saturates, because one infinite key would turn every later row of its request into NaN.
  static INLINE U16 narrow(F32 value) {
    const F32 magnitude = min(abs(value), splat(65504.0f));
    const U32 bits = (U32)magnitude;
    const U32 normal = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
    const U32 subnormal = (U32)round_to_int(magnitude * 0x1p24f);
    return __builtin_convertvector((magnitude < 0x1p-14f ? subnormal : normal) | ((U32)value >> 16 & 0x8000), U16);
  }
};

template <class Visitor>
void with_element(ElementType type, Visitor visit) {
  if (type == BFLOAT16) return visit(Bfloat16{});
  if (type == FLOAT16) return visit(Float16{});
  visit(Float32{});
}
