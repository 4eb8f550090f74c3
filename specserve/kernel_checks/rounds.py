"""Checks the step ops on random rounds of speculation, with made-up choices in place of models."""

import random
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from specserve.kernel_checks.harness import FP32_TOLERANCE, Check, Harness, Run, read_table, write_table
from specserve_kernels import records
from specserve_kernels.batch import Batch
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import Backend
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.records import Records
from specserve_kernels.reference.backend import ReferenceBackend
from specserve_kernels.sampling import SamplingRule
from specserve_kernels.step_ops import DrafterPass, Lookup

# With so few tokens, guesses often agree with each other and with the target.
_CAPACITY = Capacity(5, 60, 64, vocab=4, block_size=8, max_blocks=9, num_groups=2, max_depth=6, num_drafters=3)
_HOST, _LOOKUP, _MODEL = range(3)
_BLOCK_SIZE = 4
_SHORTEST_MATCHES = (1, 2, 3)


class Round(NamedTuple):
    """What the ops have left behind."""

    exact: dict[str, Any]
    nodes: Records
    trees: Records


class Rounds:
    def __init__(self, backend: Backend, is_recorded: bool) -> None:
        self._backend, ops = backend, backend.step_ops
        self._state = state = PersistentBatch(backend, _CAPACITY)
        self._target = target = Batch(state, _CAPACITY.max_num_tokens)
        self._drafters = [Batch(state, _CAPACITY.max_num_tokens, lag, mask_token=2) for lag in range(2)]
        self._drafters.append(Batch(state, _CAPACITY.max_num_tokens, lag=1, stays_at_root=True))
        self._slice = backend.index(5)
        confidences = torch.tensor([0.4, 0.3, 0.6, 0.95, 0.7, 0.8], device=backend.device)
        steps: dict[object, Run] = {
            "start": partial(ops.start_trees, state),
            "block guesses": partial(ops.add_guesses, self._drafters[0], _MODEL, is_block=True),
            "choose": partial(ops.choose_for_target, target),
            "outputs": partial(ops.next_outputs, target, self._slice),
            "accept": partial(ops.accept, target),
        }
        for shortest in _SHORTEST_MATCHES:
            steps["lookup", shortest] = partial(ops.propose_lookup, state, Lookup(_LOOKUP, shortest, 4, confidences))
        for batch in (target, *self._drafters):
            steps["lay out", batch] = partial(ops.lay_out, batch)
        for kind in (DrafterPass.CONTEXT, DrafterPass.BLOCK, DrafterPass.ANCHORED_BLOCK):
            steps[kind] = partial(ops.start_drafter_pass, self._drafters[0], kind, _BLOCK_SIZE)
        for batch in self._drafters:
            steps["extend", batch] = partial(ops.start_drafter_pass, batch, DrafterPass.EXTEND)
            steps["guesses", batch] = partial(ops.add_guesses, batch, _MODEL)
            steps["choose", batch] = partial(ops.choose_for_drafter, batch)
        if is_recorded:
            backend.capture(partial(_run_all, list(steps.values())))  # so that a GPU compiles them side by side
            steps = {name: backend.capture(step) for name, step in steps.items()}
        self._steps = steps

    def play(self, seed: int) -> Round:
        rng, steps, passes = random.Random(seed), self._steps, []
        step = self._load_step(rng)

        def forward(batch: Batch) -> None:
            steps["lay out", batch]()
            passes.append(self._layout(batch))
            self._choose_at_random(rng, batch)

        steps["start"]()
        steps["lookup", rng.choice(_SHORTEST_MATCHES)]()
        turn, kind_of_drafter = divmod(seed, len(self._drafters) + 1)
        if kind_of_drafter == len(self._drafters):
            for kind in (DrafterPass.CONTEXT, DrafterPass.BLOCK if turn % 2 else DrafterPass.ANCHORED_BLOCK):
                steps[kind]()
                forward(self._drafters[0])
            steps["block guesses"]()
        else:
            drafter = self._drafters[kind_of_drafter]
            steps["extend", drafter]()
            for _ in range(3):
                forward(drafter)
                steps["guesses", drafter]()
                steps["choose", drafter]()
        steps["choose"]()
        forward(self._target)
        slices = []
        for _ in range(2):
            steps["outputs"]()
            slices.append(_listed(self._slice.data))
        steps["accept"]()
        return self._outcome(step, {"the layouts of the passes": passes, "the slices of the outputs": slices})

    def _load_step(self, rng: random.Random) -> Records:
        state, count = self._state, rng.randint(1, _CAPACITY.num_requests)
        for table in (state.nodes, state.trees):  # a field that no op sets would show an earlier round
            table.data.zero_()
        state.tokens.zero_()
        step, entries = np.zeros(1, records.STEP), np.zeros(count, records.ENTRY)
        step["num_entries"], step["num_drafting"] = count, min(count, rng.choice([1, 3, 5]))
        step["max_draft_tokens"], step["width"] = rng.choice([3, 30, 30]), rng.randint(1, 3)
        step["num_ranks"] = rng.choice([1, 3, 3])
        offers: list[tuple[float, ...]] = []
        for number, row in enumerate(rng.sample(range(_CAPACITY.num_requests), count)):
            fields = self._add_request(rng, row, number < step["num_drafting"][0], offers)
            for name, value in fields.items():
                entries[name][number] = value
        state.flush()
        calibration = np.array([rng.uniform(0.5, 2) for _ in range(len(state.calibration))], np.float32)
        state.load_step(step, entries, calibration)
        if offers:
            state.load_offers(np.array(offers, records.OFFER))
        return step

    def _add_request(
        self, rng: random.Random, row: int, is_decoding: bool, offers: list[tuple[float, ...]]
    ) -> dict[str, Any]:
        """Adds its offers to the list, and returns its entry."""
        length, first_offer = rng.randint(14, 30), len(offers)
        tokens = rng.choices(range(_CAPACITY.vocab), k=length)
        computed = length - (1 if is_decoding else rng.randint(1, 8))
        rule = SamplingRule(prompt_length=length - is_decoding, end_tokens=rng.choice([(), (), (3,)]))
        self._state.add_request(row, tokens, computed, rule)
        for group in range(_CAPACITY.num_groups):
            self._state.set_block_table(group, row, rng.sample(range(99), _CAPACITY.max_blocks))
        known_to_host, positions = length - rng.randint(0, 2), list[int]()
        for _ in range(rng.choice([0, 4, 20])):
            parent = rng.randrange(-1, len(positions))
            position = positions[parent] + 1 if parent >= 0 else known_to_host
            token = tokens[position] if position < length and rng.random() < 0.8 else rng.randrange(_CAPACITY.vocab)
            positions.append(position)
            offers.append((token, position, parent, _HOST, rng.random(), rng.uniform(0.5, 2), 0))
        return {
            "request": row,
            "num_tokens": rng.randint(1, length - computed),
            "first_output": rng.choice([0, length - 1]),
            "num_evicted": rng.choice([0, 3]),
            "limit": computed + rng.choice([0, 3, 20, 20]),
            "capacity": computed + rng.choice([0, 5, 20, 20]),
            "max_depth": rng.choice([2, 6, 6]),
            "max_branch_nodes": rng.choice([1, 6, 6]),
            "drafter_start": rng.choice([-1, length - 4, 99, 99]),
            "first_offer": first_offer,
            "num_offers": len(positions),
            "least_chance": rng.choice([0, 0.1]),
            "least_gain": rng.choice([0, 0.02]),
            "lookup_odds": rng.uniform(0.5, 2),
            "model_odds": rng.uniform(0.5, 2),
            "outlook": sorted(rng.random() for _ in range(records.OUTLOOK)),
        }

    def _choose_at_random(self, rng: random.Random, batch: Batch) -> None:
        generator, shape = np.random.default_rng(rng.getrandbits(32)), (batch.max_num_tokens, records.MAX_RANKS)
        choices = np.zeros(shape, records.CHOICE)
        choices["token"] = generator.random((len(choices), _CAPACITY.vocab)).argsort()[:, : records.MAX_RANKS]
        choices["confidence"] = generator.random(shape) * [1, 0.3, 0.05]
        choices["confidence"][generator.random(len(choices)) < 0.5, -1] = 0  # a runner-up that is ruled out
        choices["confidence"][generator.random(len(choices)) < 0.03] = records.NAN_CONFIDENCE
        write_table(self._backend, batch.choices, choices)

    def _layout(self, batch: Batch) -> list[object]:
        read = partial(read_table, self._backend)
        indexes = [batch.tokens, batch.outputs, batch.input_slots, batch.output_slots]
        tokens, outputs, *slots = (_listed(index.data) for index in indexes + [group.slots for group in batch.groups])
        depths = batch.branch_depths[: len(tokens)].tolist()
        return [
            read(batch.spans)[: read(batch.header)["num_spans"][0]].tolist(),
            (tokens, slots, batch.positions[: len(tokens)].tolist(), batch.places[:, : len(tokens)].tolist()),
            [row[:depth] for row, depth in zip(batch.ancestors.tolist(), depths, strict=False)],
            (outputs, read(batch.output_records)[: len(outputs)].tolist()),
        ]

    def _outcome(self, step: Records, exact: dict[str, Any]) -> Round:
        state, read = self._state, partial(read_table, self._backend)
        results, trees = read(state.results)[: step["num_entries"][0]], read(state.trees)[: step["num_drafting"][0]]
        sampled = zip(read(state.sampled), results["num_sampled"], strict=False)
        exact |= {
            "the accepted tokens": (results.tolist(), [row[:count].tolist() for row, count in sampled]),
            # A GPU lists them in any order.
            "the KV moves": [sorted(zip(*map(_listed, group), strict=True)) for group in state.moves],
            "the requests": (read(state.requests)["num_computed"].tolist(), state.tokens.tolist()),
        }
        nodes = [row[:count] for row, count in zip(read(state.nodes), trees["num_nodes"], strict=False)]
        return Round(exact, np.concatenate(nodes), trees)


def _run_all(steps: list[Run]) -> None:
    for step in steps:
        step()


def _listed(words: torch.Tensor) -> list[int]:
    """An index's values by its true count, of which the host may know only a bound."""
    count, *values = words.tolist()
    return list(values[:count])


def compare_rounds(actual: Round, expected: Round, where: str) -> float:
    for name, value in expected.exact.items():
        if actual.exact[name] != value:
            raise KernelError(f"{name} differ from torch's {where}")
    errors = []
    for own, wanted in ((actual.nodes, expected.nodes), (actual.trees, expected.trees)):
        if len(own) != len(wanted):
            raise KernelError(f"the trees have {len(own)} nodes {where}, and torch's have {len(wanted)}")
        for name in wanted.dtype.names or ():
            error = np.abs(own[name] - wanted[name]) / np.maximum(FP32_TOLERANCE * np.abs(wanted[name]), 1e-6)
            if not error.max() <= 1:
                raise KernelError(f"the field {name} of a draft tree differs from torch's {where}")
            errors.append(float(error.max()))
    return max(errors)


def rounds_check(count: int) -> Check:
    return Check(f"step ops: {count} random rounds of speculation", partial(_check_rounds, count))


def _check_rounds(count: int, harness: Harness) -> float:
    players = {"": Rounds(harness.backend, is_recorded=True)}
    if harness.eager:
        players["eager "] = Rounds(harness.eager, is_recorded=False)
    reference, errors = Rounds(ReferenceBackend(), is_recorded=False), []
    for seed in range(count):
        expected = reference.play(seed)
        errors += [compare_rounds(own.play(seed), expected, f"in {way}round {seed}") for way, own in players.items()]
    return max(errors)
