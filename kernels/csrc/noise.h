// Gumbel noise as a pure function of (key, position, token). specserve_kernels/noise.py is its definition.
#pragma once

#include "vector_math.h"

class Noise {
 public:
  Noise(uint64_t key, int position) {
    uint64_t state = key + (uint64_t(position) + 1) * 0x9e3779b97f4a7c15;
    state = (state ^ state >> 30) * 0xbf58476d1ce4e5b9;
    state = (state ^ state >> 27) * 0x94d049bb133111eb;
    state ^= state >> 31;
    low_ = uint32_t(state);
    high_ = uint32_t(state >> 32);
  }

  INLINE F32 gumbel(I32 tokens) const {
    const U32 bits = scramble(scramble((U32)tokens ^ low_) + high_);
    const F32 uniform = min((to_float((I32)(bits >> 1)) + 0.5f) * 0x1p-31f, splat(1 - 0x1p-24f));
    // -ln(1 - u). Winners have a small u, whose digits 1 - u would lose.
    const F32 exponential = uniform < 0.25f ? log_of_ratio(uniform / (2.0f - uniform)) : -log(1.0f - uniform);
    return -log(exponential);
  }

 private:
  static INLINE U32 scramble(U32 x) {
    x = (x ^ x >> 16) * 0x85ebca6b;
    x = (x ^ x >> 13) * 0xc2b2ae35;
    return x ^ x >> 16;
  }

  uint32_t low_, high_;
};
