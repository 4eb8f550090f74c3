// Per-head norms, the rotary embedding and the write to the KV cache, in one pass over each row.
#include <algorithm>

#include "key_rounding.h"
#include "kv_layout.h"
#include "runtime.h"

namespace {

void norm_and_rotate(const RopeOp& op, float* head, const Norm& norm, const float* angles) {
  if (norm.weight) rms_norm(head, norm.weight, norm.eps, op.cache.key_dim(), head);
  for (int i = 0; i < op.angles; i += LANES) {
    const int count = op.angles - i;
    const F32 low = load_up_to(head + i, count), high = load_up_to(head + op.distance + i, count);
    const F32 cos = load_up_to(angles + i, count), sin = load_up_to(angles + op.angles + i, count);
    store_up_to(head + i, low * cos - high * sin, count);
    store_up_to(head + op.distance + i, high * cos + low * sin, count);
  }
}

template <class Element>
void write_strided(const float* from, int count, float scale, typename Element::Stored* to, int stride) {
  for (int i = 0; i < count; i += LANES) {
    const auto narrow = Element::narrow(load_up_to(from + i, count - i) / scale);
    if (stride == 1 && count - i >= LANES) store(to + i, narrow);
    else for (int lane = 0; lane < std::min(LANES, count - i); lane++) to[(i + lane) * stride] = narrow[lane];
  }
}

template <class Element>
void rope_row(const RopeOp& op, int row, Scratch& scratch) {
  const int head_dim = op.cache.head_dim, key_dim = op.cache.key_dim();
  const int block = op.metadata.slots[row] / op.cache.block_size, offset = op.metadata.slots[row] % op.cache.block_size;
  const float* angles = op.table + size_t(op.metadata.positions[row]) * 2 * op.angles;
  float* queries = op.qkv.data + size_t(row) * op.qkv.width;
  float* values = queries + op.qkv.width - op.cache.row_heads * head_dim;
  float* keys = values - op.cache.row_heads * key_dim;

  for (float* query = queries; query < keys; query += op.cache.query_dim())
    norm_and_rotate(op, query, op.query_norm, angles);
  if (op.query_scales) {
    const float scale = op.query_scales[op.metadata.positions[row] / op.scale_period];
    for (float* element = queries; element < keys; element++) *element *= scale;
  }
  for (int head = 0; head < op.cache.row_heads; head++) {
    const HeadCache<Element> cache(op.cache, head);
    float *key = keys + head * key_dim, *value = values + head * head_dim;
    norm_and_rotate(op, key, op.key_norm, angles);
    if (op.value_norm.weight) rms_norm(value, op.value_norm.weight, op.value_norm.eps, head_dim, value);
    const float* to_store = key;
    float scale = cache.key_scale;
    if constexpr (sizeof(typename Element::Stored) == 1) {
      if (!op.cache.rope_dim) {  // as in CacheSpec.rounds_keys_for_queries
        const int group = (keys - queries) / (op.cache.heads * key_dim);
        to_store = KeyRounding<Element>(queries + head * group * key_dim, group, key_dim, scratch).round(key, scale);
        scale = 1;
      }
    }
    write_strided<Element>(to_store, key_dim, scale, cache.keys(block) + offset, cache.block_size);
    write_strided<Element>(value, head_dim, cache.value_scale, cache.values(block) + offset * head_dim, 1);
  }
}

}  // namespace

void specserve_rope(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const RopeOp*>(arguments);
  with_element(op.cache.type, [&](auto element) {
    runtime->pool.for_each(*op.qkv.count, [&](int row, int thread) {
      rope_row<decltype(element)>(op, row, runtime->own[thread]);
    });
  });
}
