// Attention over the paged cache, for prompt chunks, draft rows and decode rows alike.
//
// Queries that share a KV head go through it together, but each keeps its own order of arithmetic: a score
// is one chain over the head's dimensions, the softmax sums by absolute position, and an output is one chain
// over the visible positions. So neither a query's companions nor the block size change a bit.
//
// A node off a tree's trunk has its ancestors in scattered places. It takes them in their logical order, one by one.
#include <algorithm>
#include <array>
#include <utility>

#include "kv_layout.h"
#include "runtime.h"

namespace {

constexpr int MAX_QUERIES = REGISTERS == 32 ? 8 : 6;
constexpr int MAX_VECTORS = 8;
// Keys and values are fetched a line at a time between the multiplications, since a burst would stall those.
constexpr int BLOCKS_AHEAD = 4;

// Vectors of keys or of value dimensions taken at once: enough sums to hide their latency, within the registers.
constexpr int vectors_for(int queries) { return queries == 1 ? MAX_VECTORS : queries * 4 + 5 <= REGISTERS ? 4 : 2; }

struct Query {
  const float* vector;
  float* scores;  // indexed by position
  float* sums;    // [head_dim], padded
  int begin, end;  // the visible positions
  int branch_depth;  // so many of the last positions are stored elsewhere, as `ancestors` says
  const int32_t* ancestors;
  const float* sink = nullptr;

  int first_gathered() const { return end - branch_depth; }
  int stored(int position) const { return first_gathered() - 1 + ancestors[position - first_gathered()]; }
  int stored_end() const { return branch_depth ? stored(end - 1) + 1 : end; }
};

template <class Element>
class HeadAttention {
 public:
  HeadAttention(const KvCache& cache, int head, const int32_t* blocks, float scale)
      : cache_(cache, head),
        blocks_(blocks),
        block_shift_(__builtin_ctz(cache.block_size)),
        is_latent_(cache.rope_dim),
        scale_(cache_.key_scale * Element::READ_SCALE * scale) {}

  // Adds each query's weights to the totals of the positions.
  template <int QUERIES>
  void weigh(const Query* queries, int64_t* totals) const {
    score<QUERIES>(queries);
    for (int q = 0; q < QUERIES; q++) {
      const float sum = softmax(queries[q]), factor = WHOLE_WEIGHT / sum;
      if (!(sum >= 1)) continue;  // NaN
      for (int at = queries[q].begin; at < queries[q].end; at++) totals[at] += int32_t(queries[q].scores[at] * factor);
    }
  }

  // Leaves the attention output in each query's `sums`.
  template <int QUERIES>
  void attend(const Query* queries) const {
    score<QUERIES>(queries);
    float totals[QUERIES];
    for (int q = 0; q < QUERIES; q++) {
      totals[q] = softmax(queries[q]) / (cache_.value_scale * Element::READ_SCALE);
      std::fill_n(queries[q].sums, round_up(cache_.head_dim, LANES), 0.0f);
    }
    // No query touches a value that it cannot see, not even with a zero weight: the slot may hold NaN.
    int shared_begin = 0, shared_end = queries[0].end;
    for (int q = 0; q < QUERIES; q++) {
      shared_begin = std::max(shared_begin, queries[q].begin);
      shared_end = std::min(shared_end, queries[q].first_gathered());
    }
    shared_end = std::max(shared_begin, shared_end);
    for (int q = 0; q < QUERIES; q++) mix<1>(queries + q, queries[q].begin, std::min(shared_begin, queries[q].first_gathered()));
    mix<QUERIES>(queries, shared_begin, shared_end);
    for (int q = 0; q < QUERIES; q++) {
      mix<1>(queries + q, shared_end, queries[q].first_gathered());
      mix_gathered(queries[q]);
      for (int d = 0; d < cache_.head_dim; d += LANES) store(queries[q].sums + d, load<F32>(queries[q].sums + d) / totals[q]);
    }
  }

 private:
  using Stored = typename Element::Stored;

  int block_at(int position) const { return blocks_[position >> block_shift_]; }
  int offset_at(int position) const { return position & (cache_.block_size - 1); }
  const Stored* value_at(int position) const { return cache_.values(block_at(position)) + offset_at(position) * cache_.head_dim; }

  // Also scores some positions outside a query's range, from whatever lies there; softmax overwrites them.
  template <int QUERIES>
  void score(const Query* queries) const {
    constexpr int VECTORS = vectors_for(QUERIES);
    // Where a block is narrower than a vector, the surplus lanes are overwritten by the next strip.
    const int strip = std::min(LANES, cache_.block_size);
    int begin = queries[0].begin, end = 0;
    for (int q = 0; q < QUERIES; q++) begin = std::min(begin, queries[q].begin), end = std::max(end, queries[q].stored_end());
    const int first_strip = begin / strip * strip, last_strip = (end - 1) / strip * strip, stride = cache_.block_size;
    for (int first = first_strip; first < end; first += VECTORS * strip) {
      // Blocks are scattered, so the hardware cannot guess the next one. After the last keys come the first values.
      const Stored *keys[VECTORS], *ahead[VECTORS];
      UNROLL for (int v = 0; v < VECTORS; v++) {
        const int position = std::min(first + v * strip, last_strip), next = first + (VECTORS + v) * strip;
        keys[v] = cache_.keys(block_at(position)) + offset_at(position);
        ahead[v] = next < end ? cache_.keys(block_at(next)) + offset_at(next) * cache_.key_dim
                              : value_at(std::min(first_strip + next - last_strip - strip, last_strip));
      }
      F32 sums[QUERIES][VECTORS] = {};
      for (int d = 0; d < cache_.key_dim; d++) {
        UNROLL for (int v = 0; v < VECTORS; v++) __builtin_prefetch(ahead[v] + d * strip);
        F32 key[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) key[v] = Element::read(keys[v] + d * stride);
        UNROLL for (int q = 0; q < QUERIES; q++) {
          const F32Factor query = factor(queries[q].vector[d]);
          UNROLL for (int v = 0; v < VECTORS; v++) sums[q][v] = accumulate(query, key[v], sums[q][v]);
        }
      }
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VECTORS; v++) store(queries[q].scores + first + v * strip, sums[q][v]);
    }
    if (is_latent_) score_values<QUERIES>(queries, begin, end);
    // An ancestor is never stored before its position, so no score is overwritten before it is read.
    for (const Query* query = queries; query < queries + QUERIES; query++)
      for (int at = std::max(query->begin, query->first_gathered()); at < query->end; at++) query->scores[at] = query->scores[query->stored(at)];
  }

  // A latent value is also the larger part of its key. Two at a time halve the loads of the queries.
  template <int QUERIES>
  void score_values(const Query* queries, int begin, int end) const {
    const int head_dim = cache_.head_dim;
    const float ratio = cache_.value_scale / cache_.key_scale;
    for (int first = begin; first < end; first += 2) {
      const Stored* values[2];
      UNROLL for (int v = 0; v < 2; v++) values[v] = value_at(std::min(first + v, end - 1));
      F32 sums[QUERIES][2] = {};
      const auto add = [&](int d, int count) __attribute__((always_inline)) {
        F32 value[2];
        UNROLL for (int v = 0; v < 2; v++) {
          const F32 whole = Element::read(values[v] + d);
          value[v] = count == LANES ? whole : load_up_to(reinterpret_cast<const float*>(&whole), count);
        }
        UNROLL for (int q = 0; q < QUERIES; q++) {
          const F32 query = load_up_to(queries[q].vector + cache_.key_dim + d, count);
          UNROLL for (int v = 0; v < 2; v++) sums[q][v] = madd(query, value[v], sums[q][v]);
        }
      };
      int d = 0;
      for (; d + LANES <= head_dim; d += LANES) add(d, LANES);
      if (d < head_dim) add(d, head_dim - d);
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < 2; v++) queries[q].scores[first + v] += ratio * sum_lanes(sums[q][v]);
    }
  }

  // Turns scores into unnormalized weights and returns their sum, with the weight of a sink.
  float softmax(const Query& query) const {
    const int first = query.begin / LANES * LANES, length = round_up(query.end, LANES) - first;
    float* scores = query.scores + first;
    std::fill(scores, query.scores + query.begin, -INFINITE);
    std::fill(query.scores + query.end, scores + length, -INFINITE);
    const float best = row_max(scores, length), sum = exponentiate(scores, length, best, scale_, scores);
    return query.sink ? sum + exp(splat(*query.sink - best * scale_))[0] : sum;
  }

  // Adds the weighted values of [begin, end) to the sums, in stretches that stay in L1 across the dimensions.
  template <int QUERIES>
  void mix(const Query* queries, int begin, int end) const {
    for (int first = begin; first < end;) {
      const int count = std::min(end - first, cache_.block_size - offset_at(first));
      const int ahead = first + BLOCKS_AHEAD * cache_.block_size;
      const Stored *values = value_at(first), *later = ahead < end ? value_at(ahead) : values;
      mix_dimensions<QUERIES, vectors_for(QUERIES)>(queries, values, later, first, count, 0);
      first += count;
    }
  }

  void mix_gathered(const Query& query) const {
    for (int at = std::max(query.begin, query.first_gathered()); at < query.end; at++) {
      const Stored* value = value_at(query.stored(at));
      mix_dimensions<1, MAX_VECTORS>(&query, value, value, at, 1, 0);
    }
  }

  // Meanwhile it fetches as many values from `later`.
  template <int QUERIES, int VECTORS>
  INLINE void mix_dimensions(const Query* queries, const Stored* values, const Stored* later, int first, int count, int d) const {
    const int head_dim = cache_.head_dim;
    for (; d + (VECTORS - 1) * LANES < head_dim; d += VECTORS * LANES) {
      F32 sums[QUERIES][VECTORS];
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VECTORS; v++) sums[q][v] = load<F32>(queries[q].sums + d + v * LANES);
      for (int i = 0; i < count; i++) {
        UNROLL for (int at = 0; at < VECTORS * LANES; at += CACHE_LINE / sizeof(Stored)) __builtin_prefetch(later + i * head_dim + d + at);
        F32 value[VECTORS];
        UNROLL for (int v = 0; v < VECTORS; v++) value[v] = Element::read(values + i * head_dim + d + v * LANES);
        UNROLL for (int q = 0; q < QUERIES; q++) {
          const F32Factor weight = factor(queries[q].scores[first + i]);
          UNROLL for (int v = 0; v < VECTORS; v++) sums[q][v] = accumulate(weight, value[v], sums[q][v]);
        }
      }
      UNROLL for (int q = 0; q < QUERIES; q++)
        UNROLL for (int v = 0; v < VECTORS; v++) store(queries[q].sums + d + v * LANES, sums[q][v]);
    }
    if constexpr (VECTORS > 1) mix_dimensions<QUERIES, VECTORS / 2>(queries, values, later, first, count, d);
  }

  const HeadCache<Element> cache_;
  const int32_t* const blocks_;
  const int block_shift_;
  const bool is_latent_;
  const float scale_;
};

template <class Element, int... BELOW>
constexpr auto attend_kernels(std::integer_sequence<int, BELOW...>) {
  return std::array{&HeadAttention<Element>::template attend<BELOW + 1>...};
}

// The queries of one span and KV head are numbered by token, then by query head within the group.
struct Task {
  int span, kv_head, first_query, queries;
};

int floats_for_scores(int end) { return round_up(end, LANES) + (MAX_VECTORS + 1) * LANES; }

int first_visible(const KvCache& cache, int position) { return cache.window ? std::max(0, position + 1 - cache.window) : 0; }

const int32_t* blocks_of(const AttentionMetadata& metadata, const Span& span) {
  return metadata.block_table + size_t(span.request) * metadata.max_blocks;
}

template <class Element>
void run_task(const AttentionOp& op, const Task& task, int group, Scratch& scratch) {
  static constexpr auto KERNELS = attend_kernels<Element>(std::make_integer_sequence<int, MAX_QUERIES>{});
  const AttentionMetadata& metadata = op.metadata;
  const Span& span = metadata.spans[task.span];
  const int head_dim = op.cache.head_dim;

  Query queries[MAX_QUERIES];
  float* outputs[MAX_QUERIES];
  int longest = 0;
  for (int q = 0; q < task.queries; q++) {
    const size_t row = span.first_token + (task.first_query + q) / group;
    const int head = task.kv_head * group + (task.first_query + q) % group;
    const float* vector = op.qkv.data + row * op.qkv.width + head * op.cache.query_dim();
    const int begin = first_visible(op.cache, metadata.places[row]);
    const int end = metadata.places[op.sees_later_rows ? span.first_token + span.num_known - 1 : row] + 1;
    queries[q] = {vector, nullptr, nullptr, begin, end, metadata.branch_depths[row], metadata.ancestors + row * metadata.max_depth};
    if (op.sinks) queries[q].sink = op.sinks + head;
    outputs[q] = op.out.data + row * op.out.width + head * head_dim;
    longest = std::max(longest, queries[q].stored_end());
  }
  const int score_floats = floats_for_scores(longest);
  const size_t query_floats = score_floats + round_up(head_dim, LANES);
  float* memory = scratch.take<float>(task.queries * query_floats);
  for (int q = 0; q < task.queries; q++, memory += query_floats) queries[q].scores = memory, queries[q].sums = memory + score_floats;
  const int32_t* blocks = blocks_of(metadata, span);
  (HeadAttention<Element>(op.cache, task.kv_head, blocks, op.scale).*KERNELS[task.queries - 1])(queries);
  for (int q = 0; q < task.queries; q++) std::copy_n(queries[q].sums, head_dim, outputs[q]);
}

// Takes every `parts`th run of queries of one KV head.
template <class Element>
void weigh_part(const WeighKeysOp& op, int kv_head, int part, int parts, Scratch& scratch) {
  const KvCache& cache = op.cache;
  const int group = (op.qkv.width - cache.row_heads * (cache.key_dim() + cache.head_dim)) / cache.query_dim() / cache.heads;
  const int count = *op.qkv.count * group, end = op.metadata.places[*op.qkv.count - 1] + 1;
  const int score_floats = floats_for_scores(end);
  int64_t* totals = scratch.take<int64_t>(end + MAX_QUERIES * score_floats / 2);
  std::fill_n(totals, end, 0);
  const HeadAttention<Element> attention(cache, kv_head, blocks_of(op.metadata, op.metadata.spans[0]), op.scale);
  for (int first = part * MAX_QUERIES; first < count; first += parts * MAX_QUERIES) {
    Query queries[MAX_QUERIES];
    const int taken = std::min(MAX_QUERIES, count - first);
    for (int q = 0; q < taken; q++) {
      const size_t row = (first + q) / group;
      const int head = kv_head * group + (first + q) % group, position = op.metadata.places[row];
      float* scores = reinterpret_cast<float*>(totals + end) + q * score_floats;
      const float* vector = op.qkv.data + row * op.qkv.width + head * cache.query_dim();
      queries[q] = {vector, scores, nullptr, first_visible(cache, position), position + 1, 0, nullptr};
    }
    if (taken == MAX_QUERIES) attention.template weigh<MAX_QUERIES>(queries, totals);
    else for (int q = 0; q < taken; q++) attention.template weigh<1>(queries + q, totals);
  }
  int64_t* shared = op.totals + size_t(kv_head) * op.capacity;
  for (int at = 0; at < end; at++) __atomic_fetch_add(shared + at, totals[at], __ATOMIC_RELAXED);
}

}  // namespace

void specserve_weigh_keys(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const WeighKeysOp*>(arguments);
  const int parts = *op.qkv.count ? runtime->pool.size() : 0;
  with_element(op.cache.type, [&](auto element) {
    runtime->pool.for_each(op.cache.heads * parts, [&](int task, int thread) {
      weigh_part<decltype(element)>(op, task / parts, task % parts, parts, runtime->own[thread]);
    });
  });
}

void specserve_attention(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const AttentionOp*>(arguments);
  const int heads = op.out.width / op.cache.head_dim, group = heads / op.cache.heads;
  const int all_queries = *op.qkv.count * heads;
  // A small batch is cut finer, so that every thread has work.
  const int width = std::clamp(ceil_div(all_queries, runtime->pool.size()), 1, MAX_QUERIES);

  Task* tasks = runtime->shared.take<Task>(all_queries);
  int count = 0;
  for (int span = 0; span < op.metadata.header->num_spans; span++) {
    const int queries = (op.metadata.spans[span].num_known + op.metadata.spans[span].num_nodes) * group;
    for (int kv_head = 0; kv_head < op.cache.heads; kv_head++)
      for (int first = 0; first < queries; first += width)
        tasks[count++] = {span, kv_head, first, std::min(width, queries - first)};
  }
  with_element(op.cache.type, [&](auto element) {
    runtime->pool.for_each(count, [&](int task, int thread) {
      run_task<decltype(element)>(op, tasks[task], group, runtime->own[thread]);
    });
  });
}
