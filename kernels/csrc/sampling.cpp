// Chooses tokens by the Gumbel-max rule, and reports logprobs. One thread does one whole row.
#include <algorithm>
#include <cfloat>

#include "noise.h"
#include "runtime.h"

namespace {

bool has_nan(const float* logits, int count) {
  I32 found{};
  for (int i = 0; i < count; i += LANES) {
    const F32 values = load_up_to(logits + i, count - i);
    found |= values != values;
  }
  for (int lane = 0; lane < LANES; lane++)
    if (found[lane]) return true;
  return false;
}

// Copies a row, padded to whole vectors. NaN becomes minus infinity, so that some valid token always wins.
int copy_padded(const float* logits, int count, float* out) {
  const int length = round_up(count, LANES);
  for (int i = 0; i < count; i += LANES)
    store(out + i, min(max(load_up_to(logits + i, count - i), splat(-INFINITE)), splat(FLT_MAX)));
  std::fill(out + count, out + length, -INFINITE);
  return length;
}

int first_at_least(const float* scores, int length, float bound) {
  I32 first = splat(length);
  for (int i = length - LANES; i >= 0; i -= LANES) first = load<F32>(scores + i) >= bound ? lane_ids() + i : first;
  int lowest = length;
  for (int lane = 0; lane < LANES; lane++) lowest = std::min(lowest, first[lane]);
  return lowest;
}

// The tokens before the one that is sampled: the committed ones, and then the path of a node.
struct History {
  const int32_t* committed;
  int num_committed, length;
  int32_t drafted[MAX_DEPTH];

  int operator[](int place) const { return place < num_committed ? committed[place] : drafted[place - num_committed]; }
};

History history_of(const PersistentBatch& state, const Output& output, int request) {
  History history{state.tokens_of(request), output.num_history, output.num_history, {}};
  for (int id = output.node; id; history.length++) {
    const Node& node = state.nodes_of(output.span)[id];
    history.drafted[node.depth - 1] = node.token;
    id = node.parent;
  }
  return history;
}

void apply_penalties(const Request& rule, const History& history, float* scores, float* counts) {
  constexpr float DONE = -1;
  for (int i = 0; i < history.length; i++) counts[history[i]] = 0;
  for (int i = rule.prompt_length; i < history.length; i++) counts[history[i]]++;
  for (int i = 0; i < history.length; i++) {
    const int token = history[i];
    if (counts[token] == DONE) continue;
    float score = scores[token];
    score = std::min(score > 0 ? score / rule.repetition_penalty : score * rule.repetition_penalty, FLT_MAX);
    if (counts[token] > 0) score -= rule.frequency_penalty * counts[token] + rule.presence_penalty;
    scores[token] = score;
    counts[token] = DONE;
  }
}

// The weight (the number, if `weights` is null) of the tokens that lie within `gap` of the best score.
float weight_within(const float* scores, const float* weights, int length, float best, float gap) {
  F32 total{};
  for (int i = 0; i < length; i += LANES)
    total += best - load<F32>(scores + i) <= gap ? (weights ? load<F32>(weights + i) : splat(1.0f)) : F32{};
  return sum_lanes(total);
}

// The least gap up to `widest` that holds `wanted` weight. Non-negative floats are ordered as their bits,
// so a bisection finds it without sorting, and tied tokens stay or go together.
float narrowest_gap(const float* scores, const float* weights, int length, float best, float widest, float wanted) {
  uint32_t low = 0, high = load<uint32_t>(&widest);
  while (low < high) {
    const uint32_t middle = low + (high - low) / 2;
    if (weight_within(scores, weights, length, best, load<float>(&middle)) >= wanted) high = middle;
    else low = middle + 1;
  }
  return load<float>(&low);
}

// How far below the best score a token may lie, by min-p, then top-k, then top-p.
float allowed_gap(const Request& rule, const float* scores, int length, float best, float* weights) {
  float gap = FLT_MAX;
  if (rule.min_p > 0) gap = std::fabs(rule.temperature * log(splat(rule.min_p))[0]);
  if (rule.top_k > 0) gap = narrowest_gap(scores, nullptr, length, best, gap, rule.top_k);
  if (rule.top_p < 1) {
    exponentiate(scores, length, best, 1 / rule.temperature, weights);
    const float total = weight_within(scores, weights, length, best, gap);
    gap = narrowest_gap(scores, weights, length, best, gap, rule.top_p * total);
  }
  return gap;
}

const uint32_t* mask_of(const PersistentBatch& state, const Output& output) {
  const int offset = output.node ? state.nodes_of(output.span)[output.node].order + 1 : 0;
  return state.masks + size_t(state.first_masks[output.span] + offset) * state.mask_words;
}

void sample_row(const LogitsOp& op, int row, Scratch& scratch) {
  const PersistentBatch& state = op.state;
  const Output& output = op.batch.output_records[op.outputs[row]];
  const int request = op.batch.spans[output.span].request, vocab = state.vocab;
  const Request& rule = state.requests[request];
  if (output.position < rule.prompt_length) return;
  const float* logits = op.logits.data + size_t(row) * op.logits.width;
  float* scores = scratch.take<float>(2 * round_up(vocab, LANES));
  const int length = copy_padded(logits, vocab, scores);
  float* spare = scores + length;

  for (int i = 0; i < rule.num_biases; i++) scores[rule.biases[i]] += load<float>(rule.biases + rule.num_biases + i);
  if (rule.repetition_penalty != 1 || rule.frequency_penalty != 0 || rule.presence_penalty != 0)
    apply_penalties(rule, history_of(state, output, request), scores, spare);
  if (output.position < rule.banned_until)
    for (int i = 0; i < rule.num_early_banned; i++) scores[rule.early_banned[i]] = -INFINITE;
  if (op.uses_masks && state.entries[output.span].is_constrained) {
    const uint32_t* allowed = mask_of(state, output);
    for (int i = 0; i < vocab; i++) scores[i] = allowed[i / 32] >> i % 32 & 1 ? scores[i] : -INFINITE;
  }

  float best = row_max(scores, length);
  if (rule.temperature > 0) {
    const float gap = allowed_gap(rule, scores, length, best, spare), sharpness = 1 / rule.temperature;
    const Noise noise(rule.key, output.position);
    for (int i = 0; i < length; i += LANES) {
      const F32 below = best - load<F32>(scores + i);
      store(scores + i, below <= gap ? noise.gumbel(lane_ids() + i) - below * sharpness : splat(-INFINITE));
    }
    best = row_max(scores, length);
  }
  const float total = exponentiate(scores, length, best, 1, spare);
  const bool is_nan = has_nan(logits, vocab);
  Choice* choices = op.batch.choices + size_t(op.outputs[row]) * MAX_RANKS;
  for (int rank = 0; rank < (op.is_draft ? state.step->num_ranks : 1); rank++) {
    const int token = first_at_least(scores, length, rank ? row_max(scores, length) : best);
    const float weight = rank == 0 ? 1 : scores[token] > -INFINITE ? spare[token] : 0;
    choices[rank] = {token, is_nan ? NAN_CONFIDENCE : weight / total};
    scores[token] = -INFINITE;
  }
}

void score_row(const LogitsOp& op, int row, Scratch& scratch) {
  const Output& output = op.batch.output_records[op.outputs[row]];
  const int request = op.batch.spans[output.span].request, vocab = op.state.vocab, width = op.logits.width;
  const Request& rule = op.state.requests[request];
  const bool is_prompt = output.position < rule.prompt_length;
  const int num_top = std::min(vocab, is_prompt ? rule.num_prompt_logprobs : rule.num_logprobs);
  if (num_top < 0) return;
  Score& score = op.batch.scores[op.outputs[row]];
  score.token = is_prompt ? op.state.tokens_of(request)[output.position] : op.batch.choices[size_t(op.outputs[row]) * MAX_RANKS].token;

  const float* source = op.logits.data + size_t(row) * width;
  float* logits = scratch.take<float>(2 * round_up(width, LANES));
  const int length = copy_padded(source, width, logits);
  const float best = row_max(logits, length);
  const float log_total = log(splat(exponentiate(logits, length, best, 1, logits + length)))[0];
  const auto logprob = [&](int token) { return logits[token] - best - log_total; };

  const float own = logits[score.token];
  int above = 0;
  for (int token = 0; token < vocab; token++) above += logits[token] > own;
  for (int token = 0; token < score.token; token++) above += logits[token] == own;
  score.rank = above + 1;
  score.logprob = has_nan(source, vocab) ? NAN : logprob(score.token);
  if (num_top == 0) return;

  int32_t* top = score.top_tokens;
  for (int token = 0; token < vocab; token++) {
    if (token >= num_top && logits[token] <= logits[top[num_top - 1]]) continue;
    int place = std::min(token, num_top - 1);
    for (; place > 0 && logits[top[place - 1]] < logits[token]; place--) top[place] = top[place - 1];
    top[place] = token;
  }
  for (int i = 0; i < num_top; i++) score.top_logprobs[i] = logprob(top[i]);
}

}  // namespace

void specserve_sample(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const LogitsOp*>(arguments);
  runtime->pool.for_each(*op.logits.count, [&](int row, int thread) { sample_row(op, row, runtime->own[thread]); });
}

void specserve_score(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const LogitsOp*>(arguments);
  runtime->pool.for_each(*op.logits.count, [&](int row, int thread) { score_row(op, row, runtime->own[thread]); });
}
