// Activations that are too large to be rounded to 8 bits with the others of their row.
//
// One such value would set the scale of its whole segment, and leave the rest only a few levels. So it is taken out,
// and multiplied in FP32. Whether it is one depends on its own row alone.
#pragma once

#include <algorithm>
#include <cmath>

#include "simd.h"

// Times the row's mean magnitude. The error that an outlier causes grows as its square, and is confined to one segment.
// So a row of four times the width can bear one of twice the size.
constexpr int OUTLIER_RATIO = 10, OUTLIER_RATIO_WIDTH = 2048;
inline float outlier_ratio(int width) { return OUTLIER_RATIO * std::sqrt(std::max(1.0f, float(width) / OUTLIER_RATIO_WIDTH)); }

struct Outlier {
  int32_t input;
  float value;
};

// No more can be so far above the mean. The one is for the rounding of that mean.
constexpr int most_outliers(int width) { return width / OUTLIER_RATIO + 1; }

// Lists them in order, and writes the row with zeros in their place. `x` is padded with zeros to whole vectors.
INLINE int take_outliers(const float* x, int width, float* rest, Outlier* outliers) {
  F32 magnitudes{};
  for (int k = 0; k < width; k += LANES) magnitudes += abs(load<F32>(x + k));
  const float limit = sum_lanes(magnitudes) * outlier_ratio(width) / width;
  int count = 0;
  for (int first = 0; first < width; first += LANES) {
    const F32 values = load<F32>(x + first);
    store(rest + first, values);
    if (max_lanes(abs(values)) <= limit) continue;
    for (int k = first; k < first + LANES && count < most_outliers(width); k++) {
      if (!(__builtin_fabsf(rest[k]) > limit)) continue;
      outliers[count++] = {k, rest[k]};
      rest[k] = 0;
    }
  }
  return count;
}
