#pragma once

#include "elements.h"

// Addresses within the cache of one KV head; api.h describes the layout.
template <class Element>
struct HeadCache {
  using Stored = typename Element::Stored;

  HeadCache(const KvCache& cache, int head)
      : block_size(cache.block_size),
        head_dim(cache.head_dim),
        key_dim(cache.key_dim()),
        block_stride(cache.block_stride),
        base(reinterpret_cast<Stored*>(cache.data) + size_t(head) * block_size * (key_dim + head_dim)),
        key_scale(cache.scales ? cache.scales[head] : 1),
        value_scale(cache.scales ? cache.scales[cache.heads + head] : 1) {}

  Stored* keys(int block) const { return base + block * block_stride; }           // [key_dim, block_size]
  Stored* values(int block) const { return keys(block) + key_dim * block_size; }  // [block_size, head_dim]

  const int block_size;
  const int head_dim;
  const int key_dim;
  const size_t block_stride;
  Stored* const base;
  const float key_scale;
  const float value_scale;
};
