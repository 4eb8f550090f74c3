// Elementwise work that a matmul does not finish by itself: gates, clamped activations and soft caps.
#include <algorithm>

#include "runtime.h"
#include "vector_math.h"

namespace {

constexpr int TASK_COLUMNS = 16384;  // so that the threads share a row of logits

INLINE F32 apply(Function function, F32 x) {
  switch (function) {
    case SIGMOID: return sigmoid(x);
    case SILU: return silu(x);
    case GELU: return gelu(x);
    case TANH: return 1.0f - 2.0f / (1.0f + exp(2.0f * x));
    default: return x;
  }
}

void activate_columns(const ActivateOp& op, size_t pair, int begin, int end) {
  const bool is_one_column = op.x.width == 1;
  const float* x = op.x.data + (is_one_column ? pair / op.pairs : pair * (op.x.width / op.pairs));
  const float* factors = op.factors.data ? op.factors.data + pair * (op.factors.width / op.pairs) + op.first_factor : nullptr;
  float* out = op.out.data + pair * (op.out.width / op.pairs);
  const F32 limit = splat(op.limit);
  for (int i = begin; i < end; i += LANES) {
    const F32 input = is_one_column ? splat(*x) : load_up_to(x + i, end - i);
    F32 result = op.scale * apply(op.function, op.input_scale * (input > limit ? limit : input));
    if (factors) {
      const F32 own = load_up_to(factors + i, end - i);
      result *= (own > limit ? limit : own < -limit ? -limit : own) + op.factor_offset;
    }
    store_up_to(out + i, input == input ? result : input, end - i);  // `exp` would hide a NaN from the sampler
  }
}

}  // namespace

void specserve_activate(Runtime* runtime, const void* arguments) {
  const auto& op = *static_cast<const ActivateOp*>(arguments);
  const int run = op.out.width / op.pairs, parts = ceil_div(run, TASK_COLUMNS);
  runtime->pool.for_each(*op.out.count * parts, [&](int task, int) {
    const int row = task / parts, begin = task % parts * TASK_COLUMNS;
    for (int pair = 0; pair < op.pairs; pair++)
      activate_columns(op, size_t(row) * op.pairs + pair, begin, std::min(run, begin + TASK_COLUMNS));
  });
}
