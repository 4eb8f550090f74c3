// How weights are laid out, and which format multiplies each type.
//
// A matrix is cut into panels of PANEL outputs, each contiguous, so that a matmul reads memory once, front to
// back. A panel is a run of blocks of K_BLOCK inputs, and a block is a header and then steps. One step holds
// the weights of K_STEP inputs for all PANEL outputs; it meets one 32-bit word of each activation row:
//
//     panel:  | header | step | step | ... | header | step | ...
//     sums[row][0..PANEL) += step * broadcast(word[row])
//
// An FP4 panel has a scale for each output before its first block.
//
// A format provides:
//     put(steps, k, column, w)   writes a weight into zeroed steps
//     read(steps, step, a, b)    a step as two vectors, for the first and the second half of the columns
//     dot(w, word, sum)          the multiply-add
//     encode(x, n, words)        n activations (a multiple of LANES) as words
#pragma once

#include "fp4_formats.h"

template <class Format>
struct Layout {
  static constexpr int INPUT_BYTES = PANEL * Format::BITS / 8;
  static constexpr int GROUP_BYTES = PANEL * (Format::IS_FP4 ? 1 : sizeof(uint32_t));  // in a header
  static constexpr int OUTPUT_SCALE_BYTES = Format::IS_FP4 ? PANEL * sizeof(float) : 0;

  explicit Layout(const Weight& weight)
      : group(Format::QUANTIZED ? weight.group : K_BLOCK),
        segment(std::min(group, Format::MAX_SEGMENT)),
        inputs(round_up(weight.inputs, K_ALIGN)),
        blocks(ceil_div(inputs, K_BLOCK)),
        header_bytes(Format::QUANTIZED ? K_BLOCK / group * GROUP_BYTES : 0),
        panel_bytes(OUTPUT_SCALE_BYTES + size_t(blocks) * header_bytes + size_t(inputs) * INPUT_BYTES) {}

  size_t offset(int panel, int block) const {
    return panel * panel_bytes + OUTPUT_SCALE_BYTES + size_t(block) * (header_bytes + K_BLOCK * INPUT_BYTES);
  }
  int inputs_in(int block) const { return block + 1 < blocks ? K_BLOCK : inputs - block * K_BLOCK; }

  const int group;    // inputs that share a weight scale
  const int segment;  // inputs that are summed before they are scaled
  const int inputs;
  const int blocks;
  const int header_bytes;
  const size_t panel_bytes;
};

template <class Visitor>
auto with_format(const Weight& weight, Visitor visit) {
  if (weight.type == BFLOAT16) return visit(Bfloat16Weights{});
  if (weight.type == FLOAT16) return visit(FloatWeights<Float16>{});
  if (weight.type == E4M3) return visit(Float8Weights{});
  if (weight.type == INT8) return weight.round_activations ? visit(Int8Weights{}) : visit(Int8WeightsOnFloats{});
  if (weight.type == INT4) return weight.round_activations ? visit(Int4Weights{}) : visit(Int4WeightsOnFloats{});
  if (weight.type == NVFP4)
    return weight.round_activations ? visit(Fp4Weights<Nvfp4Scales>{}) : visit(Fp4WeightsOnFloats<Nvfp4Scales>{});
  if (weight.type == MXFP4)
    return weight.round_activations ? visit(Fp4Weights<Mxfp4Scales>{}) : visit(Fp4WeightsOnFloats<Mxfp4Scales>{});
  return visit(FloatWeights<Float32>{});
}
