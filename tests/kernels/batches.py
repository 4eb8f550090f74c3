"""Batches and draws for the tests of single ops, on any backend."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from specserve_kernels import records
from specserve_kernels.batch import Batch, Span
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.sampling import SamplingRule, TokenScore, mask_size
from tests.kernels.buffers import rows_of


def make_batch(backend, max_num_tokens, num_requests, max_blocks, block_size, max_depth=0, vocab=1):
    length = max_blocks * block_size
    capacity = Capacity(num_requests, length, max_num_tokens, vocab, block_size, max_blocks, max_depth=max_depth)
    return Batch(PersistentBatch(backend, capacity), max_num_tokens)


def load_spans(batch, spans):
    """Each is (start, tokens, blocks). Returns the attention metadata."""
    for row, (_, _, blocks) in enumerate(spans):
        batch.state.set_block_table(0, row, blocks)
    batch.state.flush()
    batch.load([Span(row, start, count) for row, (start, count, _) in enumerate(spans)])
    batch.state.backend.step_ops.lay_out(batch)
    return batch.groups[0]


def write(backend, table, values):
    backend.upload(values.reshape(-1).view(np.int32), table.data.view(-1))


def read(backend, table):
    return backend.download([(table, ())])()[0]


class Draw(NamedTuple):
    """Asks one row of logits for the token that follows `committed` and then `drafted`."""

    row: int
    rule: SamplingRule
    committed: list = ()
    drafted: list = ()
    allowed: bytes | None = None


def _load_draws(backend, logits, vocab, draws):
    """Each draw becomes a request with one output, which is the last node of a chain."""
    count = len(draws)
    histories = [draw.committed if isinstance(draw.committed, list) else () for draw in draws]  # a range only counts
    batch = make_batch(backend, count, count, max(map(len, histories)) // 8 + 1, 8, max_depth=3, vocab=vocab)
    state = batch.state
    outputs, entries = np.zeros(count, records.OUTPUT), np.zeros(count, records.ENTRY)
    nodes = np.zeros((count, state.max_nodes), records.NODE)
    for row, (draw, history) in enumerate(zip(draws, histories, strict=True)):
        state.add_request(row, history, 0, draw.rule)
        outputs[row] = (row, len(draw.drafted), len(draw.committed) + len(draw.drafted), len(history))
        entries["is_constrained"][row] = draw.allowed is not None
        for depth, token in enumerate(draw.drafted, 1):
            for name, value in {"token": token, "parent": depth - 1, "depth": depth, "order": -1}.items():
                nodes[name][row, depth] = value
    state.flush()
    step = np.zeros(1, records.STEP)
    step["num_ranks"] = records.MAX_RANKS
    state.load_step(step, entries)
    state.load_masks(np.arange(count), [draw.allowed or bytes(mask_size(vocab)) for draw in draws])
    batch.load([Span(row, 0, 0) for row in range(count)])
    write(backend, batch.output_records, outputs)
    write(backend, state.nodes, nodes)
    listed = backend.index(count + 1)
    listed.set(range(count))
    return batch, rows_of(backend, logits[[draw.row for draw in draws]], listed)


def sample(backend, logits, vocab, draws, is_draft=False):
    """[draws, ranks] for a draft, and otherwise each draw's one choice."""
    batch, rows = _load_draws(backend, logits, vocab, draws)
    backend.step_ops.sample(rows, batch, is_draft)
    choices = read(backend, batch.choices)
    return choices if is_draft else choices[:, 0]


def score(backend, logits, vocab, questions):
    """Each question is (row, token, number of top tokens). The token is asked for as one of a prompt."""
    rule = SamplingRule(prompt_length=9)
    draws = [Draw(row, replace(rule, num_prompt_logprobs=num_top)) for row, _, num_top in questions]
    batch, rows = _load_draws(backend, logits, vocab, draws)
    for request, (_, token, _) in enumerate(questions):
        batch.state.set_tokens(request, 0, [token])
    batch.state.flush()
    backend.step_ops.score(rows, batch)
    return [
        TokenScore(token, logprob, rank, list(zip(tokens.tolist(), logprobs.tolist(), strict=True))[: min(top, vocab)])
        for (token, logprob, rank, tokens, logprobs), (_, _, top) in zip(
            read(backend, batch.scores).tolist(), questions, strict=True
        )
    ]
