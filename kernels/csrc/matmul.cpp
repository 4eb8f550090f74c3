// out = [out +] activation(norm(x) @ weight^T + bias).
//
// Each output is one chain of multiply-adds over its inputs, in order. Tiles, groups and threads decide only
// when a link of the chain is computed, so they cannot change a bit.
#include <algorithm>

#include "runtime.h"
#include "tile.h"

namespace {

// Rows that pass over the weights together; one block of their activations stays in L2.
constexpr int PASS_ROWS = 144;
// Activations up to this size stay in L2 whole, and then panels are taken one by one, as one stream.
constexpr size_t RESIDENT_BYTES = 192 << 10;
// Past it, this many panels share each block of activations before the next is fetched.
constexpr int GROUP_PANELS = 8;

template <class Format>
class Matmul {
 public:
  Matmul(Runtime& runtime, const LinearOp& op)
      : runtime_(runtime), op_(op), layout_(op.weight), rows_(*op.x.count), block_segments_(K_BLOCK / layout_.segment) {
    const size_t row_blocks = size_t(layout_.blocks) * rows_;
    words_ = runtime.shared.take<Word>(row_blocks * (ROW_WORDS + block_segments_ * sizeof(Segment) / sizeof(Word)));
    segments_ = reinterpret_cast<Segment*>(words_ + row_blocks * ROW_WORDS);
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
  static constexpr int ROW_WORDS = Tile<Format>::ROW_WORDS;
  static constexpr auto KERNELS = tile_kernels<Format>(std::make_integer_sequence<int, TILE_ROWS>{});

  // The row as the weights meet it: normalized, in their order, and padded.
  const float* arrange_row(int row, Scratch& scratch) const {
    const int width = op_.x.width;
    const float* x = op_.x.data + size_t(row) * width;
    if (!op_.norm.weight && !op_.weight.order && width == layout_.inputs) return x;
    float* arranged = scratch.take<float>(2 * layout_.inputs);
    float* normalized = op_.weight.order ? arranged + layout_.inputs : arranged;
    if (op_.norm.weight) rms_norm(x, op_.norm.weight, op_.norm.eps, width, normalized);
    else std::copy_n(x, width, normalized);
    if (op_.weight.order)
      for (int k = 0; k < width; k++) arranged[k] = normalized[op_.weight.order[k]];
    std::fill(arranged + width, arranged + layout_.inputs, 0.0f);
    return arranged;
  }

  void encode_row(int row, Scratch& scratch) const {
    const float* x = arrange_row(row, scratch);
    [[maybe_unused]] float scale = 1;
    for (int first = 0, segment = 0; first < layout_.inputs; first += layout_.segment, segment++) {
      Word* words = words_ + (size_t(first / K_BLOCK) * rows_ + row) * ROW_WORDS + first % K_BLOCK / Format::K_STEP;
      const int count = std::min(layout_.segment, layout_.inputs - first);
      if constexpr (Format::QUANTIZED) {
        const int scaled = std::min(layout_.group, Format::MAX_SCALED);
        if ((first & (scaled - 1)) == 0) scale = Format::scale_of(x + first, std::min(scaled, layout_.inputs - first));
        segments_[size_t(segment) * rows_ + row] = Format::encode(x + first, count, scale, words);
      } else {
        Format::encode(x + first, count, words);
      }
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
    constexpr int TURN_INPUTS = Tile<Format>::TURN_INPUTS;
    const int tiles = ceil_div(rows, TILE_ROWS);
    const uint8_t* header = op_.weight.data + layout_.offset(panel, block);
    Tile<Format> tile{header,
                      header + layout_.header_bytes,
                      words_ + (size_t(block) * rows_ + first_row) * ROW_WORDS,
                      segments_ + size_t(block) * block_segments_ * rows_ + first_row,
                      sums,
                      layout_.inputs_in(block),
                      layout_.segment,
                      __builtin_ctz(layout_.group),
                      rows_,
                      block == 0,
                      op_.weight.data + next_offset,
                      ceil_div(Tile<Format>::TURN_BYTES + layout_.header_bytes * TURN_INPUTS / K_BLOCK, tiles)};
    // Tiles of near-equal height: a last tile of one or two rows would wait on its own sums.
    const int shortest = rows / tiles, taller = rows % tiles;
    for (int index = 0; index < tiles; index++) {
      const int height = shortest + (index < taller);
      KERNELS[height - 1](tile);
      tile.words += height * ROW_WORDS;
      tile.segments += height;
      tile.sums += height * PANEL;
      tile.prefetch += tile.inputs / TURN_INPUTS * tile.prefetch_stride;
    }
  }

  void write_out(int panel, int row, const float* sums) const {
    F32 left = load<F32>(sums), right = load<F32>(sums + LANES);
    if (op_.weight.bias) {
      left += load<F32>(op_.weight.bias + panel * PANEL);
      right += load<F32>(op_.weight.bias + panel * PANEL + LANES);
    }
    const auto put = [&](int column, F32 value) {
      float* out = op_.out.data + size_t(row) * op_.out.width + op_.first_column + column;
      const int count = op_.columns - column;
      if (op_.finish == ADD) value += load_up_to(out, count);
      if (op_.finish == GATE) value *= silu(load_up_to(out, count));
      store_up_to(out, value, count);
    };
    if (op_.weight.gated) return put(panel * LANES, silu(left) * right);
    put(panel * PANEL, left);
    put(panel * PANEL + LANES, right);
  }

  Runtime& runtime_;
  const LinearOp& op_;
  const Layout<Format> layout_;
  const int rows_;
  const int block_segments_;
  Word* words_;        // [blocks, rows, ROW_WORDS]
  Segment* segments_;  // [segments, rows]
};

}  // namespace

void specserve_linear(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const LinearOp*>(arguments);
  with_format(op.weight, [&](auto format) { Matmul<decltype(format)>(*runtime, op).run(); });
}
