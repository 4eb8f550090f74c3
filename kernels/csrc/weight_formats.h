// How each type of weight is laid out and multiplied.
//
// A matrix is cut into panels of PANEL outputs, each contiguous, so that a matmul reads memory once, front to
// back. A panel is a run of blocks of K_BLOCK inputs, and a block is a header and then steps. One step holds
// the weights of K_STEP inputs for all PANEL outputs; it meets one 32-bit word of each activation row:
//
//     panel:  | header | step | step | ... | header | step | ...
//     sums[row][0..PANEL) += step * broadcast(word[row])
//
// A format provides:
//     index(k, column)     where a weight lies among its block's elements
//     read(step, a, b)     a step as two vectors, for the first and the second half of the columns
//     dot(w, word, sum)    the multiply-add
//     encode(x, n, words)  n activations (a multiple of LANES) as words; returns their scale
#pragma once

#include "elements.h"

constexpr int PANEL = 2 * LANES;
// A block of weights stays in L1 while all rows pass over it. It also bounds INT8's integer sums:
// 256 * 127 * 32767 < 2^31.
constexpr int K_BLOCK = 256;

template <class StoredAs>
struct FloatWeights {
  using Element = StoredAs;
  using Stored = typename Element::Stored;
  using Word = float;
  using Operand = F32;
  using Sum = F32;
  static constexpr int K_STEP = 1, HEADER_BYTES = 0;
  static constexpr bool SCALED = false;

  static constexpr int index(int k, int column) { return k * PANEL + column; }
  static INLINE void read(const Stored* step, F32& a, F32& b) {
    a = Element::read(step);
    b = Element::read(step + LANES);
  }
  static INLINE F32 dot(F32 weights, F32 word, F32 sum) { return accumulate(weights, word, sum); }
  static float encode(const float* x, int count, Word* words) {
    std::memcpy(words, x, count * sizeof(float));
    return 1;
  }
};

constexpr int paired_index(int k, int column) { return (k / 2 * PANEL + column) * 2 + k % 2; }

#if defined(ISA_BF16)
// Activations are rounded to BF16 too, as in any BF16 model on a GPU.
struct Bfloat16Weights : FloatWeights<Bfloat16> {
  using Word = int32_t;
  using Operand = I32;
  static constexpr int K_STEP = 2;

  static constexpr int index(int k, int column) { return paired_index(k, column); }
  static INLINE void read(const Stored* step, I32& a, I32& b) {
    a = load<I32>(step);
    b = load<I32>(step + PANEL);
  }
  static INLINE F32 dot(I32 weights, I32 word, F32 sum) { return dot_bfloat16(weights, word, sum); }
  static float encode(const float* x, int count, Word* words) {
    for (int k = 0; k < count; k += LANES) store(words + k / 2, Bfloat16::narrow(load<F32>(x + k)));
    return 1;
  }
};
#else
// Columns c and c + LANES share a 32-bit lane, so that a shift and a mask widen a whole step.
struct Bfloat16Weights : FloatWeights<Bfloat16> {
  static constexpr int index(int k, int column) { return k * PANEL + column % LANES * 2 + column / LANES; }
  static INLINE void read(const Stored* step, F32& a, F32& b) {
    const U32 both = load<U32>(step);
    a = (F32)(both << 16);
    b = (F32)upper_halves(both);
  }
};
#endif

// Symmetric 8-bit weights, with a scale for each column in the block's header. Activations become 16-bit
// integers with a scale for each row and block: as fast as 8 bits on AVX2, and outliers cost no accuracy.
struct Int8Weights {
  using Stored = int8_t;
  using Word = int32_t;
  using Operand = I32;
  using Sum = I32;
  static constexpr int K_STEP = 2, HEADER_BYTES = PANEL * sizeof(float);
  static constexpr bool SCALED = true;

  static constexpr int index(int k, int column) { return paired_index(k, column); }
  static INLINE void read(const Stored* step, I32& a, I32& b) {
    a = widen(load<I8Pairs>(step));
    b = widen(load<I8Pairs>(step + PANEL));
  }
  static INLINE I32 dot(I32 weights, I32 word, I32 sum) { return dot_int16(weights, word, sum); }
  static float encode(const float* x, int count, Word* words) { return quantize(x, count, 32767, words); }

  // Writes x as int16 in [-limit, limit] and returns the scale.
  static float quantize(const float* x, int count, float limit, void* out) {
    F32 largest = splat(1e-30f);
    for (int k = 0; k < count; k += LANES) largest = max(abs(load_up_to(x + k, count - k)), largest);
    const float scale = max_lanes(largest) / limit, inverse = 1 / scale;
    for (int k = 0; k < count; k += LANES) {
      const I32 rounded = round_to_int(load_up_to(x + k, count - k) * inverse);
      store(static_cast<int16_t*>(out) + k, __builtin_convertvector(rounded, I16));
    }
    return scale;
  }
};

template <class Format>
struct Layout {
  // Inputs are padded with zeros to this multiple, which lets the inner loop run unrolled with no tail.
  static constexpr int K_ALIGN = 16;
  static constexpr int INPUT_BYTES = PANEL * sizeof(typename Format::Stored);
  static constexpr int BLOCK_BYTES = Format::HEADER_BYTES + K_BLOCK * INPUT_BYTES;

  explicit Layout(int width)
      : inputs(round_up(width, K_ALIGN)),
        blocks(ceil_div(inputs, K_BLOCK)),
        panel_bytes(size_t(blocks) * Format::HEADER_BYTES + size_t(inputs) * INPUT_BYTES) {}

  size_t offset(int panel, int block) const { return panel * panel_bytes + size_t(block) * BLOCK_BYTES; }
  int inputs_in(int block) const { return block + 1 < blocks ? K_BLOCK : inputs - block * K_BLOCK; }

  const int inputs;
  const int blocks;
  const size_t panel_bytes;
};

template <class Visitor>
auto with_format(ElementType type, Visitor visit) {
  if (type == BFLOAT16) return visit(Bfloat16Weights{});
  if (type == FLOAT16) return visit(FloatWeights<Float16>{});
  if (type == INT8) return visit(Int8Weights{});
  return visit(FloatWeights<Float32>{});
}
