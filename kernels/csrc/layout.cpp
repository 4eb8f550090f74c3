// Lays the spans of a pass end to end: each token's id, position, place and slot, and the outputs.
#include <algorithm>

#include "api.h"

namespace {

// `stored` is the position in whose place the token's KV lies.
void put_token(const BatchOp& op, const Span& span, int at, int token, int position, int stored, int parent_stored) {
  const auto& [state, batch] = op;
  batch.tokens[1 + at] = token;
  batch.positions[at] = position - batch.lag;
  for (size_t group = 0; group < size_t(state.num_groups); group++) {
    batch.places[group * batch.max_num_tokens + at] = state.place(group, span, position - batch.lag);
    batch.slots[group * (1 + batch.max_num_tokens) + 1 + at] = state.slot(group, span, stored - batch.lag);
  }
  if (batch.lag) batch.input_slots[1 + at] = state.slot(0, span, parent_stored);
}

void put_output(const BatchOp& op, const Span& span, int at, int token, const Output& record, int stored) {
  op.batch.outputs[1 + at] = token;
  op.batch.output_records[at] = record;
  if (op.batch.lag) op.batch.output_slots[1 + at] = op.state.slot(0, span, stored);
}

void put_known(const BatchOp& op, int number) {
  const Span& span = op.batch.spans[number];
  const int end = span.start + span.num_known, first_mask = end - span.num_masks, first_output = end - span.num_outputs;
  const int32_t* tokens = op.state.tokens_of(span.request);
  for (int position = span.start, at = span.first_token; position < end; position++, at++) {
    op.batch.branch_depths[at] = 0;
    put_token(op, span, at, position >= first_mask ? op.batch.mask_token : tokens[position], position, position, position - 1);
    if (position < first_output) continue;
    const Output record{number, 0, position + 1, std::min(position + 1, first_mask)};
    put_output(op, span, span.first_output + position - first_output, at, record, position);
  }
}

void put_nodes(const BatchOp& op, int number) {
  const auto& [state, batch] = op;
  const Span& span = batch.spans[number];
  const Node* nodes = state.nodes_of(number);
  const int root = span.root();
  for (int id = 1; id < state.trees[number].num_nodes; id++) {
    const Node& node = nodes[id];
    if (node.order < 0 || node.order >= span.num_nodes) continue;
    const int at = span.first_token + span.num_known + node.order;
    batch.branch_depths[at] = node.slot == node.depth || batch.stays_at_root ? 0 : node.depth;
    for (int ancestor = id; ancestor; ancestor = nodes[ancestor].parent)
      batch.ancestors[size_t(at) * state.max_depth + nodes[ancestor].depth - 1] = nodes[ancestor].slot;
    const int position = batch.stays_at_root ? root : root + node.depth;
    put_token(op, span, at, node.token, position, root + node.slot, root + nodes[node.parent].slot);
    const Output record{number, id, root + node.depth + 1, root + 1};
    put_output(op, span, span.first_output + span.num_outputs + node.order, at, record, root + node.slot);
  }
}

// The most nodes that every span can keep, and at least 1.
int nodes_each(const Batch& batch) {
  for (int most = MAX_DEPTH; most > 1; most--) {
    int total = 0;
    for (int number = 0; number < batch.header->num_spans; number++) total += std::min(batch.spans[number].num_nodes, most);
    if (total <= batch.header->max_nodes) return most;
  }
  return 1;
}

}  // namespace

void specserve_lay_out(Runtime*, const void* arguments) {
  const auto& op = *static_cast<const BatchOp*>(arguments);
  const Batch& batch = op.batch;
  const int most = nodes_each(batch);
  int tokens = 0, outputs = 0, nodes_left = batch.header->max_nodes;
  for (int number = 0; number < batch.header->num_spans; number++) {
    Span& span = batch.spans[number];
    span.num_nodes = std::min({span.num_nodes, most, nodes_left});
    span.first_token = tokens, span.first_output = outputs;
    put_known(op, number);
    if (span.num_nodes) put_nodes(op, number);
    nodes_left -= span.num_nodes;
    tokens += span.num_known + span.num_nodes;
    outputs += span.num_outputs + span.num_nodes;
  }
  batch.header->next_output = 0;
  batch.tokens[0] = tokens, batch.outputs[0] = outputs;
  batch.input_slots[0] = batch.lag ? tokens : 0, batch.output_slots[0] = batch.lag ? outputs : 0;
  for (size_t group = 0; group < size_t(op.state.num_groups); group++) batch.slots[group * (1 + batch.max_num_tokens)] = tokens;
}

void specserve_next_outputs(Runtime*, const void* arguments) {
  const auto& op = *static_cast<const NextOutputsOp*>(arguments);
  int32_t& next = op.batch.header->next_output;
  op.outputs[0] = std::min(op.capacity, op.batch.outputs[0] - next);
  for (int i = 0; i < op.outputs[0]; i++) op.outputs[1 + i] = next++;
}
