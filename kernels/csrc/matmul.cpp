// out = [out +] activation(norm(x) @ weight^T + bias).
//
// Each output is one chain of multiply-adds over its inputs, in order, and then over its row's outliers. Tiles, groups
// and threads decide only when a link of the chain is computed, so they cannot change a bit.
#include <algorithm>
#include <numeric>

#include "outliers.h"
#include "runtime.h"
#include "tile.h"

namespace {

// Rows that pass over the weights together; one block of their activations stays in L2.
constexpr int PASS_ROWS = 144;
// Activations up to this size stay in L2 whole, and then panels are taken one by one, as one stream.
constexpr size_t RESIDENT_BYTES = (NEAR_FETCH_ROWS ? 256 : 192) << 10;
// Past it, this many panels share each block of activations before the next is fetched.
constexpr int GROUP_PANELS = 8;

// Which rows a matmul takes: the first `count`, or some pairs of a row and an expert.
struct Picks {
  int count;
  const int32_t* pairs = nullptr;
  int pairs_per_input = 1;

  size_t output(int row) const { return pairs ? pairs[row] : row; }
  size_t input(int row) const { return pairs ? pairs[row] / pairs_per_input : row; }
};

// All rows must be encoded before any panel is multiplied.
template <class Format>
class Matmul {
 public:
  Matmul(const LinearOp& op, const Picks& picks, uint8_t* memory)
      : op_(op),
        picks_(picks),
        layout_(op.weight),
        rows_(picks.count),
        block_segments_(K_BLOCK / layout_.segment),
        words_(reinterpret_cast<Word*>(memory)),
        segments_(reinterpret_cast<Segment*>(words_ + size_t(layout_.blocks) * rows_ * ROW_WORDS)),
        outlier_counts_(reinterpret_cast<int32_t*>(segments_ + size_t(layout_.blocks) * block_segments_ * rows_)),
        outliers_(reinterpret_cast<Outlier*>(outlier_counts_ + rows_)) {}

  static size_t memory_bytes(const Weight& weight, int rows) {
    const Layout<Format> layout(weight);
    size_t row_bytes = layout.blocks * (ROW_WORDS * sizeof(Word) + K_BLOCK / layout.segment * sizeof(Segment));
    if constexpr (Format::TAKES_OUTLIERS) row_bytes += sizeof(int32_t) + most_outliers(weight.inputs) * sizeof(Outlier);
    return (rows * row_bytes + CACHE_LINE - 1) / CACHE_LINE * CACHE_LINE;
  }

  void encode_row(int row, Scratch& scratch) const {
    float* own = scratch.take<float>(2 * layout_.inputs);
    const float* x = arrange_row(row, own);
    if constexpr (Format::TAKES_OUTLIERS) {
      outlier_counts_[row] = take_outliers(x, op_.weight.inputs, own, outliers_of(row));
      x = own;
    }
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

  void multiply_panels(int begin, int end, Scratch& scratch) const {
    const size_t activation_bytes = size_t(rows_) * layout_.inputs / Format::K_STEP * sizeof(Word);
    const int group = activation_bytes <= RESIDENT_BYTES ? 1 : GROUP_PANELS;
    const int pass_rows = round_up(ceil_div(rows_, ceil_div(rows_, PASS_ROWS)), TILE_ROWS);
    float* sums = scratch.take<float>(group * pass_rows * PANEL);
    for (int panel = begin; panel < end; panel += group)
      for (int row = 0; row < rows_; row += pass_rows)
        multiply_group(panel, std::min(group, end - panel), row, std::min(pass_rows, rows_ - row), sums);
  }

 private:
  using Word = typename Format::Word;
  static constexpr int ROW_WORDS = Tile<Format>::ROW_WORDS;
  template <Source SOURCE>
  static constexpr auto KERNELS = tile_kernels<Format, SOURCE>(std::make_integer_sequence<int, TILE_ROWS>{});

  // The row as the weights meet it: normalized, in their order, and padded. `arranged` has room for two.
  const float* arrange_row(int row, float* arranged) const {
    const int width = op_.x.width;
    const float* x = op_.x.data + picks_.input(row) * width;
    if (!op_.norm.weight && !op_.weight.order && width == layout_.inputs) return x;
    float* normalized = op_.weight.order ? arranged + layout_.inputs : arranged;
    if (op_.norm.weight) rms_norm(x, op_.norm.weight, op_.norm.eps, width, normalized);
    else std::copy_n(x, width, normalized);
    if (op_.weight.order)
      for (int k = 0; k < width; k++) arranged[k] = normalized[op_.weight.order[k]];
    std::fill(arranged + width, arranged + layout_.inputs, 0.0f);
    return arranged;
  }

  void multiply_group(int first_panel, int panels, int first_row, int rows, float* sums) const {
    constexpr int TURN_INPUTS = Tile<Format>::TURN_INPUTS;
    // Tiles of near-equal height: a last tile of one or two rows would wait on its own sums.
    const int tiles = ceil_div(rows, TILE_ROWS), shortest = rows / tiles, taller = rows % tiles;
    const int end_panel = first_panel + panels;
    typename Format::Operand kept[2 * ROW_WORDS];
    // A block of 4-bit weights takes a few hundred cycles, so whatever all blocks share is set only once.
    Tile<Format> tile{};
    tile.kept = kept;
    tile.segment = layout_.segment;
    tile.group_shift = __builtin_ctz(layout_.group);
    tile.segment_stride = rows_;
    tile.prefetch_stride = ceil_div(Tile<Format>::TURN_BYTES + layout_.header_bytes * TURN_INPUTS / K_BLOCK, tiles);
    const bool is_alone = panels == 1 && rows <= NEAR_FETCH_ROWS;
    for (int block = 0; block < layout_.blocks; block++) {
      tile.inputs = layout_.inputs_in(block);
      tile.first_block = block == 0;
      tile.sums = sums;
      for (int panel = first_panel; panel < end_panel; panel++) {
        const size_t next = panel + 1 < end_panel         ? layout_.offset(panel + 1, block)
                            : block + 1 < layout_.blocks ? layout_.offset(first_panel, block + 1)
                                                         : layout_.offset(end_panel, 0);
        tile.header = op_.weight.data + layout_.offset(panel, block);
        tile.steps = tile.header + layout_.header_bytes;
        tile.words = words_ + (size_t(block) * rows_ + first_row) * ROW_WORDS;
        tile.segments = segments_ + size_t(block) * block_segments_ * rows_ + first_row;
        tile.prefetch = is_alone ? tile.header + NEAR_FETCH_BYTES : op_.weight.data + next;
        for (int index = 0; index < tiles; index++) {
          const int height = shortest + (index < taller);
          kernels_of(index, tiles)[height - 1](tile);
          tile.words += height * ROW_WORDS;
          tile.segments += height;
          tile.sums += height * PANEL;
          tile.prefetch += tile.inputs / TURN_INPUTS * tile.prefetch_stride;
        }
      }
    }
    for (int row = 0; row < rows; row++)
      for (int panel = first_panel; panel < end_panel; panel++)
        write_out(panel, first_row + row, sums + ((panel - first_panel) * rows + row) * PANEL);
  }

  static const auto& kernels_of([[maybe_unused]] int tile, [[maybe_unused]] int tiles) {
    if constexpr (Format::SHARES_UNPACKING)
      if (tiles > 1) return tile ? KERNELS<KEPT> : KERNELS<PACKED_AND_KEPT>;
    return KERNELS<PACKED>;
  }

  Outlier* outliers_of(int row) const { return outliers_ + size_t(row) * most_outliers(op_.weight.inputs); }

  void add_outliers(int panel, int row, F32& left, F32& right) const {
    const uint8_t* first_block = op_.weight.data + layout_.offset(panel, 0);
    const size_t block_bytes = layout_.offset(panel, 1) - layout_.offset(panel, 0);
    const int group_shift = __builtin_ctz(layout_.group);
    for (const Outlier *outlier = outliers_of(row), *end = outlier + outlier_counts_[row]; outlier < end; outlier++) {
      const unsigned input = outlier->input, k = input % K_BLOCK;
      const uint8_t* header = first_block + input / K_BLOCK * block_bytes;
      F32 a, b;
      Format::read_input(header + (k >> group_shift) * layout_.GROUP_BYTES, header + layout_.header_bytes, k, a, b);
      left = madd(a, splat(outlier->value), left);
      right = madd(b, splat(outlier->value), right);
    }
  }

  void write_out(int panel, int row, const float* sums) const {
    F32 left = load<F32>(sums), right = load<F32>(sums + LANES);
    if constexpr (Format::TAKES_OUTLIERS) add_outliers(panel, row, left, right);
    if constexpr (Format::IS_FP4) {
      const uint8_t* scales = op_.weight.data + panel * layout_.panel_bytes;
      left *= load<F32>(scales);
      right *= load<F32>(scales + sizeof(F32));
    }
    if (op_.weight.bias) {
      left += load<F32>(op_.weight.bias + panel * PANEL);
      right += load<F32>(op_.weight.bias + panel * PANEL + LANES);
    }
    const auto activate = [&](F32 gate) { return op_.gelu ? gelu(gate) : silu(gate); };
    const auto put = [&](int column, F32 value) {
      float* out = op_.out.data + picks_.output(row) * op_.out.width + op_.first_column + column;
      const int count = op_.columns - column;
      if (op_.finish == ADD) value += load_up_to(out, count);
      if (op_.finish == GATE) value *= activate(load_up_to(out, count));
      store_up_to(out, value, count);
    };
    if (op_.weight.gated) return put(panel * LANES, activate(left) * right);
    put(panel * PANEL, left);
    put(panel * PANEL + LANES, right);
  }

  const LinearOp& op_;
  const Picks picks_;
  const Layout<Format> layout_;
  const int rows_;
  const int block_segments_;
  Word* const words_;        // [blocks, rows, ROW_WORDS]
  Segment* const segments_;  // [segments, rows]
  int32_t* const outlier_counts_;
  Outlier* const outliers_;  // [rows, most_outliers]
};

struct ExpertJob {
  LinearOp op;
  Picks picks;
  size_t memory_offset;

  template <class Visitor>
  void with_matmul(uint8_t* memory, Visitor visit) const {
    with_format(op.weight, [&](auto format) { visit(Matmul<decltype(format)>(op, picks, memory + memory_offset)); });
  }
};

}  // namespace

void specserve_linear(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const LinearOp*>(arguments);
  const int rows = *op.x.count;
  if (rows == 0) return;
  with_format(op.weight, [&](auto format) {
    using Kind = Matmul<decltype(format)>;
    const Kind matmul(op, {rows}, runtime->shared.take<uint8_t>(Kind::memory_bytes(op.weight, rows)));
    runtime->pool.for_each(rows, [&](int row, int thread) { matmul.encode_row(row, runtime->own[thread]); });
    runtime->pool.for_ranges(op.weight.panels, [&](int begin, int end, int thread) {
      matmul.multiply_panels(begin, end, runtime->own[thread]);
    });
  });
}

// Each expert that was chosen is read once, for all its rows. The threads share the panels of all of them as one job.
void specserve_expert_linear(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const ExpertLinearOp*>(arguments);
  const int top_k = op.routes.top_k, count = *op.x.count * top_k, panels = op.weights[0].panels;
  const auto expert_of = [&](int pair) { return op.routes.choices ? op.routes.choices[pair] : pair % top_k; };
  std::vector<int32_t> starts(op.routes.experts + 1), pairs(count), job_of(count);
  for (int pair = 0; pair < count; pair++) starts[expert_of(pair) + 1]++;
  std::partial_sum(starts.begin(), starts.end(), starts.begin());
  std::vector<int32_t> filled = starts;
  for (int pair = 0; pair < count; pair++) pairs[filled[expert_of(pair)]++] = pair;

  const Activations x{op.x.data, nullptr, op.weights[0].inputs}, out{op.out.data, nullptr, op.out.width / top_k};
  std::vector<ExpertJob> jobs;
  size_t bytes = 0;
  for (int expert = 0; expert < op.routes.experts; expert++) {
    const Weight& weight = op.weights[expert];
    const Picks picks{starts[expert + 1] - starts[expert], pairs.data() + starts[expert], top_k * x.width / op.x.width};
    if (picks.count == 0) continue;
    std::fill_n(&job_of[starts[expert]], picks.count, jobs.size());
    jobs.push_back({{x, op.norm, weight, out, 0, out.width, STORE, 0}, picks, bytes});
    bytes += with_format(weight, [&](auto format) { return Matmul<decltype(format)>::memory_bytes(weight, picks.count); });
  }

  uint8_t* memory = runtime->shared.take<uint8_t>(bytes);
  runtime->pool.for_each(count, [&](int place, int thread) {
    const ExpertJob& job = jobs[job_of[place]];
    job.with_matmul(memory, [&](const auto& matmul) { matmul.encode_row(&pairs[place] - job.picks.pairs, runtime->own[thread]); });
  });
  runtime->pool.for_ranges(jobs.size() * panels, [&](int begin, int end, int thread) {
    for (int job = begin / panels; job * panels < end; job++)
      jobs[job].with_matmul(memory, [&](const auto& matmul) {
        matmul.multiply_panels(std::max(0, begin - job * panels), std::min(panels, end - job * panels), runtime->own[thread]);
      });
  });
}
