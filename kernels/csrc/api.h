// The C interface of a kernel library. specserve_kernels/cpu/abi.py mirrors these structs field by field.
//
// Every op is batch-invariant: the bits of an output row depend on that row's inputs and on the library,
// never on the other rows or on the number of threads. Callers validate; nothing here checks a bound.
#pragma once

#include <cstdint>

#include "records.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

struct Runtime;

enum ElementType : int32_t { FLOAT32, BFLOAT16, FLOAT16, INT8, INT4, E4M3, E5M2, NVFP4, MXFP4 };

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

struct AttentionMetadata {
  const BatchHeader* header;
  const Span* spans;
  const int32_t* positions;      // [tokens]
  const int32_t* places;         // [tokens]: among the keys that a request keeps; consecutive for known tokens
  const int32_t* slots;          // [tokens], block * block_size + offset
  const int32_t* branch_depths;  // [tokens]: for a node off the trunk, how many of its last places are gathered
  const int32_t* ancestors;      // [tokens, max_depth]: for those, the stored place less that of the tree's root
  const int32_t* block_table;    // [requests, max_blocks]
  int32_t max_depth;
  int32_t max_blocks;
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
  int32_t row_heads;     // that a row of qkv has keys and values for: all, or 0 where the cache is borrowed
  int32_t block_stride;  // in elements

  int key_dim() const { return rope_dim ? rope_dim : head_dim; }
  int query_dim() const { return rope_dim + head_dim; }
};

struct PackOp {
  Weight weight;
  // One source row for each column of each panel, null for padding. Rows are of the weight's type, with a whole
  // byte for an integer code, and in the stored order.
  const void* const* sources;
  // For a quantized weight, likewise a row of each group's scale and a row of its zero point.
  // For FP4, `sources` keep two codes in a byte, `scales` has the output's one factor, and `zeros` the groups' scale bytes.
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
  int32_t stretch;         // columns that the norm takes together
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

enum Function : int32_t { IDENTITY, SIGMOID, SILU, GELU, TANH };

// specserve_kernels/ops.py says what it computes.
struct ActivateOp {
  Activations x;
  Activations factors;  // their data is null for none
  Activations out;
  int32_t first_factor;
  int32_t pairs;
  Function function;
  float scale, input_scale, limit, factor_offset;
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
  // The fields of Routing in specserve_kernels/ops.py.
  int32_t is_sigmoid, groups, top_groups, summed_per_group;
  const float* rank_bias;      // [experts], or null
  const float* expert_scales;  // [experts], or null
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

struct ScatterPairsOp {
  Activations x;  // a result for each pair
  Routes routes;
  const int32_t* columns;  // [experts, the width of a pair]
  Activations out;
  float filler;
};

struct RopeOp {
  Activations qkv;
  AttentionMetadata metadata;
  KvCache cache;
  const float* table;  // [positions, 2 * angles]: cosines, then sines
  int32_t angles;
  int32_t distance;  // between the two dimensions that an angle turns
  const float* query_scales;  // by position / scale_period, or null
  int32_t scale_period;
  Norm query_norm;
  Norm key_norm;
  Norm value_norm;
};

struct AttentionOp {
  Activations qkv;
  AttentionMetadata metadata;
  KvCache cache;
  Activations out;
  int32_t sees_later_rows;  // of its own sequence
  float scale;              // of the scores
  const float* sinks;       // [query heads], or null
};

// For a batch of one sequence. Weights are summed as integers, so neither chunks nor threads can change a total.
constexpr float WHOLE_WEIGHT = 1 << 30;

struct WeighKeysOp {
  Activations qkv;
  AttentionMetadata metadata;
  KvCache cache;
  int64_t* totals;  // [heads, capacity]
  int32_t capacity;
  float scale;
};

enum RankFault : int32_t { NO_FAULT = 0, RANK_ENDED = 1, RANK_STALLED = 2 };

// One rank's view of the tensor-parallel group. After a fault, collectives do nothing.
struct RankGroup {
  uint8_t* memory;         // of specserve_shared_bytes, mapped by all ranks, and zero at first
  const int32_t* sockets;  // [size]: one that hangs up when that rank ends, or -1
  int32_t rank, size, slot_words, timeout_milliseconds;
  RankFault fault;  // out
  int32_t faulty_rank;
};

// specserve_kernels/collectives.py says what each collective does.
struct CollectiveOp {
  RankGroup* group;
  Activations x;
  Activations out;
  int32_t pairs;  // of a row, for an all-gather
  int32_t accumulates;
};

// The step ops. specserve_kernels/step_ops.py says what each does.
struct BatchOp {
  PersistentBatch state;
  Batch batch;
};

struct AssignLoraOp {
  Batch batch;
  const int32_t* request_slots;
  int32_t* token_slots;
  int32_t* output_slots;
};

struct AddLoraOp {
  Activations x;
  Activations out;
  Norm norm;
  const int32_t* slots;  // [x.count]: that of each row's adapter, from 1, or 0
  // The fields of LoraWeight in specserve_kernels/lora_ops.py.
  const void* down;
  const void* up;
  const int32_t* ranks;
  const int32_t* starts;
  ElementType type;
  int32_t parts, max_rank;
};

struct LookupOp {
  PersistentBatch state;
  const float* confidences;
  int32_t num_confidences, drafter, shortest, longest;
};

enum DrafterPass : int32_t { EXTEND, CONTEXT, BLOCK, ANCHORED_BLOCK };

struct DrafterPassOp {
  PersistentBatch state;
  Batch batch;
  DrafterPass kind;
  int32_t block_size;
};

struct GuessesOp {
  PersistentBatch state;
  Batch batch;
  int32_t drafter, is_block;
};

struct NextOutputsOp {
  Batch batch;
  int32_t* outputs;  // its count, then its values
  int32_t capacity;
};

struct LogitsOp {
  PersistentBatch state;
  Batch batch;
  Activations logits;
  const int32_t* outputs;  // for each row of logits
  int32_t is_draft, uses_masks;
};

// The recurrent ops. specserve_kernels/recurrent_ops.py says what each does.
struct StateCache {
  float* data;                 // [slots, layers, key_heads, head_words]; recurrent.cpp lays out a key head's words
  const int32_t* state_slots;  // [requests]
  int64_t head_words;
  int32_t layers, ring_size, key_heads, value_heads, key_dim, value_dim, conv_width;
};

struct GatedDeltaOp {
  PersistentBatch state;
  Batch batch;
  StateCache cache;
  Activations inputs;
  Activations out;
  const float* conv;
  const float* decay_rates;
  const float* step_biases;
  Norm norm;
  int32_t layer;
};

struct MoveAcceptedOp {
  PersistentBatch state;
  Batch batch;
  StateCache cache;
};

struct Call {
  void (*op)(Runtime*, const void*);
  const void* arguments;
};

EXPORT int32_t specserve_supports(const char* isa);
EXPORT int32_t specserve_panel_width();
EXPORT int64_t specserve_panel_bytes(const Weight* weight);
EXPORT int64_t specserve_shared_bytes(int32_t ranks, int32_t slot_words);
EXPORT int32_t specserve_size_of(const char* name);  // of a record or a struct, to check its mirror; else 0
EXPORT Runtime* specserve_start(int32_t threads);  // null if the threads cannot be started
EXPORT void specserve_stop(Runtime* runtime);
EXPORT void specserve_run(Runtime* runtime, const Call* calls, int32_t count);
EXPORT int64_t specserve_peak_arithmetic(Runtime* runtime, const char* operands, int32_t tasks);  // 0 for an unknown type
EXPORT uint32_t specserve_peak_read(Runtime* runtime, const uint8_t* memory, int64_t bytes);  // of whole huge pages

// Ops, to be called through specserve_run. Each takes the struct of its name, or the one that is noted.
EXPORT void specserve_pack(Runtime* runtime, const void* op);
EXPORT void specserve_embed(Runtime* runtime, const void* op);
EXPORT void specserve_select(Runtime* runtime, const void* op);
EXPORT void specserve_place(Runtime* runtime, const void* op);
EXPORT void specserve_copy_slots(Runtime* runtime, const void* op);
EXPORT void specserve_linear(Runtime* runtime, const void* op);
EXPORT void specserve_assign_lora(Runtime* runtime, const void* op);
EXPORT void specserve_add_lora(Runtime* runtime, const void* op);
EXPORT void specserve_activate(Runtime* runtime, const void* op);
EXPORT void specserve_route(Runtime* runtime, const void* op);
EXPORT void specserve_expert_linear(Runtime* runtime, const void* op);
EXPORT void specserve_mix(Runtime* runtime, const void* op);
EXPORT void specserve_scatter_pairs(Runtime* runtime, const void* op);
EXPORT void specserve_rope(Runtime* runtime, const void* op);
EXPORT void specserve_attention(Runtime* runtime, const void* op);
EXPORT void specserve_weigh_keys(Runtime* runtime, const void* op);
EXPORT void specserve_gated_delta(Runtime* runtime, const void* op);
EXPORT void specserve_move_accepted(Runtime* runtime, const void* op);
EXPORT void specserve_all_reduce(Runtime* runtime, const void* op);  // CollectiveOp
EXPORT void specserve_all_gather(Runtime* runtime, const void* op);  // CollectiveOp
EXPORT void specserve_broadcast(Runtime* runtime, const void* op);  // CollectiveOp
EXPORT void specserve_start_trees(Runtime* runtime, const void* op);  // PersistentBatch
EXPORT void specserve_propose_lookup(Runtime* runtime, const void* op);  // LookupOp
EXPORT void specserve_start_drafter_pass(Runtime* runtime, const void* op);  // DrafterPassOp
EXPORT void specserve_add_guesses(Runtime* runtime, const void* op);  // GuessesOp
EXPORT void specserve_choose_for_drafter(Runtime* runtime, const void* op);  // BatchOp
EXPORT void specserve_choose_for_target(Runtime* runtime, const void* op);  // BatchOp
EXPORT void specserve_lay_out(Runtime* runtime, const void* op);  // BatchOp
EXPORT void specserve_next_outputs(Runtime* runtime, const void* op);
EXPORT void specserve_sample(Runtime* runtime, const void* op);  // LogitsOp
EXPORT void specserve_score(Runtime* runtime, const void* op);  // LogitsOp
EXPORT void specserve_accept(Runtime* runtime, const void* op);  // BatchOp
