"""One model's ragged batch: the spans of one forward pass, laid end to end. `StepOps.lay_out` fills it."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from specserve_kernels import records
from specserve_kernels.buffers import Table, words_of
from specserve_kernels.persistent_batch import PersistentBatch


class Span(NamedTuple):
    """Known tokens of one request, for a pass that the host describes itself."""

    request: int  # its row of the persistent batch
    start: int
    num_tokens: int
    num_outputs: int = 0  # how many of the last tokens need logits
    num_evicted: int = 0


class Batch:
    def __init__(
        self,
        state: PersistentBatch,
        max_num_tokens: int,
        lag: int = 0,
        mask_token: int = 0,
        stays_at_root: bool = False,
    ) -> None:
        """A token's KV lies `lag` positions before the token.

        With `stays_at_root`, every node of a tree takes the root's position, and so attends to what the root does.
        """
        backend, capacity = state.backend, state.capacity
        self.state, self.max_num_tokens, self.lag, self.mask_token = state, max_num_tokens, lag, mask_token
        self.stays_at_root = stays_at_root
        header = words_of(records.BATCH)
        self.span_memory = backend.words(header + capacity.num_requests * words_of(records.SPAN))
        self.header = Table(self.span_memory[:header], records.BATCH, 1)
        self.spans = Table(self.span_memory[header:], records.SPAN, capacity.num_requests)

        self.tokens = backend.index(max_num_tokens)
        self.positions = backend.words(max_num_tokens)
        # The ancestor table. A node off the trunk has its depth here, and any other token 0. For each depth from 1
        # to its own, the node then has the slot of its ancestor there, itself last.
        self.branch_depths = backend.words(max_num_tokens)
        self.ancestors = backend.words(max_num_tokens * max(1, capacity.max_depth)).view(max_num_tokens, -1)
        # For each KV cache group and token: where it stands among the keys that are kept, and its slot in the pool.
        self.places = backend.words(capacity.num_groups * max_num_tokens).view(capacity.num_groups, -1)
        self.slots = backend.words(capacity.num_groups * (1 + max_num_tokens)).view(capacity.num_groups, -1)
        self.groups = [AttentionMetadata(self, group) for group in range(capacity.num_groups)]

        self.outputs = backend.index(max_num_tokens)  # the tokens that need logits
        self.output_records = backend.table(records.OUTPUT, max_num_tokens)
        self.choices = backend.table(records.CHOICE, max_num_tokens, records.MAX_RANKS)
        self.scores = backend.table(records.SCORE, max_num_tokens)

        # For a head with a lag: the slot of the hidden state that each token reads, and that each output writes.
        self.input_slots, self.output_slots = backend.index(max_num_tokens), backend.index(max_num_tokens)

    def load(self, spans: Sequence[Span]) -> None:
        capacity = self.state.capacity
        if len(spans) > capacity.num_requests or sum(span.num_tokens for span in spans) > self.max_num_tokens:
            raise ValueError(f"a batch has at most {capacity.num_requests} spans and {self.max_num_tokens} tokens")
        table = np.zeros(len(spans), records.SPAN)
        for name, column in zip(_SPAN_FIELDS, zip(*spans, strict=True), strict=False):
            table[name] = column
        header = np.zeros(1, records.BATCH)
        header["num_spans"] = len(spans)
        self.state.backend.upload(np.concatenate([header.view(np.int32), table.view(np.int32)]), self.span_memory)
        self.expect(int(table["num_known"].sum()), int(table["num_outputs"].sum()))

    def expect(self, max_num_tokens: int, max_num_outputs: int) -> None:
        """Upper bounds for the next pass."""
        self.tokens.expect(max_num_tokens)
        self.outputs.expect(max_num_outputs)


_SPAN_FIELDS = ("request", "start", "num_known", "num_outputs", "num_evicted")


class AttentionMetadata:
    """A batch as the layers of one KV cache group see it."""

    def __init__(self, batch: Batch, group: int) -> None:
        state = batch.state
        self.batch, self.group, self.block_size = batch, group, state.capacity.block_size
        self.places, self.slots = batch.places[group], state.backend.index_over(batch.slots[group])
        self.block_table = state.block_tables[group]
