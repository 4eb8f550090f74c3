// The C interface of a kernel library. specserve_kernels/cpu/abi.py mirrors these structs field by field.
//
// Every op is batch-invariant: the bits of an output row depend on that row's inputs and on the library,
// never on the other rows or on the number of threads. Callers validate; nothing here checks a bound.
#pragma once

#include <cstdint>

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Runtime;

enum ElementType : int32_t { FLOAT32 = 0, BFLOAT16 = 1, FLOAT16 = 2, INT8 = 3, INT4 = 4, E4M3 = 5, E5M2 = 6 };

// Counts sit behind pointers so that a recorded op can be replayed on a batch of another size.
struct Index {
  const int32_t* values;
  const int32_t* count;
};

struct Activations {
  float* data;  // [count, width]
  const int32_t* count;
  int32_t width;
};

struct Weight {
  uint8_t* data;      // panels, as weight_formats.h lays them out
  const float* bias;  // [panels, panel width], or null
  ElementType type;
  int32_t panels;
  int32_t inputs;
  int32_t gated;  // a panel's first half holds gate columns, its second half the matching up columns
  // The rest is for quantized weights.
  int32_t group;  // inputs that share a scale: a power of two from 16 to 256
  int32_t round_activations;
  const int32_t* order;  // [inputs]: the input that each stored one meets, or null for the same
};

struct Norm {
  const float* weight;  // null for no norm
  float eps;
};

struct Batch {
  const int32_t* num_sequences;
  const int32_t* row_starts;   // [sequences + 1]
  const int32_t* positions;    // [rows], consecutive within a sequence
  const int32_t* slots;        // [rows], block * block_size + offset
  const int32_t* block_table;  // [sequences, table_width]
  int32_t table_width;
};

// For each block and head: keys as [key_dim, block_size], then values as [block_size, head_dim].
// Loads may run one vector past the last block, so the allocation must be that much longer.
struct KvCache {
  uint8_t* data;
  ElementType type;
  int32_t block_size;
  int32_t heads;
  int32_t head_dim;
  int32_t window;  // keys that a query sees, itself included; 0 for all
  const float* scales;  // [2, heads]: a stored key, then value, times this is the real one; null for 1
  // For a latent cache, the width of a key; a query is then as wide as a key and a value, and meets both. Otherwise 0.
  int32_t rope_dim;

  int key_dim() const { return rope_dim ? rope_dim : head_dim; }
  int query_dim() const { return rope_dim + head_dim; }
};

struct PackOp {
  Weight weight;
  // One source row for each column of each panel, null for padding. Rows are of the weight's type, with a whole
  // byte for an integer code, and in the stored order.
  const void* const* sources;
  // For a quantized weight, likewise a row of each group's scale and a row of its zero point.
  const float* const* scales;
  const uint8_t* const* zeros;
};

struct EmbedOp {
  Weight table;
  Index tokens;
  Activations out;
  int32_t first_token;  // the table holds these; any other token gets zeros
  int32_t end_token;
  float scale;
};

struct SelectOp {
  Activations x;
  Index rows;
  Activations out;
};

struct PlaceOp {
  Activations x;
  Norm norm;
  const int32_t* rows;     // [x.count]: the row of `out` for each; null for the same
  const int32_t* columns;  // [x.width]: the column of `out` for each; null for a run from `first_column`
  int32_t first_column;
  Activations out;
  int32_t accumulates;
};

struct CopySlotsOp {
  KvCache cache;
  Index sources;
  Index targets;
};

// What becomes of a result y: out = y, out += y, or out = activation(out) * y.
enum Finish : int32_t { STORE = 0, ADD = 1, GATE = 2 };

struct LinearOp {
  Activations x;
  Norm norm;
  Weight weight;
  Activations out;
  int32_t first_column;  // of `out`
  int32_t columns;
  Finish finish;
  int32_t gelu;  // in place of SiLU
};

// A pair is a row and one of its experts, numbered row * top_k + the place of that choice.
struct Routes {
  int32_t* choices;  // [pairs]; null where each row takes all experts in order
  float* shares;     // [pairs]
  int32_t experts;
  int32_t top_k;
};

struct RouteOp {
  Activations logits;
  Routes routes;  // out
  int32_t normalizes;
  float scale;
};

struct ExpertLinearOp {
  Activations x;  // an input for each row, or for each pair
  Norm norm;
  const Weight* weights;  // [experts]
  Routes routes;
  Activations out;  // a result for each pair
};

struct MixOp {
  Activations x;  // a result for each pair
  Routes routes;
  Activations out;
  int32_t accumulates;
};

struct RopeOp {
  Activations qkv;
  Batch batch;
  KvCache cache;
  const float* table;  // [positions, key_dim]: cosines, then sines
  Norm query_norm;
  Norm key_norm;
  Norm value_norm;
};

struct AttentionOp {
  Activations qkv;
  Batch batch;
  KvCache cache;
  Activations out;
  int32_t sees_later_rows;  // of its own sequence
  float scale;              // of the scores
};

// For a batch of one sequence. Weights are summed as integers, so neither chunks nor threads can change a total.
constexpr float WHOLE_WEIGHT = 1 << 30;

struct WeighKeysOp {
  Activations qkv;
  Batch batch;
  KvCache cache;
  int64_t* totals;  // [heads, capacity]
  int32_t capacity;
  float scale;
};

struct SamplingRule {
  uint64_t key;
  const int32_t* bias_tokens;
  const float* bias_values;
  const int32_t* early_banned;  // tokens that cannot be chosen before position `banned_until`
  int32_t num_biases;
  int32_t num_early_banned;
  int32_t banned_until;
  int32_t prompt_length;
  int32_t top_k;
  float temperature;
  float top_p;
  float min_p;
  float repetition_penalty;
  float frequency_penalty;
  float presence_penalty;
};

struct Draw {
  const float* logits;
  const SamplingRule* rule;
  const int32_t* history;  // the `position` tokens before this one; null if the rule has no penalty
  const uint8_t* allowed;  // a bit for each token, the lowest first; null allows all
  int32_t position;
  int32_t token;     // out
  float confidence;  // out: the token's share of the softmax over the noisy scores
  int32_t rank;      // 0 for the winner, 1 for the runner-up
};

struct SampleOp {
  Draw* draws;
  int32_t count;
  int32_t vocab;  // tokens that may be chosen
};

struct Score {
  const float* logits;
  int32_t* top_tokens;  // out: [num_top]
  float* top_logprobs;  // out: [num_top]
  int32_t num_top;
  int32_t token;
  int32_t rank;   // out
  float logprob;  // out
};

struct ScoreOp {
  Score* scores;
  int32_t count;
  int32_t vocab;  // tokens that may be listed
  int32_t width;  // logits in the softmax, padding rows included
};

struct Call {
  void (*op)(Runtime*, const void*);
  const void* arguments;
};

EXPORT int32_t specserve_supports(const char* isa);
EXPORT int32_t specserve_panel_width();
EXPORT int64_t specserve_panel_bytes(const Weight* weight);
EXPORT Runtime* specserve_start(int32_t threads);  // null if the threads cannot be started
EXPORT void specserve_stop(Runtime* runtime);
EXPORT void specserve_run(Runtime* runtime, const Call* calls, int32_t count);

// Ops, to be called through specserve_run. Each takes the struct of its name.
EXPORT void specserve_pack(Runtime* runtime, const void* op);
EXPORT void specserve_embed(Runtime* runtime, const void* op);
EXPORT void specserve_select(Runtime* runtime, const void* op);
EXPORT void specserve_place(Runtime* runtime, const void* op);
EXPORT void specserve_copy_slots(Runtime* runtime, const void* op);
EXPORT void specserve_linear(Runtime* runtime, const void* op);
EXPORT void specserve_route(Runtime* runtime, const void* op);
EXPORT void specserve_expert_linear(Runtime* runtime, const void* op);
EXPORT void specserve_mix(Runtime* runtime, const void* op);
EXPORT void specserve_rope(Runtime* runtime, const void* op);
EXPORT void specserve_attention(Runtime* runtime, const void* op);
EXPORT void specserve_weigh_keys(Runtime* runtime, const void* op);
EXPORT void specserve_sample(Runtime* runtime, const void* op);
EXPORT void specserve_score(Runtime* runtime, const void* op);
