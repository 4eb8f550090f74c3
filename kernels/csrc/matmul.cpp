// out = [out +] activation(norm(x) @ weight^T + bias).
//
// Each output is one chain of multiply-adds over its inputs, in order. Tiles, groups and threads decide only
// when a link of the chain is computed, so they cannot change a bit.
#include <algorithm>
#include <array>
#include <utility>

#include "runtime.h"
#include "weight_formats.h"

namespace {

// Two sums a row, two weight vectors, the broadcast word and one temporary must fit in the registers.
constexpr int TILE_ROWS = REGISTERS == 32 ? 12 : 6;
// Rows that pass over the weights together; one block of their activations stays in L2.
constexpr int PASS_ROWS = 144;
// Activations up to this size stay in L2 whole, and then panels are taken one by one, as one stream.
constexpr size_t RESIDENT_BYTES = 192 << 10;
// Past it, this many panels share each block of activations before the next is fetched.
constexpr int GROUP_PANELS = 8;
constexpr int STEPS_PER_TURN = 8;

template <class Format>
struct Tile {
  const uint8_t* block;
  const typename Format::Word* words;  // [rows, K_BLOCK / K_STEP]
  const float* row_scales;
  float* sums;  // [rows, PANEL]
  int steps;
  bool first_block;
  // The tiles of a block share the fetching of the next one, so that memory is busy all the time.
  const uint8_t* prefetch;
  int prefetch_stride;
};

template <class Format, int ROWS>
void multiply_tile(const Tile<Format>& given) {
  const Tile<Format> tile = given;  // or every store would force its fields to be read again
  using Sum = typename Format::Sum;
  constexpr int ROW_WORDS = K_BLOCK / Format::K_STEP, STEP_ELEMENTS = PANEL * Format::K_STEP;
  constexpr int TURN_BYTES = STEPS_PER_TURN * STEP_ELEMENTS * sizeof(typename Format::Stored);

  Sum left[ROWS], right[ROWS];
  const bool resume = !Format::SCALED && !tile.first_block;
  UNROLL for (int row = 0; row < ROWS; row++) {
    left[row] = resume ? load<Sum>(tile.sums + row * PANEL) : Sum{};
    right[row] = resume ? load<Sum>(tile.sums + row * PANEL + LANES) : Sum{};
  }

  const auto* step = reinterpret_cast<const typename Format::Stored*>(tile.block + Format::HEADER_BYTES);
  const uint8_t* prefetch = tile.prefetch;
  const size_t prefetch_stride = tile.prefetch_stride;
  // The next tile's activations follow this one's. The hardware does not fetch such short streams in time.
  constexpr int TURN_WORDS = ROWS * STEPS_PER_TURN, LINE_WORDS = CACHE_LINE / sizeof(*tile.words);
  const auto* next_words = tile.words + ROWS * ROW_WORDS;
  for (const auto *words = tile.words, *end = words + tile.steps; words < end; words += STEPS_PER_TURN) {
    __builtin_prefetch(prefetch, 0, 2);
    // Among many tiles each has only a line to fetch, and a needless prefetch costs several percent.
    if (prefetch_stride > CACHE_LINE)
      UNROLL for (int at = CACHE_LINE; at < TURN_BYTES; at += CACHE_LINE) __builtin_prefetch(prefetch + at, 0, 2);
    prefetch += prefetch_stride;
    UNROLL for (int word = 0; word < TURN_WORDS; word += LINE_WORDS) __builtin_prefetch(next_words + word);
    next_words += TURN_WORDS;
    UNROLL for (int turn = 0; turn < STEPS_PER_TURN; turn++, step += STEP_ELEMENTS) {
      typename Format::Operand a, b;
      Format::read(step, a, b);
      UNROLL for (int row = 0; row < ROWS; row++) {
        const auto word = splat(words[row * ROW_WORDS + turn]);
        left[row] = Format::dot(a, word, left[row]);
        right[row] = Format::dot(b, word, right[row]);
      }
    }
  }

  UNROLL for (int row = 0; row < ROWS; row++) {
    UNROLL for (int half = 0; half < 2; half++) {
      float* sum = tile.sums + row * PANEL + half * LANES;
      const Sum value = half ? right[row] : left[row];
      if constexpr (Format::SCALED) {
        const F32 scale = load<F32>(tile.block + half * sizeof(F32)) * tile.row_scales[row];
        store(sum, madd(to_float(value), scale, tile.first_block ? F32{} : load<F32>(sum)));
      } else {
        store(sum, value);
      }
    }
  }
}

template <class Format, int... BELOW>
constexpr auto tile_kernels(std::integer_sequence<int, BELOW...>) {
  return std::array{&multiply_tile<Format, BELOW + 1>...};
}

template <class Format>
class Matmul {
 public:
  Matmul(Runtime& runtime, const LinearOp& op)
      : runtime_(runtime), op_(op), layout_(op.weight.inputs), rows_(*op.x.count) {
    const size_t row_blocks = size_t(layout_.blocks) * rows_;
    words_ = runtime.shared.take<Word>(row_blocks * (ROW_WORDS + 1));
    row_scales_ = reinterpret_cast<float*>(words_ + row_blocks * ROW_WORDS);
  }

  void run() {
    if (rows_ == 0) return;
    runtime_.pool.for_each(rows_, [this](int row, int thread) { encode_row(row, runtime_.own[thread]); });
    runtime_.pool.for_ranges(op_.weight.panels, [this](int begin, int end, int thread) {
      const size_t activation_bytes = size_t(rows_) * layout_.inputs / Format::K_STEP * sizeof(Word);
      const int group = activation_bytes <= RESIDENT_BYTES ? 1 : GROUP_PANELS;
      const int pass_rows = round_up(ceil_div(rows_, ceil_div(rows_, PASS_ROWS)), TILE_ROWS);
      float* sums = runtime_.own[thread].template take<float>(group * pass_rows * PANEL);
      for (int panel = begin; panel < end; panel += group)
        for (int row = 0; row < rows_; row += pass_rows)
          multiply_group(panel, std::min(group, end - panel), row, std::min(pass_rows, rows_ - row), sums);
    });
  }

 private:
  using Word = typename Format::Word;
  static constexpr int ROW_WORDS = K_BLOCK / Format::K_STEP;
  static constexpr auto KERNELS = tile_kernels<Format>(std::make_integer_sequence<int, TILE_ROWS>{});

  void encode_row(int row, Scratch& scratch) const {
    const int width = op_.x.width;
    const float* x = op_.x.data + size_t(row) * width;
    if (op_.norm.weight || width != layout_.inputs) {
      float* padded = scratch.take<float>(layout_.inputs);
      if (op_.norm.weight) rms_norm(x, op_.norm.weight, op_.norm.eps, width, padded);
      else std::copy_n(x, width, padded);
      std::fill(padded + width, padded + layout_.inputs, 0.0f);
      x = padded;
    }
    for (int block = 0; block < layout_.blocks; block++) {
      const size_t at = size_t(block) * rows_ + row;
      row_scales_[at] = Format::encode(x + block * K_BLOCK, layout_.inputs_in(block), words_ + at * ROW_WORDS);
    }
  }

  void multiply_group(int first_panel, int panels, int first_row, int rows, float* sums) const {
    const int end_panel = first_panel + panels;
    for (int block = 0; block < layout_.blocks; block++) {
      for (int panel = first_panel; panel < end_panel; panel++) {
        const size_t next = panel + 1 < end_panel         ? layout_.offset(panel + 1, block)
                            : block + 1 < layout_.blocks ? layout_.offset(first_panel, block + 1)
                                                         : layout_.offset(end_panel, 0);
        multiply_block(panel, block, next, first_row, rows, sums + (panel - first_panel) * rows * PANEL);
      }
    }
    for (int row = 0; row < rows; row++)
      for (int panel = first_panel; panel < end_panel; panel++)
        write_out(panel, first_row + row, sums + ((panel - first_panel) * rows + row) * PANEL);
  }

  void multiply_block(int panel, int block, size_t next_offset, int first_row, int rows, float* sums) const {
    constexpr int TURN_BYTES = STEPS_PER_TURN * Format::K_STEP * Layout<Format>::INPUT_BYTES;
    const int tiles = ceil_div(rows, TILE_ROWS);
    const size_t at = size_t(block) * rows_ + first_row;
    Tile<Format> tile{op_.weight.data + layout_.offset(panel, block),
                      words_ + at * ROW_WORDS,
                      row_scales_ + at,
                      sums,
                      layout_.inputs_in(block) / Format::K_STEP,
                      block == 0,
                      op_.weight.data + next_offset,
                      ceil_div(TURN_BYTES, tiles)};
    // Tiles of near-equal height: a last tile of one or two rows would wait on its own sums.
    const int shortest = rows / tiles, taller = rows % tiles;
    for (int index = 0; index < tiles; index++) {
      const int height = shortest + (index < taller);
      KERNELS[height - 1](tile);
      tile.words += height * ROW_WORDS;
      tile.row_scales += height;
      tile.sums += height * PANEL;
      tile.prefetch += tile.steps / STEPS_PER_TURN * tile.prefetch_stride;
    }
  }

  void write_out(int panel, int row, const float* sums) const {
    F32 left = load<F32>(sums), right = load<F32>(sums + LANES);
    if (op_.weight.bias) {
      left += load<F32>(op_.weight.bias + panel * PANEL);
      right += load<F32>(op_.weight.bias + panel * PANEL + LANES);
    }
    const auto put = [&](int column, F32 value) {
      float* out = op_.out.data + size_t(row) * op_.out.width + column;
      const int count = op_.out.width - column;
      store_up_to(out, op_.accumulate ? load_up_to(out, count) + value : value, count);
    };
    if (op_.weight.gated) return put(panel * LANES, silu(left) * right);
    put(panel * PANEL, left);
    put(panel * PANEL + LANES, right);
  }

  Runtime& runtime_;
  const LinearOp& op_;
  const Layout<Format> layout_;
  const int rows_;
  Word* words_;        // [blocks, rows, ROW_WORDS]
  float* row_scales_;  // [blocks, rows]
};

}  // namespace

void specserve_linear(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const LinearOp*>(arguments);
  with_format(op.weight.type, [&](auto format) { Matmul<decltype(format)>(*runtime, op).run(); });
}
