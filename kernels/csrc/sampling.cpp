// Chooses tokens by the Gumbel-max rule, and reports logprobs. One thread does one whole row.
#include <algorithm>
#include <cfloat>

#include "noise.h"
#include "runtime.h"

namespace {

constexpr float NAN_CONFIDENCE = -1;  // as in sampling.py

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

void apply_penalties(const Draw& draw, float* scores, float* counts) {
  const SamplingRule& rule = *draw.rule;
  constexpr float DONE = -1;
  for (int i = 0; i < draw.position; i++) counts[draw.history[i]] = 0;
  for (int i = rule.prompt_length; i < draw.position; i++) counts[draw.history[i]]++;
  for (int i = 0; i < draw.position; i++) {
    const int token = draw.history[i];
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
float allowed_gap(const SamplingRule& rule, const float* scores, int length, float best, float* weights) {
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

void sample_row(Draw& draw, int vocab, Scratch& scratch) {
  const SamplingRule& rule = *draw.rule;
  float* scores = scratch.take<float>(2 * round_up(vocab, LANES));
  const int length = copy_padded(draw.logits, vocab, scores);
  float* spare = scores + length;

  for (int i = 0; i < rule.num_biases; i++) scores[rule.bias_tokens[i]] += rule.bias_values[i];
  if (draw.history) apply_penalties(draw, scores, spare);
  if (draw.position < rule.banned_until)
    for (int i = 0; i < rule.num_early_banned; i++) scores[rule.early_banned[i]] = -INFINITE;
  if (draw.allowed)
    for (int i = 0; i < vocab; i++) scores[i] = draw.allowed[i / 8] >> i % 8 & 1 ? scores[i] : -INFINITE;

  float best = row_max(scores, length);
  if (rule.temperature > 0) {
    const float gap = allowed_gap(rule, scores, length, best, spare), sharpness = 1 / rule.temperature;
    const Noise noise(rule.key, draw.position);
    for (int i = 0; i < length; i += LANES) {
      const F32 below = best - load<F32>(scores + i);
      store(scores + i, below <= gap ? noise.gumbel(lane_ids() + i) - below * sharpness : splat(-INFINITE));
    }
    best = row_max(scores, length);
  }
  draw.token = first_at_least(scores, length, best);
  const float total = exponentiate(scores, length, best, 1, spare);
  for (int rank = 0; rank < draw.rank; rank++) {
    scores[draw.token] = -INFINITE;
    draw.token = first_at_least(scores, length, row_max(scores, length));
  }
  draw.confidence = (draw.rank == 0 ? 1 : scores[draw.token] > -INFINITE ? spare[draw.token] : 0) / total;
  if (has_nan(draw.logits, vocab)) draw.confidence = NAN_CONFIDENCE;
}

void score_row(Score& score, int vocab, int width, Scratch& scratch) {
  float* logits = scratch.take<float>(2 * round_up(width, LANES));
  const int length = copy_padded(score.logits, width, logits);
  const float best = row_max(logits, length);
  const float log_total = log(splat(exponentiate(logits, length, best, 1, logits + length)))[0];
  const auto logprob = [&](int token) { return logits[token] - best - log_total; };

  const float own = logits[score.token];
  int above = 0;
  for (int token = 0; token < vocab; token++) above += logits[token] > own;
  for (int token = 0; token < score.token; token++) above += logits[token] == own;
  score.rank = above + 1;
  score.logprob = has_nan(score.logits, vocab) ? NAN : logprob(score.token);
  if (score.num_top == 0) return;

  int32_t* top = score.top_tokens;
  for (int token = 0; token < vocab; token++) {
    if (token >= score.num_top && logits[token] <= logits[top[score.num_top - 1]]) continue;
    int place = std::min(token, score.num_top - 1);
    for (; place > 0 && logits[top[place - 1]] < logits[token]; place--) top[place] = top[place - 1];
    top[place] = token;
  }
  for (int i = 0; i < score.num_top; i++) score.top_logprobs[i] = logprob(top[i]);
}

}  // namespace

void specserve_sample(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const SampleOp*>(arguments);
  runtime->pool.for_each(op.count, [&](int i, int thread) { sample_row(op.draws[i], op.vocab, runtime->own[thread]); });
}

void specserve_score(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const ScoreOp*>(arguments);
  runtime->pool.for_each(op.count, [&](int i, int thread) {
    score_row(op.scores[i], op.vocab, op.width, runtime->own[thread]);
  });
}
