// Weights without scales. weight_formats.h describes what a format provides.
#pragma once

#include "elements.h"

constexpr int PANEL = 2 * LANES;
// A block of weights stays in L1 while all rows pass over it.
constexpr int K_BLOCK = 256;
// Inputs are padded with zeros to this multiple, which lets the inner loop run unrolled with no tail.
constexpr int K_ALIGN = 16;

struct FloatActivations {
  using Word = float;
  using Operand = F32;
  using Sum = F32;
  static constexpr int K_STEP = 1, MAX_SEGMENT = K_BLOCK;

  static INLINE F32 dot(F32 weights, F32Factor word, F32 sum) { return accumulate(weights, word, sum); }
  static INLINE void encode(const float* x, int count, Word* words) { std::memcpy(words, x, count * sizeof(float)); }
};

template <class Element>
struct FloatWeights : FloatActivations {
  using Stored = typename Element::Stored;
  static constexpr int BITS = 8 * sizeof(Stored);
  static constexpr bool QUANTIZED = false, IS_FP4 = false, TAKES_OUTLIERS = false, SHARES_UNPACKING = false;

  static INLINE void put(Stored* steps, int k, int column, Stored weight) { steps[k * PANEL + column] = weight; }
  static INLINE void read(const Stored* steps, int step, F32& a, F32& b) {
    a = Element::read(steps + step * PANEL);
    b = Element::read(steps + step * PANEL + LANES);
  }
};

// The place of a weight where a step holds two inputs, in the order that `one_of_pairs` reads.
#if defined(__aarch64__)
constexpr int paired_index(int k, int column) {
  return k / 2 * 2 * PANEL + (column / LANES * 2 + k % 2) * LANES + column % LANES;
}
#else
constexpr int paired_index(int k, int column) { return (k / 2 * PANEL + column) * 2 + k % 2; }
#endif

#if defined(ISA_BF16)
// Rounded to BF16, as in any BF16 model on a GPU.
struct Bfloat16Activations {
  using Word = int32_t;
  using Operand = I32;
  using Sum = F32;
  static constexpr int K_STEP = 2, MAX_SEGMENT = K_BLOCK;

  static INLINE F32 dot(I32 weights, I32 word, F32 sum) { return dot_bfloat16(weights, word, sum); }
  static INLINE void encode(const float* x, int count, Word* words) {
    for (int k = 0; k < count; k += LANES) store(words + k / 2, Bfloat16::narrow(load<F32>(x + k)));
  }
};

struct Bfloat16Weights : Bfloat16Activations {
  using Stored = uint16_t;
  static constexpr int BITS = 16;
  static constexpr bool QUANTIZED = false, IS_FP4 = false, TAKES_OUTLIERS = false, SHARES_UNPACKING = false;

  static INLINE void put(Stored* steps, int k, int column, Stored weight) { steps[paired_index(k, column)] = weight; }
  static INLINE void read(const Stored* steps, int step, I32& a, I32& b) {
    a = load<I32>(steps + 2 * step * PANEL);
    b = load<I32>(steps + 2 * step * PANEL + PANEL);
  }
};
#else
// Columns c and c + LANES share a 32-bit lane, so that a shift and a mask widen a whole step.
struct Bfloat16Weights : FloatWeights<Bfloat16> {
  static INLINE void put(Stored* steps, int k, int column, Stored weight) {
    steps[k * PANEL + column % LANES * 2 + column / LANES] = weight;
  }
  static INLINE void read(const Stored* steps, int step, F32& a, F32& b) {
    const U32 both = load<U32>(steps + step * PANEL);
    a = (F32)(both << 16);
    b = (F32)masked<0xffff0000>(both);
  }
};
#endif
