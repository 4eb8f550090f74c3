// Gated DeltaNet in chunks that are aligned to absolute positions. With S the state at the start of a token's chunk, G
// the log decay since then, and j the tokens of the chunk on the token's path:
//
//   u = beta * (v - exp(G) k S - sum over earlier j of exp(G - G_j) (k . k_j) u_j)
//   o = exp(G) q S + sum over j up to the token of exp(G - G_j) (q . k_j) u_j
//
// and the next chunk starts from exp(G) S + sum of exp(G - G_j) outer(k_j, u_j), at the last token's G. So decoding
// only reads the state, and all tokens of a chunk read it together. Each sum is one chain in a fixed order.
#include <algorithm>

#include "runtime.h"
#include "vector_math.h"

namespace {

constexpr int CHUNK = 16, PROMPT_LAG = 8, MAX_CONV_WIDTH = 8;  // as in specserve_kernels/chunks.py
constexpr int LINE = CACHE_LINE / sizeof(float);
constexpr float L2_NORM_EPS = 1e-6f;
constexpr int MOST_TOKENS = CHUNK + MAX_DEPTH;  // that share a state: known ones, and nodes
// A tree reaches so many chunks beyond the stored state.
constexpr int MOST_TENTATIVE_STATES = (PROMPT_LAG + MAX_DEPTH) / CHUNK + 2;

// One key head's words in a slot: a line for the base, each value head's state, and the ring of records. One thread
// takes a key head with all its value heads, so no word is shared.
struct HeadLayout {
  explicit HeadLayout(const StateCache& cache)
      : key_dim(cache.key_dim),
        value_dim(cache.value_dim),
        group(cache.value_heads / cache.key_heads),
        state_words(key_dim * value_dim),
        key(2 * key_dim + group * value_dim),
        updates(key + key_dim),
        log_decays(updates + group * value_dim),
        record_words(log_decays + round_up(group, LINE)) {}

  const int key_dim, value_dim, group, state_words;
  // A record starts with a token's inputs to the convolution. These are the places of its k, and each head's u and G.
  const int key, updates, log_decays, record_words;
};

struct HeadMemory {
  HeadMemory(const StateCache& cache, const HeadLayout& layout, int request, int layer, int head)
      : words(cache.data + ((size_t(cache.state_slots[request]) * cache.layers + layer) * cache.key_heads + head) * cache.head_words),
        states(words + LINE),
        ring(states + layout.group * layout.state_words),
        ring_size(cache.ring_size),
        record_words(layout.record_words) {}

  float* record(int position) const { return ring + position % ring_size * record_words; }

  float *const words, *const states, *const ring;
  const int ring_size, record_words;
};

// A state is stored in strips of LINE columns, each [key_dim, LINE], so a product reads it from front to back.
constexpr int STRIP_VECTORS = LINE / LANES;

// out[row] = rows[row] @ state, for STRIPS strips from this one on.
template <int ROWS, int STRIPS>
INLINE void multiply_tile(const float* rows, const float* strip, int key_dim, float* out, int value_dim) {
  constexpr int VECTORS = STRIPS * STRIP_VECTORS;
  F32 sums[ROWS][VECTORS] = {};
  for (int i = 0; i < key_dim; i++) {
    UNROLL for (int v = 0; v < VECTORS; v++) {
      const float* from = strip + (v / STRIP_VECTORS * key_dim + i) * LINE + v % STRIP_VECTORS * LANES;
      const F32 entries = load<F32>(from);
      if (v % STRIP_VECTORS == 0) __builtin_prefetch(from + STRIPS * key_dim * LINE, 0, 2);
      UNROLL for (int row = 0; row < ROWS; row++) sums[row][v] = madd(splat(rows[row * key_dim + i]), entries, sums[row][v]);
    }
  }
  UNROLL for (int row = 0; row < ROWS; row++)
    UNROLL for (int v = 0; v < VECTORS; v++) store(out + row * value_dim + v * LANES, sums[row][v]);
}

// Eight sums hide the latency of a multiply-add.
template <int ROWS>
void multiply_rows(const float* rows, const float* state, int key_dim, int value_dim, float* out) {
  constexpr int STRIPS = std::max(1, 8 / (ROWS * STRIP_VECTORS));
  int column = 0;
  for (; column + STRIPS * LINE <= value_dim; column += STRIPS * LINE)
    multiply_tile<ROWS, STRIPS>(rows, state + column * key_dim, key_dim, out + column, value_dim);
  for (; column < value_dim; column += LINE)
    multiply_tile<ROWS, 1>(rows, state + column * key_dim, key_dim, out + column, value_dim);
}

// For an even number of rows.
void multiply(const float* rows, int count, const float* state, int key_dim, int value_dim, float* out) {
  constexpr int MOST_ROWS = STRIP_VECTORS > 2 && REGISTERS == 16 ? 2 : 4;
  int row = 0;
  for (; row + MOST_ROWS <= count; row += MOST_ROWS)
    multiply_rows<MOST_ROWS>(rows + row * key_dim, state, key_dim, value_dim, out + row * value_dim);
  if (row < count) multiply_rows<2>(rows + row * key_dim, state, key_dim, value_dim, out + row * value_dim);
}

INLINE float sum_by_halves(F32 value) {
  const auto four = fold_to_four<float>(value, [](auto a, auto b) { return a + b; });
  return (four[0] + four[2]) + (four[1] + four[3]);
}

INLINE float dot(const float* a, const float* b, int width) {
  F32 sum{};
  for (int i = 0; i < width; i += LANES) sum = madd(load<F32>(a + i), load<F32>(b + i), sum);
  return sum_by_halves(sum);
}

void scale_to_length(float* x, int width, float length) {
  const float scale = length / std::sqrt(dot(x, x, width) + L2_NORM_EPS);
  for (int i = 0; i < width; i += LANES) store(x + i, load<F32>(x + i) * scale);
}

// A head may multiply this by a hundred, so a small result needs its relative accuracy, which log(1 + small) loses.
INLINE F32 softplus(F32 x) {
  const F32 small = exp(-abs(x));
  return max(x, F32{}) + (small < 0.4f ? log_of_ratio(small / (2.0f + small)) : log(1.0f + small));
}

// Of a chunk's tokens on one path, in order.
struct Records {
  const float* at[CHUNK];
  int count;

  // exp(G - G_j) for each of them, where G is the last one's.
  void decays(int place, float* out) const {
    for (int j = 0; j < CHUNK; j++) out[j] = j < count ? at[count - 1][place] - at[j][place] : 0;
    for (int j = 0; j < count; j += LANES) store(out + j, exp(load<F32>(out + j)));
  }
};

// One key head of one span.
class HeadPass {
 public:
  HeadPass(const GatedDeltaOp& op, const Span& span, int head, Scratch& scratch)
      : op_(op), span_(span), head_(head), layout_(op.cache), memory_(op.cache, layout_, span.request, op.layer, head) {
    const int per_token = 2 * layout_.key_dim + (2 + layout_.group) * layout_.value_dim + 2 * CHUNK;
    rows_ = scratch.take<float>(MOST_TOKENS * per_token + MOST_TENTATIVE_STATES * layout_.group * layout_.state_words);
    products_ = rows_ + MOST_TOKENS * 2 * layout_.key_dim;
    values_ = products_ + MOST_TOKENS * 2 * layout_.value_dim;
    dots_ = values_ + MOST_TOKENS * layout_.group * layout_.value_dim;
    tentative_states_ = dots_ + MOST_TOKENS * 2 * CHUNK;
  }

  void run() {
    const int root = span_.root(), first_chunk = span_.start / CHUNK * CHUNK;
    const int lag = root < op_.state.requests[span_.request].prompt_length ? PROMPT_LAG : 0;
    const int new_base = std::max(0, root - lag) / CHUNK * CHUNK;
    // Only a pass that is just timed finds a base outside these bounds.
    const int earliest = std::max(0, first_chunk - op_.cache.ring_size / CHUNK * CHUNK);
    int base = std::clamp(load<int32_t>(memory_.words), earliest, first_chunk);
    if (span_.start == 0) std::fill_n(memory_.states, layout_.group * layout_.state_words, 0.0f);

    Token tokens[MOST_TOKENS];
    for (; base < new_base; base += CHUNK) {
      compute(memory_.states, base, tokens, list_tokens(base, base - 1, tokens));
      advance(memory_.states, records_of(Token{0, base + CHUNK - 1, 0}), memory_.states);
    }
    store<int32_t>(memory_.words, base);
    run_tentative(memory_.states, base, base - 1, tentative_states_);
  }

 private:
  struct Token {
    int row, position, branch_depth;
  };

  // The position under which the ring holds this one of a token's path.
  int stored(const Token& token, int position) const {
    const int depth = position - span_.root();
    if (!token.branch_depth || depth <= 0) return position;
    return span_.root() + op_.batch.ancestors[size_t(token.row) * op_.state.max_depth + depth - 1];
  }

  Records records_of(const Token& token) const {
    Records records;
    records.count = token.position % CHUNK + 1;
    for (int j = 0; j < records.count; j++)
      records.at[j] = memory_.record(stored(token, token.position - records.count + 1 + j));
    return records;
  }

  // The span's tokens in a chunk, on the paths that enter it from the record `before`. Parents come first.
  int list_tokens(int chunk, int before, Token* tokens) const {
    int count = 0;
    for (int position = std::max(chunk, span_.start); position <= std::min(chunk + CHUNK - 1, span_.root()); position++)
      tokens[count++] = {span_.first_token + position - span_.start, position, 0};
    for (int node = 0, row = span_.first_token + span_.num_known; node < span_.num_nodes; node++, row++) {
      const Token token{row, op_.batch.positions[row], op_.batch.branch_depths[row]};
      if (token.position / CHUNK * CHUNK == chunk && stored(token, chunk - 1) == before) tokens[count++] = token;
    }
    return count;
  }

  // The chunks from the stored state on. Each path that leaves one gets a state of its own, which is not kept.
  void run_tentative(const float* states, int chunk, int before, float* spare) {
    Token tokens[MOST_TOKENS], next[MOST_TOKENS];
    const int count = list_tokens(chunk, before, tokens), last = chunk + CHUNK - 1;
    compute(states, chunk, tokens, count);
    const auto go_on_after = [&](const Token& token) {
      if (last >= span_.start && !list_tokens(last + 1, stored(token, last), next)) return;
      advance(states, records_of(token), spare);
      run_tentative(spare, last + 1, stored(token, last), spare + layout_.group * layout_.state_words);
    };
    if (last < span_.start) return go_on_after({0, last, 0});
    for (int i = 0; i < count; i++)
      if (tokens[i].position == last) go_on_after(tokens[i]);
  }

  void compute(const float* states, int chunk, const Token* tokens, int count) {
    const int key_dim = layout_.key_dim, value_dim = layout_.value_dim;
    Records paths[MOST_TOKENS];
    for (int i = 0; i < count; i++) {
      float *key = rows_ + 2 * i * key_dim, *query = key + key_dim, *dots = dots_ + 2 * i * CHUNK;
      convolve(tokens[i], query, key, values_ + i * layout_.group * value_dim);
      paths[i] = records_of(tokens[i]);
      for (int j = 0; j <= tokens[i].position - chunk; j++) {
        dots[j] = dot(key, paths[i].at[j] + layout_.key, key_dim);
        dots[CHUNK + j] = dot(query, paths[i].at[j] + layout_.key, key_dim);
      }
    }
    for (int member = 0; member < layout_.group && count; member++) {
      multiply(rows_, 2 * count, states + member * layout_.state_words, key_dim, value_dim, products_);
      for (int i = 0; i < count; i++) finish(tokens[i], i, paths[i], member);
    }
  }

  // Also starts the token's record, with its inputs and its key.
  void convolve(const Token& token, float* query, float* key, float* values) const {
    const StateCache& cache = op_.cache;
    const int key_dim = layout_.key_dim, value_width = layout_.group * layout_.value_dim, reach = cache.conv_width - 1;
    const int keys = cache.key_heads * key_dim, channels = 2 * keys + cache.key_heads * value_width;
    const float* inputs = op_.inputs.data + size_t(token.row) * op_.inputs.width;
    float* record = memory_.record(stored(token, token.position));
    const float* earlier[MAX_CONV_WIDTH];
    const int first_tap = std::max(0, reach - token.position);
    for (int tap = first_tap; tap < reach; tap++) earlier[tap] = memory_.record(stored(token, token.position - reach + tap));

    const auto run = [&](int channel, int place, int width, float* out) {
      for (int i = 0; i < width; i += LANES) {
        const float* weights = op_.conv + channel + i;
        const F32 own = load<F32>(inputs + channel + i);
        F32 sum = own * load<F32>(weights + reach * channels);
        for (int tap = first_tap; tap < reach; tap++)
          sum = madd(load<F32>(earlier[tap] + place + i), load<F32>(weights + tap * channels), sum);
        store(record + place + i, own);
        store(out + i, silu(sum));
      }
    };
    run(head_ * key_dim, 0, key_dim, query);
    run(keys + head_ * key_dim, key_dim, key_dim, key);
    run(2 * keys + head_ * value_width, 2 * key_dim, value_width, values);
    scale_to_length(query, key_dim, 1.0f / std::sqrt(float(key_dim)));
    scale_to_length(key, key_dim, 1.0f);
    std::copy_n(key, key_dim, record + layout_.key);
  }

  // For one value head: the token's G and u, and its output.
  void finish(const Token& token, int number, const Records& path, int member) const {
    const StateCache& cache = op_.cache;
    const int value_dim = layout_.value_dim, head = head_ * layout_.group + member, own = path.count - 1;
    const int update = layout_.updates + member * value_dim, decay = layout_.log_decays + member;
    const float* steps = op_.inputs.data + size_t(token.row + 1) * op_.inputs.width - cache.value_heads;
    const float *betas = steps - cache.value_heads, *gates = betas - (cache.value_heads - head) * value_dim;
    float* record = memory_.record(stored(token, token.position));
    const float step = softplus(splat(steps[head] + op_.step_biases[head]))[0];
    record[decay] = (own ? path.at[own - 1][decay] : 0) - op_.decay_rates[head] * step;
    const F32 beta = 1.0f / (1.0f + exp(splat(-betas[head]))), from_start = exp(splat(record[decay]));

    float for_key[CHUNK], for_query[CHUNK];
    path.decays(decay, for_key);
    for (int j = 0; j < path.count; j++) {
      for_query[j] = for_key[j] * dots_[(2 * number + 1) * CHUNK + j];
      for_key[j] *= dots_[2 * number * CHUNK + j];
    }
    const float *products = products_ + 2 * number * value_dim, *value = values_ + (number * layout_.group + member) * value_dim;
    float* out = op_.out.data + size_t(token.row) * op_.out.width + head * value_dim;
    for (int column = 0; column < value_dim; column += LINE) {
      F32 predicted[STRIP_VECTORS], mixed[STRIP_VECTORS];
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        predicted[v] = from_start * load<F32>(products + column + v * LANES);
        mixed[v] = from_start * load<F32>(products + value_dim + column + v * LANES);
      }
      for (int j = 0; j < own; j++) {
        UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
          const F32 earlier = load<F32>(path.at[j] + update + column + v * LANES);
          predicted[v] = madd(splat(for_key[j]), earlier, predicted[v]);
          mixed[v] = madd(splat(for_query[j]), earlier, mixed[v]);
        }
      }
      UNROLL for (int v = 0; v < STRIP_VECTORS; v++) {
        const F32 correction = beta * (load<F32>(value + column + v * LANES) - predicted[v]);
        store(record + update + column + v * LANES, correction);
        store(out + column + v * LANES, madd(splat(for_query[own]), correction, mixed[v]));
      }
    }
    rms_norm(out, op_.norm.weight, op_.norm.eps, value_dim, out);
    for (int i = 0; i < value_dim; i += LANES) store(out + i, load<F32>(out + i) * silu(load<F32>(gates + i)));
  }

  // The states after a whole chunk. `next` may be `states`.
  void advance(const float* states, const Records& chunk, float* next) const {
    constexpr int ROWS = 8 / STRIP_VECTORS;
    const int key_dim = layout_.key_dim, value_dim = layout_.value_dim;
    float *keys = rows_, *updates = products_;  // side by side, since the ring's stride would crowd the cache's sets
    for (int j = 0; j < CHUNK; j++) std::copy_n(chunk.at[j] + layout_.key, key_dim, keys + j * key_dim);
    for (int member = 0; member < layout_.group; member++) {
      float decays[CHUNK];
      chunk.decays(layout_.log_decays + member, decays);
      const F32 whole = exp(splat(chunk.at[CHUNK - 1][layout_.log_decays + member]));
      for (int column = 0; column < value_dim; column += LINE) {
        for (int j = 0; j < CHUNK; j++)
          for (int i = 0; i < LINE; i += LANES)
            store(updates + j * LINE + i, decays[j] * load<F32>(chunk.at[j] + layout_.updates + member * value_dim + column + i));
        for (int row = 0; row < key_dim; row += ROWS) {
          const int first = member * layout_.state_words + column * key_dim + row * LINE;
          F32 sums[ROWS * STRIP_VECTORS];
          UNROLL for (int n = 0; n < ROWS * STRIP_VECTORS; n++) sums[n] = whole * load<F32>(states + first + n * LANES);
          for (int j = 0; j < CHUNK; j++) {
            UNROLL for (int n = 0; n < ROWS * STRIP_VECTORS; n++) {
              const F32 key = splat(keys[j * key_dim + row + n / STRIP_VECTORS]);
              sums[n] = madd(key, load<F32>(updates + j * LINE + n % STRIP_VECTORS * LANES), sums[n]);
            }
          }
          UNROLL for (int n = 0; n < ROWS * STRIP_VECTORS; n++) store(next + first + n * LANES, sums[n]);
        }
      }
    }
  }

  const GatedDeltaOp& op_;
  const Span& span_;
  const int head_;
  const HeadLayout layout_;
  const HeadMemory memory_;
  // For each token of a chunk: k and q; those times the state; v of each value head; k . k_j and q . k_j.
  float *rows_, *products_, *values_, *dots_;
  float* tentative_states_;
};

}  // namespace

void specserve_gated_delta(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const GatedDeltaOp*>(arguments);
  const int spans = op.batch.header->num_spans;
  // Head by head, so that the tasks of a long prefill are not all in one thread's range.
  runtime->pool.for_each(spans * op.cache.key_heads, [&](int task, int thread) {
    const Span& span = op.batch.spans[task % spans];
    if (span.num_known) HeadPass(op, span, task / spans, runtime->own[thread]).run();
  });
}

void specserve_move_accepted(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const MoveAcceptedOp*>(arguments);
  const HeadLayout layout(op.cache);
  for (int number = 0; number < op.batch.header->num_spans; number++) {
    const Span& span = op.batch.spans[number];
    for (int index = 1; span.num_nodes && index < op.state.trees[number].num_nodes; index++) {
      const Node& node = op.state.nodes_of(number)[index];
      if (!(node.outcome & ACCEPTED) || node.slot == node.depth) continue;
      runtime->pool.for_each(op.cache.layers * op.cache.key_heads, [&](int task, int) {
        const HeadMemory memory(op.cache, layout, span.request, task / op.cache.key_heads, task % op.cache.key_heads);
        std::copy_n(memory.record(span.root() + node.slot), layout.record_words, memory.record(span.root() + node.depth));
      });
    }
  }
}
