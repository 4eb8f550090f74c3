"""Random rounds of speculation on the step ops alone, with made-up choices in place of models."""

import random
from collections import Counter

import numpy as np
import pytest
import torch

from specserve_kernels import records
from specserve_kernels.batch import Batch
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.reference.backend import ReferenceBackend
from specserve_kernels.sampling import SamplingRule
from specserve_kernels.step_ops import DrafterPass, Lookup
from tests.kernels.batches import read, write

CAPACITY = Capacity(5, 60, 64, vocab=4, block_size=8, max_blocks=9, num_groups=2, max_depth=6, num_drafters=3)


def _load_step(rng, state):
    count, drafting = rng.randint(1, 5), rng.choice([1, 3, 5])
    step, entries, offers = np.zeros(1, records.STEP), np.zeros(count, records.ENTRY), []
    step[0] = (count, min(count, drafting), rng.choice([3, 30, 30]), rng.randint(1, 3), rng.choice([1, 3, 3]), 0)
    for number, row in enumerate(rng.sample(range(5), count)):
        length, is_decoding = rng.randint(14, 30), number < drafting
        tokens, computed = rng.choices(range(4), k=length), length - (1 if is_decoding else rng.randint(1, 8))
        rule = SamplingRule(prompt_length=length - is_decoding, end_tokens=rng.choice([(), (), (3,)]))
        state.add_request(row, tokens, computed, rule)
        for group in range(2):
            state.set_block_table(group, row, rng.sample(range(99), 9))
        known, positions = length - rng.randint(0, 2), []
        for _ in range(rng.choice([0, 4, 20])):
            parent = rng.randrange(-1, len(positions))
            positions.append(position := positions[parent] + 1 if parent >= 0 else known)
            token = tokens[position] if position < length and rng.random() < 0.8 else rng.randrange(4)
            offers.append((token, position, parent, 0, rng.random(), rng.uniform(0.5, 2), 0))
        entries[number] = (
            *(row, 1 if is_decoding else rng.randint(1, length - computed), rng.choice([0, length - 1])),
            *(rng.choice([0, 3]), computed + rng.choice([0, 3, 20, 20]), computed + rng.choice([0, 5, 20, 20]), 0),
            *(rng.choice([2, 6, 6]), rng.choice([1, 6, 6]), rng.choice([-1, length - 4, 99, 99])),
            *(len(offers) - len(positions), len(positions)),
            *(rng.choice([0, 0.1]), rng.choice([0, 0.02]), rng.uniform(0.5, 2), rng.uniform(0.5, 2)),
            sorted(rng.random() for _ in range(3)),
        )
    state.flush()
    state.load_step(step, entries, np.float32([rng.uniform(0.5, 2) for _ in state.calibration]))
    state.load_offers(np.array(offers, records.OFFER))
    return step[0]


def _choose_at_random(rng, batch):
    choices = np.zeros((CAPACITY.max_num_tokens, records.MAX_RANKS), records.CHOICE)
    for row in choices:
        row["token"] = rng.sample(range(4), 3)
        row["confidence"] = -1 if rng.random() < 0.03 else [rng.random(), 0.3 * rng.random(), rng.choice([0, 0.05])]
    write(batch.state.backend, batch.choices, choices)


def _live(index):
    words = index.data.tolist()
    return words[1 : 1 + words[0]]


def _laid_out(batch):
    backend, count = batch.state.backend, len(_live(batch.tokens))
    depths, outputs = batch.branch_depths[:count].tolist(), _live(batch.outputs)
    return {
        "spans": read(backend, batch.spans)[: read(backend, batch.header)["num_spans"][0]].tolist(),
        "indexes": [
            *map(_live, (batch.tokens, batch.input_slots, batch.output_slots, *(g.slots for g in batch.groups)))
        ],
        "positions": [batch.positions[:count].tolist(), batch.places[:, :count].tolist()],
        "ancestors": [row[:depth] for row, depth in zip(batch.ancestors.tolist(), depths, strict=False)],
        "outputs": (outputs, read(backend, batch.output_records)[: len(outputs)].tolist()),
    }


def play_round(backend, seed):
    """What each op has left behind: (exact values, nodes)."""
    rng, ops, state = random.Random(seed), backend.step_ops, PersistentBatch(backend, CAPACITY)
    is_block = rng.random() < 0.3
    target, drafter = Batch(state, 64), Batch(state, 64, lag=0 if is_block else rng.randrange(2), mask_token=2)
    step, passes = _load_step(rng, state), []

    def run(batch):
        ops.lay_out(batch)
        passes.append(_laid_out(batch))
        _choose_at_random(rng, batch)

    ops.start_trees(state)
    confidences = torch.tensor([rng.uniform(0.3, 0.95) for _ in range(6)], device=backend.device)
    ops.propose_lookup(state, Lookup(1, rng.randint(1, 3), 4, confidences))
    if is_block:
        for kind in (DrafterPass.CONTEXT, rng.choice([DrafterPass.BLOCK, DrafterPass.ANCHORED_BLOCK])):
            ops.start_drafter_pass(drafter, kind, 4)
            run(drafter)
        ops.add_guesses(drafter, 2, is_block=True)
    else:
        ops.start_drafter_pass(drafter, DrafterPass.EXTEND)
        for _ in range(3):
            run(drafter)
            ops.add_guesses(drafter, 2)
            ops.choose_for_drafter(drafter)
    ops.choose_for_target(target)
    run(target)
    slices = [backend.index(5) for _ in range(2)]
    for listed in slices:
        ops.next_outputs(target, listed)
    ops.accept(target)

    results = read(backend, state.results)[: step["num_entries"]]
    trees = read(backend, state.trees)[: step["num_drafting"]]
    sampled = [
        row[:count].tolist() for row, count in zip(read(backend, state.sampled), results["num_sampled"], strict=False)
    ]
    moves = [sorted(zip(*(_live(backend.index_over(side)) for side in group), strict=True)) for group in state.moves]
    exact = {
        "passes": passes,
        "slices": [*map(_live, slices)],
        "results": (results.tolist(), sampled),
        "moves": moves,
        "requests": (read(backend, state.requests)["num_computed"].tolist(), state.tokens.tolist()),
    }
    nodes = [row[:count] for row, count in zip(read(backend, state.nodes), trees["num_nodes"], strict=False)]
    return exact, np.concatenate(nodes), trees


def check_rounds(backend, seeds):
    """Returns how often each kind of event occurred."""
    seen = Counter()
    for seed in seeds:
        (exact, *tables), (expected, *expected_tables) = play_round(backend, seed), play_round(ReferenceBackend(), seed)
        for table, wanted in zip(tables, expected_tables, strict=True):
            for name in table.dtype.names:
                assert table[name] == pytest.approx(wanted[name], rel=1e-4, abs=1e-6), (seed, name)
        for name in exact:
            assert exact[name] == expected[name], (seed, name)
        nodes = tables[0]
        seen.update(
            accepted=(nodes["outcome"] & records.ACCEPTED > 0).sum(),
            twins=(nodes["share"] == 0).sum(),
            read_branches=(nodes["drafter_slot"] > nodes["depth"]).sum(),
            moved=len(exact["moves"][0]),
        )
    return seen
