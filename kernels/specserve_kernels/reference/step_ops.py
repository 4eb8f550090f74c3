"""The step ops in plain Python."""

from typing import Any

import numpy as np

from specserve_kernels import records
from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.persistent_batch import PersistentBatch
from specserve_kernels.reference.sampling import processed_scores, ranked_choices, score_token
from specserve_kernels.reference.trees import DraftTree
from specserve_kernels.step_ops import DrafterPass, Lookup, StepOps


def _step(state: PersistentBatch) -> Any:
    return state.step.on_host[0]


def _trees(state: PersistentBatch) -> list[DraftTree]:
    return [DraftTree(state, number) for number in range(_step(state)["num_drafting"])]


def live_spans(batch: Batch) -> Any:
    return batch.spans.on_host[: batch.header.on_host["num_spans"][0]]


def _write_span(batch: Batch, number: int, **fields: int) -> None:
    entry = batch.state.entries.on_host[number]
    fields |= {"request": entry["request"], "num_evicted": entry["num_evicted"]}
    batch.spans.on_host[number] = tuple(fields.get(name, 0) for name in records.SPAN.names or ())


def _pass_nodes(state: PersistentBatch, number: int, count: int) -> list[int]:
    """The first nodes of an entry's pass, in their order."""
    orders = DraftTree(state, number).nodes["order"].tolist() if count else []
    return [orders.index(order) for order in range(count)]


def _path(nodes: Any, node: int) -> list[Any]:
    """From the root's child down to this node."""
    return [*_path(nodes, nodes[node]["parent"]), nodes[node]] if node else []


def _slot(state: PersistentBatch, group: int, span: Any, position: int) -> int:
    size = state.capacity.block_size
    place = position - (0 if group else span["num_evicted"])  # only the first group is compressed
    return int(state.block_tables[group, span["request"], place // size]) * size + int(place % size)


class ReferenceStepOps(StepOps):
    def start_trees(self, state: PersistentBatch) -> None:
        for tree in _trees(state):
            tree.start()

    def propose_lookup(self, state: PersistentBatch, lookup: Lookup) -> None:
        for tree in _trees(state):
            tree.propose_lookup(lookup, _step(state)["num_ranks"])

    def start_drafter_pass(self, batch: Batch, kind: DrafterPass, block_size: int = 0) -> None:
        trees = _trees(batch.state)
        batch.header.on_host[0] = (len(trees), 0, 0)
        for number, tree in enumerate(trees):
            entry, root, may_draft = tree.entry, tree.tree["root"], tree.tree["max_depth"] > 0
            start = min(entry["drafter_start"], root)
            if start < 0:
                _write_span(batch, number)
            elif kind == DrafterPass.EXTEND:
                count = min(root + 1, entry["capacity"]) - start
                _write_span(batch, number, start=start, num_known=count, num_outputs=int(may_draft))
            elif kind == DrafterPass.CONTEXT:
                _write_span(batch, number, start=start, num_known=root - start)
            elif may_draft:
                count = min(block_size, entry["capacity"] - root, entry["limit"] + 1 - root)
                outputs = count if kind == DrafterPass.ANCHORED_BLOCK else count - 1
                _write_span(batch, number, start=root, num_known=count, num_masks=count - 1, num_outputs=outputs)
            else:
                _write_span(batch, number)

    def add_guesses(self, batch: Batch, drafter: int, is_block: bool = False) -> None:
        for tree, span in zip(_trees(batch.state), live_spans(batch), strict=True):
            parent = 0
            for output in range(span["first_output"], span["first_output"] + span["num_outputs"] + span["num_nodes"]):
                if not is_block:
                    parent = batch.output_records.on_host[output]["node"]
                    tree.nodes[parent]["drafter_slot"] = tree.nodes[parent]["slot"]
                first_choice = -1
                for rank, (token, share) in enumerate(batch.choices.on_host[output, : _step(batch.state)["num_ranks"]]):
                    if share > 0 and parent >= 0:
                        # A larger model sides with a smaller one's first choice more often than that one does itself.
                        confidence = 0.03 + 0.8 * share if rank else 0.25 + 0.72 * share
                        node = tree.add(parent, token, confidence, drafter, rank, tree.entry["model_odds"])
                        first_choice = first_choice if rank else node
                parent = first_choice
            tree.update_chances()

    def choose_for_drafter(self, batch: Batch) -> None:
        trees, width = _trees(batch.state), _step(batch.state)["width"]
        batch.header.on_host[0] = (len(trees), batch.max_num_tokens, 0)
        for number, tree in enumerate(trees):
            nodes = tree.nodes
            has_read_parent = nodes["drafter_slot"][nodes["parent"]] >= 0
            is_open = (nodes["share"] > 0) & (nodes["drafter_slot"] < 0) & (nodes["depth"] < tree.tree["max_depth"])
            candidates = [int(node) for node in np.flatnonzero(has_read_parent & is_open) if node]
            chosen = tree.choose(candidates, tree.gain, tree.entry["least_gain"], width, is_target=False)
            tree.tree["gain"] = sum(map(tree.gain, chosen))
            depth = max(nodes["depth"][chosen], default=0)
            _write_span(batch, number, start=tree.tree["root"] + 1, num_nodes=len(chosen), depth=depth)

    def choose_for_target(self, batch: Batch) -> None:
        state, step, trees = batch.state, _step(batch.state), _trees(batch.state)
        batch.header.on_host[0] = (step["num_entries"], step["max_draft_tokens"], 0)
        state.moves[:, :, 0] = 0
        for number, entry in enumerate(state.entries.on_host[: step["num_entries"]]):
            start = state.requests.on_host[entry["request"]]["num_computed"]
            count = max(0, min(entry["num_tokens"], entry["limit"] - start, entry["capacity"] - start))
            fields = {"num_outputs": max(0, start + count - max(start, entry["first_output"]))}
            if number < len(trees):
                tree = trees[number]
                chances = tree.nodes["chance"].tolist()
                chosen = tree.choose(
                    tree.children(0), chances.__getitem__, entry["least_chance"], entry["max_depth"], is_target=True
                )
                fields |= {"num_nodes": len(chosen), "depth": max(tree.nodes["depth"][chosen], default=0)}
            _write_span(batch, number, start=start, num_known=count, **fields)

    def lay_out(self, batch: Batch) -> None:
        state, lag, nodes_left = batch.state, batch.lag, batch.header.on_host["max_nodes"][0]
        tokens, outputs, input_slots, output_slots = list[int](), list[int](), list[int](), list[int]()
        slots: list[list[int]] = [[] for _ in batch.groups]

        def put(span: Any, token: int, position: int, stored: int, parent_stored: int) -> None:
            """`stored` is the position in whose place its KV lies."""
            batch.positions[len(tokens)] = int(position - lag)
            for group, listed in enumerate(slots):
                batch.places[group, len(tokens)] = int(position - lag - (0 if group else span["num_evicted"]))
                listed.append(_slot(state, group, span, stored - lag))
            input_slots.extend([_slot(state, 0, span, parent_stored)] if lag else [])
            tokens.append(int(token))

        def put_output(span: Any, record: tuple[int, ...], stored: int) -> None:
            batch.output_records.on_host[len(outputs)] = record
            outputs.append(len(tokens) - 1)
            output_slots.extend([_slot(state, 0, span, stored)] if lag else [])

        wanted = live_spans(batch)["num_nodes"]
        most = max(cap for cap in range(records.MAX_DEPTH + 1) if np.minimum(wanted, cap).sum() <= nodes_left)
        for number, span in enumerate(live_spans(batch)):
            span["num_nodes"] = min(span["num_nodes"], max(most, 1), nodes_left)
            nodes_left -= span["num_nodes"]
            span["first_token"], span["first_output"] = len(tokens), len(outputs)
            end = span["start"] + span["num_known"]
            first_mask, root = end - span["num_masks"], end - 1
            for position in range(span["start"], end):
                batch.branch_depths[len(tokens)] = 0
                token = batch.mask_token if position >= first_mask else int(state.tokens[span["request"], position])
                put(span, token, position, position, position - 1)
                if position >= end - span["num_outputs"]:
                    put_output(span, (number, 0, position + 1, min(position + 1, first_mask)), position)
            for node in _pass_nodes(state, number, span["num_nodes"]):
                nodes = state.nodes.on_host[number]
                path = [int(ancestor["slot"]) for ancestor in _path(nodes, node)]
                depth, is_on_trunk = len(path), path[-1] == len(path)
                batch.branch_depths[len(tokens)] = 0 if is_on_trunk or batch.stays_at_root else depth
                batch.ancestors.numpy()[len(tokens), :depth] = path
                position = root if batch.stays_at_root else root + depth
                put(span, nodes[node]["token"], position, root + path[-1], root + [0, *path][-2])
                put_output(span, (number, node, root + depth + 1, root + 1), root + path[-1])

        batch.header.on_host["next_output"] = 0
        batch.tokens.set(tokens)
        batch.outputs.set(outputs)
        batch.input_slots.set(input_slots)
        batch.output_slots.set(output_slots)
        for metadata, listed in zip(batch.groups, slots, strict=True):
            metadata.slots.set(listed)

    def next_outputs(self, batch: Batch, outputs: Index) -> None:
        first = int(batch.header.on_host["next_output"][0])
        outputs.set(range(first, min(first + len(outputs.values), len(batch.outputs))))
        batch.header.on_host["next_output"] += len(outputs)

    def sample(self, logits: Activations, batch: Batch, is_draft: bool = False, uses_masks: bool = True) -> None:
        state = batch.state
        num_ranks = _step(state)["num_ranks"] if is_draft else 1
        for row, output in zip(logits.live[:, : state.capacity.vocab], logits.index.live.tolist(), strict=True):
            number, node, position, num_history = batch.output_records.on_host[output].tolist()
            request = batch.spans.on_host[number]["request"]
            rule, allowed = state.rules[request], None
            if position < rule.prompt_length:
                continue
            path = _path(state.nodes.on_host[number], node) if node else []
            history = state.tokens[request, :num_history].tolist() + [int(ancestor["token"]) for ancestor in path]
            if uses_masks and state.entries.on_host[number]["is_constrained"]:
                allowed = state.masks[state.first_masks[number] + (path[-1]["order"] + 1 if path else 0)]
            scores = processed_scores(row, rule, history, position, allowed)
            batch.choices.on_host[output, :num_ranks] = ranked_choices(row, scores, rule, position, num_ranks)

    def score(self, logits: Activations, batch: Batch) -> None:
        state = batch.state
        for row, output in zip(logits.live, logits.index.live.tolist(), strict=True):
            number, _, position, _ = batch.output_records.on_host[output].tolist()
            request = batch.spans.on_host[number]["request"]
            rule = state.rules[request]
            token, num_top = int(batch.choices.on_host[output, 0]["token"]), rule.num_logprobs
            if position < rule.prompt_length:
                token, num_top = int(state.tokens[request, position]), rule.num_prompt_logprobs
            if num_top is not None:
                score, record = score_token(row, state.capacity.vocab, token, num_top), batch.scores.on_host[output]
                record["token"], record["logprob"], record["rank"] = score[:3]
                for place, (other, logprob) in enumerate(score.top):
                    record["top_tokens"][place], record["top_logprobs"][place] = other, logprob

    def accept(self, batch: Batch) -> None:
        state = batch.state
        for number, span in enumerate(live_spans(batch)):
            request, result = state.requests.on_host[span["request"]], state.results.on_host[number]
            state.results.on_host[number] = (span["num_known"], 0, 0, 0, span["first_output"])
            request["num_computed"] += span["num_known"]
            if span["num_outputs"] and request["num_computed"] >= request["prompt_length"]:
                tree = DraftTree(state, number) if number < _step(state)["num_drafting"] else None
                request["num_computed"] += self._follow(batch, span, tree, result, state.sampled.on_host[number])

    def _follow(self, batch: Batch, span: Any, tree: DraftTree | None, result: Any, sampled: Any) -> int:
        """Returns how many nodes are accepted."""
        state, root = batch.state, span["start"] + span["num_known"] - 1
        output = root_output = span["first_output"] + span["num_outputs"] - 1
        nodes = tree.nodes if tree else np.zeros(0, records.NODE)
        is_verified = (nodes["order"] >= 0) & (nodes["order"] < span["num_nodes"])
        nodes["outcome"] = records.VERIFIED * is_verified
        node = depth = 0
        while True:
            token, confidence = batch.choices.on_host[output, 0].tolist()
            if confidence == records.NAN_CONFIDENCE:
                result["ends_in_nan"] = 1
                return depth
            sampled[depth], result["num_sampled"] = (token, output), depth + 1
            state.tokens[span["request"], root + 1 + depth] = token
            is_child, is_right = nodes["parent"] == node, nodes["token"] == token
            nodes["outcome"] |= np.where(is_right, records.RIGHT, records.WRONG) * is_child
            if not (is_child & is_right & is_verified).any():
                return depth
            node, depth = int((is_child & is_right & is_verified).argmax()), depth + 1
            nodes[node]["outcome"] |= records.ACCEPTED
            output = root_output + 1 + nodes[node]["order"]
            result["num_drafter_kept"] += nodes[node]["drafter_slot"] == depth
            if nodes[node]["slot"] != depth:
                _step(state)["num_moves"] += 1
                state.moves[:, :, 0] = count = int(_step(state)["num_moves"])
                for group in range(state.capacity.num_groups):
                    state.moves[group, 0, count] = _slot(state, group, span, root + nodes[node]["slot"])
                    state.moves[group, 1, count] = _slot(state, group, span, root + depth)
