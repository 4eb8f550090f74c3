// Elementary functions and row reductions. They do not call libm, whose results vary between systems.
#pragma once

#include <cmath>
#include <initializer_list>

#include "simd.h"

constexpr float INFINITE = __builtin_inff();

// ln 2 in two parts; the first has few enough bits that its product with an exponent is exact.
constexpr float LN2_HIGH = 0x1.62e4p-1f, LN2_LOW = 0x1.7f7d1cp-20f;

// The nearest integer, for magnitudes under 2^22: adding 1.5 * 2^23 leaves it in the low mantissa bits.
INLINE I32 round_to_int(F32 x) { return (I32)(x + 0x1.8p23f) - 0x4b400000; }

// Relative error under 2e-7. Exactly 0 below -87, so also at minus infinity; saturates above 88.
INLINE F32 exp(F32 x) {
  const F32 clamped = min(max(x, splat(-87.0f)), splat(88.0f));
  const I32 exponent = round_to_int(clamped * 1.44269504f);
  const F32 whole = to_float(exponent);
  const F32 rest = madd(whole, splat(-LN2_LOW), madd(whole, splat(-LN2_HIGH), clamped));
  F32 series = splat(1.0f / 5040);
  UNROLL for (float term : {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1.0f, 1.0f})
    series = madd(series, rest, splat(term));
  return x < -87.0f ? F32{} : series * (F32)((exponent + 127) << 23);
}

// ln((1 + s) / (1 - s)), for |s| up to 0.18.
INLINE F32 log_of_ratio(F32 s) {
  F32 series = splat(2.0f / 9);
  UNROLL for (float term : {2.0f / 7, 2.0f / 5, 2.0f / 3, 2.0f}) series = madd(series, s * s, splat(term));
  return series * s;
}

// For positive normal x.
INLINE F32 log(F32 x) {
  constexpr int32_t SQRT_HALF = 0x3f3504f3;
  const I32 shifted = (I32)x - SQRT_HALF;
  const F32 mantissa = (F32)((shifted & 0x7fffff) + SQRT_HALF), exponent = to_float(shifted >> 23);
  const F32 fraction = log_of_ratio((mantissa - 1.0f) / (mantissa + 1.0f));
  return madd(exponent, splat(LN2_HIGH), madd(exponent, splat(LN2_LOW), fraction));
}

INLINE F32 sigmoid(F32 x) { return 1.0f / (1.0f + exp(-x)); }

INLINE F32 silu(F32 x) { return x / (1.0f + exp(-x)); }

// The form with tanh, which is a sigmoid of twice the argument.
INLINE F32 gelu(F32 x) { return x / (1.0f + exp(-1.59576912f * (x + 0.044715f * x * x * x))); }

// `out` may be `x`.
inline void rms_norm(const float* x, const float* weight, float eps, int width, float* out) {
  F32 squares{};
  for (int i = 0; i < width; i += LANES) {
    const F32 value = load_up_to(x + i, width - i);
    squares = madd(value, value, squares);
  }
  const float scale = 1.0f / std::sqrt(sum_lanes(squares) / width + eps);
  for (int i = 0; i < width; i += LANES)
    store_up_to(out + i, load_up_to(x + i, width - i) * scale * load_up_to(weight + i, width - i), width - i);
}

// The next two take a length that is a multiple of LANES; pad with minus infinity.
inline float row_max(const float* x, int length) {
  F32 best = splat(-INFINITE);
  for (int i = 0; i < length; i += LANES) best = max(load<F32>(x + i), best);
  return max_lanes(best);
}

// Writes exp((x - shift) * scale) to `out`, which may be `x`, and returns the sum.
inline float exponentiate(const float* x, int length, float shift, float scale, float* out) {
  F32 total{};
  for (int i = 0; i < length; i += LANES) {
    const F32 value = exp((load<F32>(x + i) - shift) * scale);
    store(out + i, value);
    total += value;
  }
  return sum_lanes(total);
}
