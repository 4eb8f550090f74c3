// Ops that move rows and cache entries.
#include <algorithm>

#include "kv_layout.h"
#include "runtime.h"

void specserve_select(Runtime*, const void* arguments) {
  const auto& op = *static_cast<const SelectOp*>(arguments);
  const size_t width = op.x.width;
  for (int row = 0; row < *op.rows.count; row++)
    std::copy_n(op.x.data + op.rows.values[row] * width, width, op.out.data + row * width);
}

void specserve_place(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const PlaceOp*>(arguments);
  const int width = op.x.width;
  runtime->pool.for_each(*op.x.count, [&](int row, int thread) {
    const float* x = op.x.data + size_t(row) * width;
    if (op.norm.weight) {
      float* normalized = runtime->own[thread].take<float>(round_up(width, LANES));
      for (int i = 0; i < width; i += op.stretch) rms_norm(x + i, op.norm.weight, op.norm.eps, op.stretch, normalized + i);
      x = normalized;
    }
    float* out = op.out.data + size_t(op.rows ? op.rows[row] : row) * op.out.width;
    if (op.columns) for (int i = 0; i < width; i++) out[op.columns[i]] = x[i];
    else if (op.accumulates) for (int i = 0; i < width; i++) out[op.first_column + i] += x[i];
    else std::copy_n(x, width, out + op.first_column);
  });
}

void specserve_copy_slots(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const CopySlotsOp*>(arguments);
  const int size = op.cache.block_size, head_dim = op.cache.head_dim;
  with_element(op.cache.type, [&](auto element) {
    runtime->pool.for_each(op.cache.heads, [&](int head, int) {
      const HeadCache<decltype(element)> cache(op.cache, head);
      for (int i = 0; i < *op.sources.count; i++) {
        const int from = op.sources.values[i], to = op.targets.values[i];
        const auto* key = cache.keys(from / size) + from % size;
        auto* copy = cache.keys(to / size) + to % size;
        for (int d = 0; d < cache.key_dim; d++) copy[d * size] = key[d * size];
        std::copy_n(cache.values(from / size) + from % size * head_dim, head_dim, cache.values(to / size) + to % size * head_dim);
      }
    });
  });
}
