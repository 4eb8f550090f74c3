// The tables of a step. specserve_kernels/records.py declares the same records, and explains their fields.
#pragma once

#include <cstddef>
#include <cstdint>

constexpr int MAX_END_TOKENS = 4, MAX_LOGPROBS = 20, MAX_RANKS = 3, OUTLOOK = 3, MAX_DEPTH = 64;

struct Request {
  uint64_t key;
  const int32_t* biases;
  const int32_t* early_banned;
  int32_t num_computed, prompt_length, num_biases, num_early_banned, banned_until, top_k;
  float temperature, top_p, min_p, inverse_temperature, min_p_gap;
  float repetition_penalty, frequency_penalty, presence_penalty;
  int32_t num_logprobs, num_prompt_logprobs, end_tokens[MAX_END_TOKENS];
};

struct Step {
  int32_t num_entries, num_drafting, max_draft_tokens, width, num_ranks, num_moves;
};

struct Entry {
  int32_t request, num_tokens, first_output, num_evicted, limit, capacity, is_constrained;
  int32_t max_depth, max_branch_nodes, drafter_start, first_offer, num_offers;
  float least_chance, least_gain, lookup_odds, model_odds, outlook[OUTLOOK];
};

struct Offer {
  int32_t token, position, parent, drafter;
  float confidence, odds;
  int32_t node;
};

struct Tree {
  int32_t num_nodes, root, max_depth, max_branch_nodes, drafter_tip, drafter_branch_nodes;
  float gain;
};

struct Node {
  int32_t token, parent, depth, drafter, cell;
  float estimate, share, chance, rival;
  int32_t order, slot, drafter_slot, outcome;
};

enum Outcome : int32_t { VERIFIED = 1, ACCEPTED = 2, RIGHT = 4, WRONG = 8 };
enum Relation : int32_t { ALONE, AGREED, DISPUTED, RELATIONS };
constexpr int CONFIDENCE_BANDS = 16;
constexpr float SUREST = 0.99f, LEAST_SHARE = 1e-6f, NAN_CONFIDENCE = -1;

struct BatchHeader {
  int32_t num_spans, max_nodes, next_output;
};

struct Span {
  int32_t request, start, num_known, num_masks, num_outputs, num_nodes, depth, num_evicted, first_token, first_output;

  int root() const { return start + num_known - 1; }
};

struct Output {
  int32_t span, node, position, num_history;
};

struct Choice {
  int32_t token;
  float confidence;
};

struct Score {
  int32_t token;
  float logprob;
  int32_t rank, top_tokens[MAX_LOGPROBS];
  float top_logprobs[MAX_LOGPROBS];
};

struct Result {
  int32_t num_known, num_sampled, ends_in_nan, num_drafter_kept, first_output;
};

struct Sampled {
  int32_t token, output;
};

// A list that starts with its count is an "index".
struct PersistentBatch {
  Request* requests;
  int32_t* tokens;              // [requests, max_length + 1]
  const int32_t* block_tables;  // [groups, requests, max_blocks]
  Step* step;
  const float* calibration;
  const Entry* entries;
  Offer* offers;
  Tree* trees;
  Node* nodes;  // [entries, max_nodes]
  const int32_t* first_masks;
  const uint32_t* masks;  // [masks, mask_words]
  Result* results;
  Sampled* sampled;  // [entries, max_depth + 1]
  int32_t* moves;    // [groups, 2] indexes of max_num_tokens
  int32_t num_requests, max_length, max_num_tokens, vocab, block_size, max_blocks, num_groups, max_depth;
  int32_t max_nodes, mask_words;

  int32_t* tokens_of(int request) const { return tokens + size_t(request) * (max_length + 1); }
  Node* nodes_of(int entry) const { return nodes + size_t(entry) * max_nodes; }

  // Only the first group is compressed.
  int place(int group, const Span& span, int position) const { return position - (group ? 0 : span.num_evicted); }

  int slot(int group, const Span& span, int position) const {
    const int32_t* blocks = block_tables + (size_t(group) * num_requests + span.request) * max_blocks;
    const int at = place(group, span, position);
    return blocks[at / block_size] * block_size + at % block_size;
  }
};

struct Batch {
  BatchHeader* header;
  Span* spans;
  int32_t* tokens;  // an index
  int32_t* positions;
  int32_t* branch_depths;
  int32_t* ancestors;  // [tokens, max_depth]
  int32_t* places;     // [groups, max_num_tokens]
  int32_t* slots;      // [groups] indexes
  int32_t* outputs;    // an index
  Output* output_records;
  Choice* choices;  // [outputs, MAX_RANKS]
  Score* scores;
  int32_t* input_slots;  // two more indexes
  int32_t* output_slots;
  int32_t max_num_tokens, lag, mask_token, stays_at_root;
};
