// Checks a kernel library against scalar arithmetic, where no Python is at hand: on an emulated Arm processor.
#include <algorithm>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <numeric>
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

// Eighths from -1 to 7/8, which every floating-point type stores exactly.
static uint32_t encode(ElementType type, int eighths) {
  const float value = eighths / 8.0f;
  const __fp16 half = value, scaled_half = value / 256;
  uint32_t bits = 0;
  if (type == FLOAT32 || type == BFLOAT16) std::memcpy(&bits, &value, 4);
  else std::memcpy(&bits, type == E4M3 ? &scaled_half : &half, 2);
  return type == BFLOAT16 ? bits >> 16 : type == E4M3 ? (bits >> 8 & 0x80) | (bits >> 7 & 0x7f) : bits;
}

constexpr int INPUTS = 300, PANELS = 5;

struct Matrix {
  std::vector<float> values;  // [outputs, INPUTS]
  std::vector<uint8_t> packed;
  Weight weight;
};

// Integer types get a scale and a zero point for each group. Their first two outputs hold only the highest and only
// the lowest code, which make the largest sums.
static Matrix random_matrix(ElementType type, int group, bool round_activations) {
  const int outputs = PANELS * specserve_panel_width(), groups = (INPUTS + group - 1) / group;
  const int size = type == FLOAT32 ? 4 : type == BFLOAT16 || type == FLOAT16 ? 2 : 1;
  const int codes = type == INT8 ? 256 : type == INT4 ? 16 : 0;
  std::vector<float> values(outputs * INPUTS), scales(outputs * groups, 1);
  std::vector<uint8_t> stored(values.size() * size), zeros(scales.size());
  for (size_t i = 0; codes && i < scales.size(); i++) {
    scales[i] = (std::rand() % 4 + 1) / 4.0f / codes;
    zeros[i] = std::rand() % codes;
  }
  for (int i = 0; i < outputs * INPUTS; i++) {
    const int output = i / INPUTS, at = output * groups + i % INPUTS / group;
    if (codes) {
      stored[i] = output == 0 ? codes - 1 : output == 1 ? 0 : std::rand() % codes;
      values[i] = (stored[i] - zeros[at]) * scales[at];
    } else {
      const int eighths = std::rand() % 16 - 8;
      const uint32_t bits = encode(type, eighths);
      std::memcpy(&stored[i * size], &bits, size);
      values[i] = eighths / 8.0f;
    }
  }
  std::vector<const void*> sources;
  std::vector<const float*> scale_rows;
  std::vector<const uint8_t*> zero_rows;
  for (int output = 0; output < outputs; output++) {
    sources.push_back(&stored[output * INPUTS * size]);
    scale_rows.push_back(&scales[output * groups]);
    zero_rows.push_back(&zeros[output * groups]);
  }
  Matrix matrix{values, {}, {nullptr, nullptr, type, PANELS, INPUTS, 0, group, round_activations, nullptr}};
  matrix.packed.resize(PANELS * specserve_panel_bytes(&matrix.weight));
  matrix.weight.data = matrix.packed.data();
  run(specserve_pack, PackOp{matrix.weight, sources.data(), scale_rows.data(), zero_rows.data()});
  return matrix;
}

// As above, the first two outputs make the largest sums. The inputs past the last whole group meet zeros.
static Matrix random_fp4_matrix(ElementType type, int group, bool round_activations) {
  constexpr float MAGNITUDES[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6}, OUTPUT_SCALE = 0.125;
  const int outputs = PANELS * specserve_panel_width(), groups = (INPUTS + group - 1) / group, row_bytes = groups * group / 2;
  std::vector<float> values(outputs * INPUTS);
  std::vector<uint8_t> stored(outputs * row_bytes), scales(outputs * groups);
  std::vector<const void*> sources;
  std::vector<const uint8_t*> scale_rows;
  for (int output = 0; output < outputs; output++) {
    float scale = 0;
    for (int k = 0; k < INPUTS; k++) {
      if (k % group == 0) {
        const int eighths = type == NVFP4 ? std::rand() % 7 + 1 : 1 << std::rand() % 3;
        scale = eighths / 8.0f;
        scales[output * groups + k / group] = type == NVFP4 ? encode(E4M3, eighths) : 127 + std::ilogb(scale);
      }
      const int code = output == 0 ? 7 : output == 1 ? 15 : std::rand() % 16;
      stored[output * row_bytes + k / 2] |= code << k % 2 * 4;
      values[output * INPUTS + k] = (code & 8 ? -scale : scale) * MAGNITUDES[code & 7] * OUTPUT_SCALE;
    }
    sources.push_back(&stored[output * row_bytes]);
    scale_rows.push_back(&scales[output * groups]);
  }
  const std::vector<const float*> output_scales(outputs, &OUTPUT_SCALE);
  Matrix matrix{values, {}, {nullptr, nullptr, type, PANELS, groups * group, 0, group, round_activations, nullptr}};
  matrix.packed.resize(PANELS * specserve_panel_bytes(&matrix.weight));
  matrix.weight.data = matrix.packed.data();
  run(specserve_pack, PackOp{matrix.weight, sources.data(), output_scales.data(), scale_rows.data()});
  return matrix;
}

static std::vector<float> multiply(float* x, int32_t rows, const Matrix& matrix) {
  const int32_t outputs = PANELS * specserve_panel_width();
  std::vector<float> out(rows * outputs, NAN);
  run(specserve_linear, LinearOp{{x, &rows, INPUTS}, {}, matrix.weight, {out.data(), &rows, outputs}, 0, outputs, STORE, 0});
  return out;
}

static void check_matmul(ElementType type, int group, bool round_activations) {
  const bool is_fp4 = type == NVFP4 || type == MXFP4;
  const int rows = 27, outputs = PANELS * specserve_panel_width(), limit = type == INT4 || is_fp4 ? 127 : 32767;
  const Matrix matrix = (is_fp4 ? random_fp4_matrix : random_matrix)(type, group, round_activations);
  // Multiples of 1 / limit with a 1 in every group, so that rounding loses nothing. Two rows are all 1 and all -1.
  std::vector<float> x(rows * INPUTS);
  for (int i = 0; i < rows * INPUTS; i++)
    x[i] = i % INPUTS % 16 == 0 ? 1 : float(std::rand() % (2 * limit + 1) - limit) / limit;
  std::fill_n(&x[0], INPUTS, 1);
  std::fill_n(&x[INPUTS], INPUTS, -1);

  const std::vector<float> out = multiply(x.data(), rows, matrix);
  for (int i = 0; i < rows * outputs; i++) {
    double sum = 0;
    for (int k = 0; k < INPUTS; k++) sum += double(x[i / outputs * INPUTS + k]) * matrix.values[i % outputs * INPUTS + k];
    require(std::fabs(out[i] - sum) < 1e-4, "matmul", type);
  }
  // Each height of tile is a kernel of its own.
  for (int count = 1; count <= 13; count++) {
    const std::vector<float> part = multiply(&x[count * INPUTS], count, matrix);
    require(std::equal(part.begin(), part.end(), &out[count * outputs]), "a smaller batch", type);
  }
}

static void check_embedding(ElementType type) {
  const Matrix table = random_matrix(type, 64, false);
  const int32_t count = PANELS * specserve_panel_width();
  std::vector<int32_t> tokens(count);
  std::iota(tokens.begin(), tokens.end(), 0);
  std::vector<float> out(count * INPUTS, NAN);
  run(specserve_embed, EmbedOp{table.weight, {tokens.data(), &count}, {out.data(), &count, INPUTS}, 0, count, 1});
  require(out == table.values, "an embedding", type);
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
  const KvCache cache{(uint8_t*)pool.data(), type, 8, 1, dim, 0, nullptr, 0, 1, 8 * 2 * dim};
  run(specserve_rope, RopeOp{{qkv.data(), &rows, 3 * dim}, batch, cache, no_rotation.data(), dim / 2, dim / 2, nullptr, 1, {}, {}, {}});
  run(specserve_attention, AttentionOp{{qkv.data(), &rows, 3 * dim}, batch, cache, {out.data(), &rows, dim}, 0, 1 / std::sqrt(float(dim)), nullptr});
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

// Given names of instruction sets, it only prints those that the processor runs.
int main(int count, char** names) {
  for (int i = 1; i < count; i++)
    if (specserve_supports(names[i])) std::puts(names[i]);
  if (count > 1) return 0;

  for (ElementType type : {FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, E4M3}) check_matmul(type, 64, false);
  for (ElementType type : {INT8, INT4})
    for (int group : {16, 64, 256}) check_matmul(type, group, true);
  for (bool rounds : {true, false}) check_matmul(NVFP4, 16, rounds), check_matmul(MXFP4, 32, rounds);
  for (ElementType type : {FLOAT32, BFLOAT16, FLOAT16, INT8}) check_embedding(type);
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
