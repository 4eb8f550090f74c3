// out += norm(x) @ down^T @ up^T, where each row has the matrices of its own adapter.
//
// Both matrices are stored as panels of [inputs, PANEL], so one loop serves both products. A sum runs over its inputs
// in a fixed order, whichever rows share its tile.
#include <algorithm>
#include <array>
#include <utility>

#include "elements.h"
#include "runtime.h"

namespace {

constexpr int PANEL = 16, VECTORS = PANEL / LANES;
// A decoding step has one or two rows for each adapter. With a single sum, such a row would only wait for itself.
constexpr int CHAINS = VECTORS == 1 ? 2 : 1;
constexpr int TILE_ROWS = REGISTERS / 2 / (VECTORS * CHAINS);
constexpr int TASK_PANELS = 128;
constexpr int FETCH_AHEAD_BYTES = 2048;

// Rows that have the same adapter.
struct Tile {
  int slot;  // from 0
  int count;
  int rows[TILE_ROWS];
};

// out[:, :columns] += x[:, :inputs] @ weights^T, for the rows of a tile. A panel has room for `panel_inputs`.
struct Product {
  const float* x[TILE_ROWS];
  float* out[TILE_ROWS];
  const void* weights;
  int inputs, panel_inputs, columns;
};

template <class Element, int ROWS>
void multiply(const Product& given) {
  const Product product = given;  // or every store would force its fields to be read again
  const auto* panel = static_cast<const typename Element::Stored*>(product.weights);
  for (int column = 0; column < product.columns; column += PANEL, panel += size_t(product.panel_inputs) * PANEL) {
    F32 sums[CHAINS][ROWS][VECTORS] = {};
    const auto add_input = [&](int k, int chain) {
      UNROLL for (int vector = 0; vector < VECTORS; vector++) {
        const F32 weights = Element::read(panel + k * PANEL + vector * LANES);
        UNROLL for (int row = 0; row < ROWS; row++)
          sums[chain][row][vector] = madd(weights, splat(product.x[row][k]), sums[chain][row][vector]);
      }
    };
    int k = 0;
    for (; k + 2 <= product.inputs; k += 2) {
      __builtin_prefetch(reinterpret_cast<const char*>(panel + k * PANEL) + FETCH_AHEAD_BYTES);
      add_input(k, 0);
      add_input(k + 1, CHAINS - 1);
    }
    if (k < product.inputs) add_input(k, 0);
    UNROLL for (int row = 0; row < ROWS; row++)
      UNROLL for (int vector = 0; vector < VECTORS; vector++) {
        const F32 sum = CHAINS == 1 ? sums[0][row][vector] : sums[0][row][vector] + sums[CHAINS - 1][row][vector];
        const int first = column + vector * LANES;
        float* out = product.out[row] + first;
        store_up_to(out, load_up_to(out, product.columns - first) + sum, product.columns - first);
      }
  }
}

template <class Element, int... BELOW>
constexpr auto kernels_by_rows(std::integer_sequence<int, BELOW...>) {
  return std::array{&multiply<Element, BELOW + 1>...};
}

std::vector<Tile> make_tiles(const int32_t* slots, int count) {
  std::vector<std::pair<int, int>> by_slot;
  for (int row = 0; row < count; row++)
    if (slots[row]) by_slot.emplace_back(slots[row] - 1, row);
  std::sort(by_slot.begin(), by_slot.end());
  std::vector<Tile> tiles;
  for (const auto& [slot, row] : by_slot) {
    if (tiles.empty() || tiles.back().slot != slot || tiles.back().count == TILE_ROWS) tiles.push_back({slot, 0, {}});
    tiles.back().rows[tiles.back().count++] = row;
  }
  return tiles;
}

template <class Element>
void add_lora(Runtime* runtime, const AddLoraOp& op) {
  using Stored = typename Element::Stored;
  static constexpr auto KERNELS = kernels_by_rows<Element>(std::make_integer_sequence<int, TILE_ROWS>{});
  const std::vector<Tile> tiles = make_tiles(op.slots, *op.x.count);
  if (tiles.empty()) return;
  const int inputs = op.x.width, low_width = op.parts * op.max_rank, count = *op.x.count;
  const int32_t *first_columns = op.starts, *first_panels = op.starts + op.parts + 1;
  float* low = runtime->shared.take<float>(size_t(count) * (low_width + (op.norm.weight ? inputs : 0)));
  const float* x = op.x.data;

  if (op.norm.weight) {
    float* normalized = low + size_t(count) * low_width;
    runtime->pool.for_each(count, [&](size_t row, int) {
      if (op.slots[row]) rms_norm(x + row * inputs, op.norm.weight, op.norm.eps, inputs, normalized + row * inputs);
    });
    x = normalized;
  }

  runtime->pool.for_each(tiles.size() * op.parts, [&](int task, int) {
    const Tile& tile = tiles[task / op.parts];
    const int part = task % op.parts, at = tile.slot * op.parts + part;
    Product product{{}, {}, static_cast<const Stored*>(op.down) + size_t(at) * op.max_rank * inputs, inputs, inputs, op.ranks[at]};
    for (int row = 0; row < tile.count; row++) {
      product.x[row] = x + size_t(tile.rows[row]) * inputs;
      product.out[row] = low + size_t(tile.rows[row]) * low_width + part * op.max_rank;
      std::fill_n(product.out[row], op.ranks[at], 0.0f);
    }
    KERNELS[tile.count - 1](product);
  });

  const int panels = first_panels[op.parts], tasks_per_tile = ceil_div(panels, TASK_PANELS);
  runtime->pool.for_each(tiles.size() * tasks_per_tile, [&](int task, int) {
    const Tile& tile = tiles[task / tasks_per_tile];
    const int task_begin = task % tasks_per_tile * TASK_PANELS;
    for (int part = 0; part < op.parts; part++) {
      const int begin = std::max(task_begin, first_panels[part]), end = std::min(task_begin + TASK_PANELS, first_panels[part + 1]);
      const int rank = op.ranks[tile.slot * op.parts + part], column = first_columns[part] + (begin - first_panels[part]) * PANEL;
      if (begin >= end || rank == 0) continue;
      const Stored* weights = static_cast<const Stored*>(op.up) + (size_t(tile.slot) * panels + begin) * op.max_rank * PANEL;
      Product product{{}, {}, weights, rank, op.max_rank, std::min((end - begin) * PANEL, first_columns[part + 1] - column)};
      for (int row = 0; row < tile.count; row++) {
        product.x[row] = low + size_t(tile.rows[row]) * low_width + part * op.max_rank;
        product.out[row] = op.out.data + size_t(tile.rows[row]) * op.out.width + column;
      }
      KERNELS[tile.count - 1](product);
    }
  });
}

}  // namespace

void specserve_assign_lora(Runtime*, const void* arguments) {
  const auto& op = *static_cast<const AssignLoraOp*>(arguments);
  for (int number = 0; number < op.batch.header->num_spans; number++) {
    const Span& span = op.batch.spans[number];
    std::fill_n(op.token_slots + span.first_token, span.num_known + span.num_nodes, op.request_slots[span.request]);
    std::fill_n(op.output_slots + span.first_output, span.num_outputs + span.num_nodes, op.request_slots[span.request]);
  }
}

void specserve_add_lora(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const AddLoraOp*>(arguments);
  if (op.type == BFLOAT16) return add_lora<Bfloat16>(runtime, op);
  if (op.type == FLOAT16) return add_lora<Float16>(runtime, op);
  add_lora<Float32>(runtime, op);
}
