// Chooses each row's experts, and sums their results.
#include <algorithm>
#include <functional>

#include "runtime.h"
#include "vector_math.h"

namespace {

// Writes the experts' weights, and returns what they must be divided by. `weights` has room for whole vectors.
float weigh_experts(const RouteOp& op, const float* logits, float* weights) {
  const int experts = op.routes.experts, padded = round_up(experts, LANES);
  std::fill(std::copy_n(logits, experts, weights), weights + padded, -INFINITE);
  float all = 1;
  if (op.is_sigmoid) for (int i = 0; i < padded; i += LANES) store(weights + i, sigmoid(load<F32>(weights + i)));
  else all = exponentiate(weights, padded, row_max(weights, padded), 1, weights);
  std::replace_if(weights, weights + experts, [](float weight) { return weight != weight; }, 0.0f);
  return all;
}

// Gives the experts of all but the best groups the lowest rank.
void shut_groups(const RouteOp& op, float* ranks, float* group_ranks) {
  const int size = op.routes.experts / op.groups;
  for (int group = 0; group < op.groups; group++) {
    float best[2];
    std::partial_sort_copy(ranks + group * size, ranks + (group + 1) * size, best, best + op.summed_per_group, std::greater());
    group_ranks[group] = op.summed_per_group == 2 ? best[0] + best[1] : best[0];
  }
  for (int taken = 0; taken < op.top_groups; taken++) *std::max_element(group_ranks, group_ranks + op.groups) = -INFINITE;
  for (int group = 0; group < op.groups; group++)
    if (group_ranks[group] != -INFINITE) std::fill_n(ranks + group * size, size, -INFINITE);
}

}  // namespace

void specserve_route(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const RouteOp*>(arguments);
  const int experts = op.routes.experts, top_k = op.routes.top_k, padded = round_up(experts, LANES);
  runtime->pool.for_each(*op.logits.count, [&](int row, int thread) {
    float *weights = runtime->own[thread].take<float>(2 * padded + op.groups), *ranks = weights + padded;
    const float all = weigh_experts(op, op.logits.data + size_t(row) * experts, weights);
    for (int i = 0; i < experts; i++) ranks[i] = op.rank_bias ? weights[i] + op.rank_bias[i] : weights[i];
    if (op.top_groups < op.groups) shut_groups(op, ranks, ranks + padded);
    int32_t* choices = op.routes.choices + size_t(row) * top_k;
    float *shares = op.routes.shares + size_t(row) * top_k, chosen = 0;
    for (int place = 0; place < top_k; place++) {
      choices[place] = std::max_element(ranks, ranks + experts) - ranks;
      chosen += shares[place] = weights[choices[place]];
      ranks[choices[place]] = -INFINITE;
    }
    const float factor = op.scale / (op.normalizes ? chosen + 1e-20f : all);  // sigmoids can all be 0
    for (int place = 0; place < top_k; place++) {
      shares[place] *= factor;
      if (op.expert_scales) shares[place] *= op.expert_scales[choices[place]];
    }
  });
}

void specserve_mix(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const MixOp*>(arguments);
  const int width = op.out.width, top_k = op.routes.top_k;
  runtime->pool.for_each(*op.x.count, [&](int row, int) {
    float* out = op.out.data + size_t(row) * width;
    for (int i = 0; i < width; i += LANES) {
      F32 sum{};
      for (size_t pair = size_t(row) * top_k; pair < size_t(row + 1) * top_k; pair++)
        sum = madd(splat(op.routes.shares[pair]), load_up_to(op.x.data + pair * width + i, width - i), sum);
      store_up_to(out + i, op.accumulates ? sum + load_up_to(out + i, width - i) : sum, width - i);
    }
  });
}

void specserve_scatter_pairs(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const ScatterPairsOp*>(arguments);
  const int top_k = op.routes.top_k, width = op.x.width / top_k;
  runtime->pool.for_each(*op.x.count, [&](int row, int) {
    float* out = op.out.data + size_t(row) * op.out.width;
    std::fill_n(out, op.out.width, op.filler);
    for (size_t pair = size_t(row) * top_k; pair < size_t(row + 1) * top_k; pair++) {
      const int32_t* columns = op.columns + size_t(op.routes.choices[pair]) * width;
      for (int i = 0; i < width; i++) out[columns[i]] = op.x.data[pair * width + i];
    }
  });
}
