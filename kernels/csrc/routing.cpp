// Chooses each row's experts, and sums their results.
#include <algorithm>

#include "runtime.h"
#include "vector_math.h"

void specserve_route(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const RouteOp*>(arguments);
  const int experts = op.routes.experts, top_k = op.routes.top_k, padded = round_up(experts, LANES);
  runtime->pool.for_each(*op.logits.count, [&](int row, int thread) {
    float* weights = runtime->own[thread].take<float>(padded);
    std::fill(std::copy_n(op.logits.data + size_t(row) * experts, experts, weights), weights + padded, -INFINITE);
    const float all = exponentiate(weights, padded, row_max(weights, padded), 1, weights);
    std::replace_if(weights, weights + experts, [](float weight) { return weight != weight; }, 0.0f);
    int32_t* choices = op.routes.choices + size_t(row) * top_k;
    float *shares = op.routes.shares + size_t(row) * top_k, chosen = 0;
    for (int place = 0; place < top_k; place++) {
      choices[place] = std::max_element(weights, weights + experts) - weights;
      chosen += shares[place] = weights[choices[place]];
      weights[choices[place]] = -1;
    }
    for (int place = 0; place < top_k; place++) shares[place] *= op.scale / (op.normalizes ? chosen : all);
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
