// Draft trees: adding guesses, choosing the nodes of a pass, and accepting. reference/trees.py is the plain version.
#include <algorithm>

#include "api.h"

namespace {

class DraftTree {
 public:
  DraftTree(const PersistentBatch& state, int number)
      : entry(state.entries[number]),
        tree(state.trees[number]),
        nodes(state.nodes_of(number)),
        state_(state),
        request_(state.requests[entry.request]),
        tokens_(state.tokens_of(entry.request)) {}

  void start() {
    const int root = request_.num_computed, room = entry.capacity - 1 - root;
    const int max_depth = std::max(0, std::min({entry.max_depth, entry.limit - 1 - root, room}));
    tree = {1, root, max_depth, std::max(0, std::min(entry.max_branch_nodes, room - max_depth)), 0, 0, 0};
    nodes[0] = {tokens_[root], -1, 0, 0, 0, 1, 1, 1, 0, -1, 0, -1, 0};
    Offer* offers = state_.offers + entry.first_offer;
    for (Offer* offer = offers; offer < offers + entry.num_offers; offer++) {
      const int parent = offer->parent < 0 ? 0 : offers[offer->parent].node;
      if (parent < 0 || 2 * tree.num_nodes >= state_.max_nodes) offer->node = -1;
      else if (offer->position <= root) offer->node = offer->token == tokens_[offer->position] ? 0 : -1;
      else offer->node = add(parent, offer->token, offer->confidence, offer->drafter, 0, offer->odds);
    }
    update_chances();
  }

  int add(int parent, int token, float confidence, int drafter, int rank, float request_odds) {
    const int number = tree.num_nodes, depth = nodes[parent].depth + 1;
    const bool is_end = std::count(request_.end_tokens, request_.end_tokens + MAX_END_TOKENS, token);
    if (number == state_.max_nodes || depth > tree.max_depth || is_end) return -1;
    int twin = 0, relation = ALONE;
    float unclaimed = 1;
    for (int child = parent + 1; child < number; child++) {
      if (!is_child(child, parent)) continue;
      if (nodes[child].token == token) twin = child;
      else if (nodes[child].drafter == drafter) unclaimed -= nodes[child].share;
      else relation = DISPUTED;
    }
    if (twin && nodes[twin].drafter == drafter) return twin;
    const bool is_surest = !twin || confidence > nodes[twin].share;
    if (twin) relation = AGREED, confidence = 1 - (1 - confidence) * (1 - nodes[twin].share);

    confidence = std::clamp(confidence, 1 - SUREST, SUREST);
    const int cell = ((drafter * MAX_RANKS + rank) * RELATIONS + relation) * CONFIDENCE_BANDS + int(confidence * CONFIDENCE_BANDS);
    const float odds = confidence / (1 - confidence) * state_.calibration[cell] * (rank ? 1 : request_odds);
    const float estimate = odds / (1 + odds), share = std::max(std::min(estimate, unclaimed), LEAST_SHARE);

    nodes[tree.num_nodes++] = {token, parent, depth, drafter, cell, estimate, twin ? 0 : share, 0, 0, -1, 0, -1, 0};
    const int live = twin ? twin : number;
    if (share > nodes[live].share) nodes[live].share = share, nodes[live].drafter = is_surest ? drafter : nodes[live].drafter;
    nodes[parent].rival = nodes[live].share;
    for (int child = parent + 1; child < number; child++) {
      if (!is_child(child, parent) || child == live) continue;
      nodes[child].share = std::min(nodes[child].share, std::max(1 - nodes[live].share, LEAST_SHARE));
      nodes[parent].rival = std::max(nodes[parent].rival, nodes[child].share);
    }
    return live;
  }

  void update_chances() {
    for (int node = 1; node < tree.num_nodes; node++) nodes[node].chance = nodes[node].share * nodes[nodes[node].parent].chance;
  }

  void propose_lookup(const LookupOp& op) {
    const int length = tree.root + 1;
    for (int rank = 0, after = 0; rank < std::min(2, state_.step->num_ranks) && tree.max_depth; rank++) {
      int matched = 0;
      for (int end = after + 1; end < length; end++) {
        int common = 0;
        while (common < std::min(end, op.longest) && tokens_[end - 1 - common] == tokens_[length - 1 - common]) common++;
        if (common >= matched) matched = common, after = end;
      }
      if (matched < op.shortest) break;
      float chance = 1;
      for (int node = 0, copied = 0; node >= 0 && chance >= entry.least_chance; copied++) {
        const float confidence = op.confidences[std::min(matched + copied, op.num_confidences - 1)];
        node = add(node, tokens_[after + copied % (length - after)], confidence, op.drafter, rank, entry.lookup_odds);
        chance *= nodes[std::max(node, 0)].share;
      }
    }
    update_chances();
  }

  float gain(const Node& node) const {
    const float hurdle = std::max(entry.least_chance, node.chance * node.rival);
    float total = 0;
    for (const float share : entry.outlook) total += std::max(node.chance * share - hurdle, 0.0f);
    return total / OUTLOOK;
  }

  // Takes the best nodes one by one into the span, and gives each a slot. Returns the sum of their values.
  template <class IsCandidate, class Value>
  float choose(IsCandidate is_candidate, Value value, float least, int most, int32_t& tip, int32_t& branch_nodes, Span& span) {
    for (int node = 0; node < tree.num_nodes; node++) nodes[node].order = -1;
    float total = 0;
    while (span.num_nodes < most) {
      int best = 0;
      float best_value = -1;
      for (int number = 1; number < tree.num_nodes; number++) {
        const Node& node = nodes[number];
        const bool has_slot = branch_nodes < tree.max_branch_nodes || node.parent == tip;
        if (node.share > 0 && node.order < 0 && has_slot && is_candidate(node) && value(node) > best_value)
          best = number, best_value = value(node);
      }
      if (!best || best_value < least) break;
      Node& node = nodes[best];
      if (node.parent == tip) tip = best, node.slot = node.depth;
      else node.slot = tree.max_depth + ++branch_nodes;
      node.order = span.num_nodes++;
      span.depth = std::max(span.depth, node.depth);
      total += best_value;
    }
    return total;
  }

  const Entry& entry;
  Tree& tree;
  Node* const nodes;

 private:
  bool is_child(int node, int parent) const { return nodes[node].parent == parent && nodes[node].share > 0; }

  const PersistentBatch& state_;
  const Request& request_;
  const int32_t* const tokens_;
};

Span empty_span(const Entry& entry) { return {entry.request, 0, 0, 0, 0, 0, 0, entry.num_evicted, 0, 0}; }

void add_move(const PersistentBatch& state, const Span& span, int from, int to) {
  const int count = ++state.step->num_moves;
  for (int group = 0; group < state.num_groups; group++) {
    int32_t* sources = state.moves + 2 * size_t(group) * (1 + state.max_num_tokens);
    int32_t* targets = sources + 1 + state.max_num_tokens;
    sources[0] = targets[0] = count;
    sources[count] = state.slot(group, span, from);
    targets[count] = state.slot(group, span, to);
  }
}

// Returns how many nodes are accepted.
int follow_choices(const PersistentBatch& state, const Batch& batch, int number) {
  const Span& span = batch.spans[number];
  const int num_nodes = number < state.step->num_drafting ? state.trees[number].num_nodes : 0;
  const int root = span.root(), root_output = span.first_output + span.num_outputs - 1;
  Node* nodes = num_nodes ? state.nodes_of(number) : nullptr;
  Result& result = state.results[number];
  for (int node = 0; node < num_nodes; node++)
    nodes[node].outcome = nodes[node].order >= 0 && nodes[node].order < span.num_nodes ? VERIFIED : 0;
  for (int depth = 0, node = 0, output = root_output;; depth++) {
    const Choice& choice = batch.choices[size_t(output) * MAX_RANKS];
    result.ends_in_nan = choice.confidence == NAN_CONFIDENCE;
    if (result.ends_in_nan) return depth;
    state.sampled[size_t(number) * (state.max_depth + 1) + result.num_sampled++] = {choice.token, output};
    state.tokens_of(span.request)[root + 1 + depth] = choice.token;
    int accepted = 0;
    for (int child = node + 1; child < num_nodes; child++) {
      if (nodes[child].parent != node) continue;
      nodes[child].outcome |= nodes[child].token == choice.token ? RIGHT : WRONG;
      if (nodes[child].outcome == (VERIFIED | RIGHT)) accepted = child;
    }
    if (!accepted) return depth;
    node = accepted;
    nodes[node].outcome |= ACCEPTED;
    output = root_output + 1 + nodes[node].order;
    result.num_drafter_kept += nodes[node].drafter_slot == depth + 1;
    if (nodes[node].slot != depth + 1) add_move(state, span, root + nodes[node].slot, root + depth + 1);
  }
}

}  // namespace

void specserve_start_trees(Runtime*, const void* arguments) {
  const auto& state = *static_cast<const PersistentBatch*>(arguments);
  for (int number = 0; number < state.step->num_drafting; number++) DraftTree(state, number).start();
}

void specserve_propose_lookup(Runtime*, const void* arguments) {
  const auto& op = *static_cast<const LookupOp*>(arguments);
  for (int number = 0; number < op.state.step->num_drafting; number++) DraftTree(op.state, number).propose_lookup(op);
}

void specserve_start_drafter_pass(Runtime*, const void* arguments) {
  const auto& [state, batch, kind, block_size] = *static_cast<const DrafterPassOp*>(arguments);
  *batch.header = {state.step->num_drafting, 0, 0};
  for (int number = 0; number < state.step->num_drafting; number++) {
    const Entry& entry = state.entries[number];
    const int root = state.trees[number].root, start = std::min(entry.drafter_start, root);
    const bool may_draft = state.trees[number].max_depth > 0;
    Span& span = batch.spans[number] = empty_span(entry);
    if (start < 0) continue;
    if (kind == EXTEND) {
      span.start = start, span.num_known = std::min(root + 1, entry.capacity) - start, span.num_outputs = may_draft;
    } else if (kind == CONTEXT) {
      span.start = start, span.num_known = root - start;
    } else if (may_draft) {
      span.start = root, span.num_known = std::min({block_size, entry.capacity - root, entry.limit + 1 - root});
      span.num_masks = span.num_known - 1, span.num_outputs = kind == ANCHORED_BLOCK ? span.num_known : span.num_masks;
    }
  }
}

void specserve_add_guesses(Runtime*, const void* arguments) {
  const auto& [state, batch, drafter, is_block] = *static_cast<const GuessesOp*>(arguments);
  for (int number = 0; number < state.step->num_drafting; number++) {
    DraftTree draft(state, number);
    const Span& span = batch.spans[number];
    for (int output = span.first_output, parent = 0; output < span.first_output + span.num_outputs + span.num_nodes; output++) {
      if (!is_block) {
        parent = batch.output_records[output].node;
        draft.nodes[parent].drafter_slot = draft.nodes[parent].slot;
      }
      int first_choice = -1;
      for (int rank = 0; rank < state.step->num_ranks && parent >= 0; rank++) {
        const auto [token, share] = batch.choices[size_t(output) * MAX_RANKS + rank];
        if (!(share > 0)) continue;
        const float confidence = rank ? 0.03f + 0.8f * share : 0.25f + 0.72f * share;
        const int node = draft.add(parent, token, confidence, drafter, rank, draft.entry.model_odds);
        if (!rank) first_choice = node;
      }
      parent = first_choice;
    }
    draft.update_chances();
  }
}

void specserve_choose_for_drafter(Runtime*, const void* arguments) {
  const auto& [state, batch] = *static_cast<const BatchOp*>(arguments);
  *batch.header = {state.step->num_drafting, batch.max_num_tokens, 0};
  for (int number = 0; number < state.step->num_drafting; number++) {
    DraftTree draft(state, number);
    Tree& tree = draft.tree;
    Span& span = batch.spans[number] = empty_span(draft.entry);
    span.start = tree.root + 1;
    const auto is_candidate = [&](const Node& node) {
      return node.drafter_slot < 0 && draft.nodes[node.parent].drafter_slot >= 0 && node.depth < tree.max_depth;
    };
    const auto gain = [&](const Node& node) { return draft.gain(node); };
    tree.gain = draft.choose(is_candidate, gain, draft.entry.least_gain, state.step->width, tree.drafter_tip, tree.drafter_branch_nodes, span);
  }
}

void specserve_choose_for_target(Runtime*, const void* arguments) {
  const auto& [state, batch] = *static_cast<const BatchOp*>(arguments);
  *batch.header = {state.step->num_entries, state.step->max_draft_tokens, 0};
  for (size_t list = 0; list < 2 * size_t(state.num_groups); list++) state.moves[list * (1 + state.max_num_tokens)] = 0;
  for (int number = 0; number < state.step->num_entries; number++) {
    const Entry& entry = state.entries[number];
    Span& span = batch.spans[number] = empty_span(entry);
    span.start = state.requests[entry.request].num_computed;
    span.num_known = std::max(0, std::min({entry.num_tokens, entry.limit - span.start, entry.capacity - span.start}));
    span.num_outputs = std::max(0, span.start + span.num_known - std::max(span.start, entry.first_output));
    if (number >= state.step->num_drafting) continue;
    DraftTree draft(state, number);
    int32_t tip = 0, branch_nodes = 0;
    const auto is_candidate = [&](const Node& node) { return node.parent == 0 || draft.nodes[node.parent].order >= 0; };
    draft.choose(is_candidate, [](const Node& node) { return node.chance; }, entry.least_chance, entry.max_depth, tip, branch_nodes, span);
  }
}

void specserve_accept(Runtime*, const void* arguments) {
  const auto& [state, batch] = *static_cast<const BatchOp*>(arguments);
  for (int number = 0; number < batch.header->num_spans; number++) {
    const Span& span = batch.spans[number];
    Request& request = state.requests[span.request];
    state.results[number] = {span.num_known, 0, 0, 0, span.first_output};
    request.num_computed += span.num_known;
    if (span.num_outputs && request.num_computed >= request.prompt_length) request.num_computed += follow_choices(state, batch, number);
  }
}
