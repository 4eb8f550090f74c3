// The inner loop of a matmul: a few rows of activations against one block of one panel.
#pragma once

#include <array>
#include <utility>

#include "weight_formats.h"

// Two sums a row, two weight vectors, the broadcast word and one temporary must fit in the registers.
constexpr int TILE_ROWS = REGISTERS == 32 ? 12 : 6;

// Tiles of up to so many rows fetch later weights straight into L1, a line at a time between their multiplications.
// Taller ones fetch a turn's lines at once, into L2, and such a burst can stall the arithmetic behind it. Avoiding
// that makes a step of several rows 10 to 18% shorter on a Zen 5.
// A tile that is alone on its stream of weights fetches NEAR_FETCH_BYTES ahead, and the others fetch the next block.
#if defined(ISA_BF16)
constexpr int NEAR_FETCH_ROWS = TILE_ROWS, NEAR_FETCH_BYTES = 8192;
#elif defined(ISA_AVX512)
constexpr int NEAR_FETCH_ROWS = 8, NEAR_FETCH_BYTES = 4096;
#else
constexpr int NEAR_FETCH_ROWS = 0, NEAR_FETCH_BYTES = 0;
#endif

// Where a tile gets its weights from.
enum Source { PACKED, PACKED_AND_KEPT, KEPT };

template <class Format>
struct Tile {
  // A turn is the unrolled body of the loop.
  static constexpr int TURN_STEPS = std::min(8, K_ALIGN / Format::K_STEP), TURN_INPUTS = TURN_STEPS * Format::K_STEP;
  static constexpr int TURN_BYTES = TURN_INPUTS * Layout<Format>::INPUT_BYTES;
  static constexpr int TURN_LINES = ceil_div(TURN_BYTES + Format::QUANTIZED, CACHE_LINE);  // one more for the header
  static constexpr int ROW_WORDS = K_BLOCK / Format::K_STEP;

  const uint8_t* header;
  const uint8_t* steps;
  typename Format::Operand* kept;      // [ROW_WORDS, 2]: the block's unpacked weights, if the tiles share them
  const typename Format::Word* words;  // [rows, ROW_WORDS]
  const Segment* segments;             // [segments, segment_stride], by row
  float* sums;                         // [rows, PANEL]
  int inputs;
  int segment;
  int group_shift;
  int segment_stride;
  bool first_block;
  // The tiles of a block share the fetching of a later one, so that memory is busy all the time.
  const uint8_t* prefetch;
  int prefetch_stride;
};

template <class Format>
INLINE void fetch_turn(const uint8_t* prefetch, size_t stride) {
  __builtin_prefetch(prefetch, 0, 2);
  // Among many tiles each has only a line to fetch, and a needless prefetch costs several percent.
  if (stride > CACHE_LINE)
    UNROLL for (int line = 1; line < Tile<Format>::TURN_LINES; line++) __builtin_prefetch(prefetch + line * CACHE_LINE, 0, 2);
}

template <Source SOURCE, class Format, class Operand>
INLINE void read_step(const uint8_t* steps, Operand* kept, int step, Operand& a, Operand& b) {
  if constexpr (SOURCE == KEPT) a = kept[2 * step], b = kept[2 * step + 1];
  else Format::read(reinterpret_cast<const typename Format::Stored*>(steps), step, a, b);
  if constexpr (SOURCE == PACKED_AND_KEPT) kept[2 * step] = a, kept[2 * step + 1] = b;
}

// Adds the products of the inputs [first, end) to the sums.
template <Source SOURCE, class Format, int ROWS>
INLINE void multiply_inputs(const Tile<Format>& tile, unsigned first, unsigned end, typename Format::Sum (&sums)[2][ROWS]) {
  using Shape = Tile<Format>;
  const uint8_t* steps = tile.steps + first * Layout<Format>::INPUT_BYTES;
  auto* kept = tile.kept + 2 * (first / Format::K_STEP);
  const size_t prefetch_stride = tile.prefetch_stride;
  const uint8_t* prefetch = tile.prefetch + first / Shape::TURN_INPUTS * prefetch_stride;
  // The next tile's activations follow this one's. The hardware does not fetch such short streams in time.
  constexpr int TURN_WORDS = ROWS * Shape::TURN_STEPS, LINE_WORDS = CACHE_LINE / sizeof(*tile.words);
  const auto* next_words = tile.words + ROWS * (Shape::ROW_WORDS + first / Format::K_STEP);
  const auto *words = tile.words + first / Format::K_STEP, *last = tile.words + end / Format::K_STEP;
  constexpr bool FETCHES_NEAR = ROWS <= NEAR_FETCH_ROWS;
  const size_t line_stride = prefetch_stride / Shape::TURN_LINES;
  do {
    if constexpr (!FETCHES_NEAR) fetch_turn<Format>(prefetch, prefetch_stride);
    const uint8_t* next_line = prefetch;
    prefetch += prefetch_stride;
    UNROLL for (int word = 0; word < TURN_WORDS; word += LINE_WORDS) __builtin_prefetch(next_words + word);
    next_words += TURN_WORDS;
    UNROLL for (int step = 0; step < Shape::TURN_STEPS; step++) {
      if constexpr (FETCHES_NEAR) {
        const int lines = (step + 1) * Shape::TURN_LINES / Shape::TURN_STEPS - step * Shape::TURN_LINES / Shape::TURN_STEPS;
        UNROLL for (int line = 0; line < lines; line++, next_line += line_stride) __builtin_prefetch(next_line);
      }
      typename Format::Operand a, b;
      read_step<SOURCE, Format>(steps, kept, step, a, b);
      UNROLL for (int row = 0; row < ROWS; row++) {
        const auto word = factor(words[row * Shape::ROW_WORDS + step]);
        sums[0][row] = Format::dot(a, word, sums[0][row]);
        sums[1][row] = Format::dot(b, word, sums[1][row]);
      }
    }
    steps += Shape::TURN_BYTES;
    kept += 2 * Shape::TURN_STEPS;
    words += Shape::TURN_STEPS;
  } while (words < last);
}

template <Source SOURCE, class Format, int ROWS>
INLINE void sum_run(const Tile<Format>& tile, const Segment* segments, int run, int first, int end,
                    typename Format::Sum (&sums)[2][ROWS]) {
  UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int half = 0; half < 2; half++) sums[half][row] = Format::start(segments[row], run);
  multiply_inputs<SOURCE>(tile, first, end, sums);
  if constexpr (Format::RUN > 0)
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int half = 0; half < 2; half++) sums[half][row] = add_int16_pairs(sums[half][row]);
}

// Two runs are joined as integers: scaling each by itself would take a tenth of the time.
template <Source SOURCE, class Format, int ROWS>
INLINE void sum_segment(const Tile<Format>& tile, const Segment* segments, int first, int end,
                        typename Format::Sum (&sums)[2][ROWS]) {
  const int middle = Format::RUN ? std::min(first + Format::RUN, end) : end;
  sum_run<SOURCE>(tile, segments, 0, first, middle, sums);
  if constexpr (Format::RUN > 0) {
    if (middle == end) return;
    volatile I32 earlier[2][ROWS];  // or GCC spills the running sums in their place
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int half = 0; half < 2; half++) earlier[half][row] = sums[half][row];
    sum_run<SOURCE>(tile, segments, 1, middle, end, sums);
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int half = 0; half < 2; half++) sums[half][row] += earlier[half][row];
  }
}

// For groups of one turn. The group's weights wait in registers while the rows pass over them one by one, so that
// scaling a row's sums needs no register that other rows hold.
template <Source SOURCE, class Format, int ROWS>
INLINE void multiply_short_groups(const Tile<Format>& tile) {
  using Shape = Tile<Format>;
  constexpr int STEPS = Shape::TURN_STEPS;
  static_assert(Format::GROUP == Shape::TURN_INPUTS);
  const uint8_t *steps = tile.steps, *scales = tile.header, *prefetch = tile.prefetch;
  const Segment* segments = tile.segments;
  I32* kept = tile.kept;
  const auto* next_words = tile.words + ROWS * Shape::ROW_WORDS;
  for (const auto *words = tile.words, *last = words + tile.inputs / Format::K_STEP; words < last; words += STEPS) {
    fetch_turn<Format>(prefetch, tile.prefetch_stride);
    if constexpr (ROWS > TILE_ROWS / 2 + 1) {  // shorter tiles mean few rows, whose activations stay in L1
      UNROLL for (int at = 0; at < ROWS * STEPS; at += CACHE_LINE / sizeof *words) __builtin_prefetch(next_words + at);
      UNROLL for (int at = 0; at < ROWS; at += CACHE_LINE / sizeof *segments) __builtin_prefetch(segments + ROWS + at);
    }
    I32 weights[STEPS][2];
    UNROLL for (int step = 0; step < STEPS; step++) read_step<SOURCE, Format>(steps, kept, step, weights[step][0], weights[step][1]);
    const F32 scale[2] = {Format::read_scales(scales), Format::read_scales(scales + LANES)};
    UNROLL for (int row = 0; row < ROWS; row++) {
      I32 sums[2];
      UNROLL for (int step = 0; step < STEPS; step++) {
        const auto word = factor(words[row * Shape::ROW_WORDS + step]);
        UNROLL for (int half = 0; half < 2; half++)
          sums[half] = step ? Format::dot(weights[step][half], word, sums[half]) : multiply_bytes(weights[step][half], word);
      }
      const Segment segment = segments[row];
      UNROLL for (int half = 0; half < 2; half++) {
        float* place = tile.sums + row * PANEL + half * LANES;
        store(place, madd(Format::scaled_total(sums[half], segment), scale[half], load<F32>(place)));
      }
    }
    steps += Shape::TURN_BYTES, scales += PANEL, prefetch += tile.prefetch_stride;
    segments += tile.segment_stride, kept += 2 * STEPS, next_words += ROWS * STEPS;
  }
}

template <class Format, int ROWS, Source SOURCE>
void multiply_tile(const Tile<Format>& given) {
  const Tile<Format> tile = given;  // or every store would force its fields to be read again
  typename Format::Sum sums[2][ROWS];
  const auto place = [&](int half, int row) { return tile.sums + row * PANEL + half * LANES; };

  if constexpr (!Format::QUANTIZED) {
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int half = 0; half < 2; half++) sums[half][row] = tile.first_block ? F32{} : load<F32>(place(half, row));
    multiply_inputs<SOURCE>(tile, 0, tile.inputs, sums);
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int half = 0; half < 2; half++) store(place(half, row), sums[half][row]);
  } else if constexpr (Format::IS_FP4) {
    if (tile.first_block) UNROLL for (int at = 0; at < ROWS * PANEL; at += LANES) store(tile.sums + at, F32{});
    if constexpr (Format::HAS_SHORT_GROUPS) return multiply_short_groups<SOURCE, Format, ROWS>(tile);
    const Segment* segments = tile.segments;
    const uint8_t* scales = tile.header;
    for (int first = 0; first < tile.inputs; first += Format::GROUP, segments += tile.segment_stride, scales += PANEL) {
      sum_run<SOURCE>(tile, segments, 0, first, first + Format::GROUP, sums);
      UNROLL for (int half = 0; half < 2; half++) {
        const F32 scale = Format::read_scales(scales + half * LANES);
        UNROLL for (int row = 0; row < ROWS; row++) {
          const F32 total = Format::scaled_total(sums[half][row], segments[row]);
          store(place(half, row), accumulate(total, scale, load<F32>(place(half, row))));
        }
      }
    }
  } else {
    if (tile.first_block) UNROLL for (int at = 0; at < ROWS * PANEL; at += LANES) store(tile.sums + at, F32{});
    const Segment* segments = tile.segments;
    for (int first = 0; first < tile.inputs; first += tile.segment, segments += tile.segment_stride) {
      sum_segment<SOURCE>(tile, segments, first, std::min(first + tile.segment, tile.inputs), sums);
      UNROLL for (int half = 0; half < 2; half++) {
        const U32 header = load<U32>(tile.header + (2 * (first >> tile.group_shift) + half) * sizeof(U32));
        const F32 scale = (F32)masked<~Format::ZERO_MASK>(header) * (1 / Format::GAINS[half]);
        const F32 offset = to_float(Format::CENTER - (I32)masked<Format::ZERO_MASK>(header)) * Format::GAINS[half];
        UNROLL for (int row = 0; row < ROWS; row++) {
          const F32 total = accumulate(offset, splat(segments[row].sum), Format::total(sums[half][row]));
          store(place(half, row), accumulate(total, scale * segments[row].scale, load<F32>(place(half, row))));
        }
      }
    }
  }
}

template <class Format, Source SOURCE, int... BELOW>
constexpr auto tile_kernels(std::integer_sequence<int, BELOW...>) {
  return std::array{&multiply_tile<Format, BELOW + 1, SOURCE>...};
}
