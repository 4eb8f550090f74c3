// Checks a kernel library against scalar arithmetic, where no Python is at hand: on an emulated Arm processor.
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <vector>

#include "api.h"

static Runtime* runtime = specserve_start(3);

template <class Op>
static void run(void (*function)(Runtime*, const void*), const Op& op) {
  const Call call{function, &op};
  specserve_run(runtime, &call, 1);
}

static void require(bool holds, const char* what, int type) {
  if (holds) return;
  std::printf("%s is wrong for type %d\n", what, type);
  std::exit(1);
}

// Multiples of 1/8, which every floating-point type stores exactly.
static std::vector<float> random_values(int count) {
  std::vector<float> values(count);
  for (float& value : values) value = (std::rand() % 17 - 8) / 8.0f;
  return values;
}

// Eighths from -1 to 7/8, which every type stores exactly: as integers, with a scale of 1/8 and a zero point of 8.
static uint32_t encode(ElementType type, int eighths) {
  const float value = eighths / 8.0f;
  const __fp16 half = value, scaled_half = value / 256;
  uint32_t bits = 0;
  if (type == INT8 || type == INT4) return eighths + 8;
  if (type == FLOAT32 || type == BFLOAT16) std::memcpy(&bits, &value, 4);
  else std::memcpy(&bits, type == E4M3 ? &scaled_half : &half, 2);
  return type == BFLOAT16 ? bits >> 16 : type == E4M3 ? (bits >> 8 & 0x80) | (bits >> 7 & 0x7f) : bits;
}

static void check_matmul(ElementType type, bool round_activations) {
  const int32_t rows = 27, one = 1, inputs = 300, panels = 5, outputs = panels * specserve_panel_width();
  const bool is_integer = type == INT8 || type == INT4;
  const int size = type == FLOAT32 ? 4 : type == BFLOAT16 || type == FLOAT16 ? 2 : 1;
  std::vector<float> x = random_values(rows * inputs), matrix(outputs * inputs);
  std::vector<uint8_t> stored(matrix.size() * size);
  for (size_t i = 0; i < matrix.size(); i++) {
    const int eighths = std::rand() % 16 - 8;
    const uint32_t bits = encode(type, eighths);
    matrix[i] = eighths / 8.0f;
    std::memcpy(&stored[i * size], &bits, size);
  }
  const std::vector<float> scales(5, is_integer ? 0.125 : 1);
  const std::vector<uint8_t> zeros(5, is_integer ? 8 : 0);
  const std::vector<const float*> scale_rows(outputs, scales.data());
  const std::vector<const uint8_t*> zero_rows(outputs, zeros.data());
  std::vector<const void*> sources;
  for (int i = 0; i < outputs; i++) sources.push_back(&stored[i * inputs * size]);
  Weight weight{nullptr, nullptr, type, panels, inputs, 0, 64, round_activations, nullptr};
  std::vector<uint8_t> packed(panels * specserve_panel_bytes(&weight));
  weight.data = packed.data();
  run(specserve_pack, PackOp{weight, sources.data(), scale_rows.data(), zero_rows.data()});

  std::vector<float> out(rows * outputs), alone(outputs);
  run(specserve_linear, LinearOp{{x.data(), &rows, inputs}, {}, weight, {out.data(), &rows, outputs}, 0, outputs, STORE, 0});
  for (int row = 0; row < rows; row++) {
    run(specserve_linear, LinearOp{{&x[row * inputs], &one, inputs}, {}, weight, {alone.data(), &one, outputs}, 0, outputs, STORE, 0});
    for (int column = 0; column < outputs; column++) {
      double sum = 0;
      for (int k = 0; k < inputs; k++) sum += x[row * inputs + k] * matrix[column * inputs + k];
      require(std::fabs(out[row * outputs + column] - sum) < (!round_activations ? 1e-4 : type == INT4 ? 0.12 : 1e-3), "matmul", type);
      require(out[row * outputs + column] == alone[column], "a row alone", type);
    }
  }
}

static void check_attention(ElementType type) {
  const int32_t rows = 21, dim = 12, blocks[] = {0, 1, 2};
  std::vector<int32_t> positions(rows), no_branches(rows);
  std::vector<float> qkv = random_values(rows * 3 * dim), no_rotation(rows * dim), out(rows * dim), pool(1024);
  for (int i = 0; i < rows * dim; i++) no_rotation[i] = i % dim < dim / 2, positions[i / dim] = i / dim;
  const BatchHeader header{1, 0, 0};
  const Span span{0, 0, rows, 0, 0, 0, 0, 0, 0, 0};
  const int32_t* places = positions.data();
  const AttentionMetadata batch{&header, &span, places, places, places, no_branches.data(), nullptr, blocks, 0, 3};
  const KvCache cache{(uint8_t*)pool.data(), type, 8, 1, dim, 0, nullptr, 0};
  run(specserve_rope, RopeOp{{qkv.data(), &rows, 3 * dim}, batch, cache, no_rotation.data(), {}, {}, {}});
  run(specserve_attention, AttentionOp{{qkv.data(), &rows, 3 * dim}, batch, cache, {out.data(), &rows, dim}, 0, 1 / std::sqrt(float(dim))});
  for (int i = 0; i < rows * dim; i++) {
    double total = 0, mixed = 0;
    for (int key = 0; key <= i / dim; key++) {
      double score = 0;
      for (int d = 0; d < dim; d++) score += qkv[i / dim * 3 * dim + d] * qkv[(key * 3 + 1) * dim + d];
      total += std::exp(score / std::sqrt(dim));
      mixed += std::exp(score / std::sqrt(dim)) * qkv[(key * 3 + 2) * dim + i % dim];
    }
    require(std::fabs(out[i] - mixed / total) < 1e-5, "attention", type);
  }
}

int main() {
  for (ElementType type : {FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, E4M3}) check_matmul(type, false);
  for (ElementType type : {INT8, INT4}) check_matmul(type, true);
  for (ElementType type : {FLOAT32, BFLOAT16, FLOAT16, E4M3, E5M2}) check_attention(type);

  // The caller compares these with the definition of the noise.
  std::vector<float> flat(999);
  const int32_t one = 1, first_output = 0;
  Request request{};
  request.key = 7, request.temperature = request.top_p = request.repetition_penalty = 1;
  Span span{};
  Output output{};
  Choice choices[MAX_RANKS];
  LogitsOp op{};
  op.state.requests = &request, op.state.vocab = 999;
  op.batch.spans = &span, op.batch.output_records = &output, op.batch.choices = choices;
  op.logits = {flat.data(), &one, 999}, op.outputs = &first_output;
  for (; output.position < 8; output.position++) {
    run(specserve_sample, op);
    std::printf("%d ", choices[0].token);
  }
  specserve_stop(runtime);
}
