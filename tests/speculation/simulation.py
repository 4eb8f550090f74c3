"""The real scheduler, controller, tree drafter and step ops, on made-up models and a made-up clock."""

import random
from collections import defaultdict
from dataclasses import dataclass, replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.kv_cache.manager import KVCacheManager
from specserve.runner.inputs import step_inputs
from specserve.runner.model_runner import batch_capacity
from specserve.runner.output import RunnerOutput
from specserve.scheduler.scheduler import Scheduler
from specserve.scheduler.sequence import Sequence
from specserve.speculation.controller import Controller
from specserve.speculation.costs import Load, StepCost
from specserve.speculation.host_drafters import HostDrafter
from specserve.speculation.speculator import Speculator
from specserve.speculation.tree_drafter import TreeDrafter
from specserve_kernels.batch import Batch
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.persistent_batch import PersistentBatch
from specserve_kernels.sampling import SamplingRule

CPU = StepCost(0.11, 0.025, 6e-6, 3e-6), StepCost(0.007, 0.0016, 1e-6, 1.5e-6)
GPU = StepCost(0.006, 2.5e-5, 4e-8, 1e-9), StepCost(0.0009, 4e-6, 1e-8, 2e-10)
RIGHT, WRONG = 1, 2


@dataclass(frozen=True)
class World:
    costs: tuple[StepCost, StepCost]  # of target and drafter
    skill: tuple[float, ...] = (0.75,)  # how often the drafter is right; requests take turns
    concurrency: int = 1
    prompt: int = 60
    reply: int = 150
    is_confidence_telling: bool = True
    cap: int | None = None  # of a reply, if that is more than it uses
    requests: int | None = None  # by default 8, or two waves
    drafter_warm_up: float = 1.0  # how much too slow it was
    host_seconds: float = 0.0  # of each step
    copied: int = 0  # first tokens of each reply, which a drafter on the host knows


class CopyDrafter(HostDrafter):
    name = "copy"

    def __init__(self, copied):
        self.copied = copied

    def offer(self, offers, number):
        for entry, reach in offers.reach().items():
            count = min(reach, self.copied - offers.step.sequences[entry].num_generated)
            offers.add_chain(entry, number, [RIGHT] * count, [0.98] * count)


class Model:
    """Stands in for a runner. Every true token is RIGHT."""

    cache_spec, max_positions, max_num_logits = DraftCacheSpec(), 1 << 13, 0

    def __init__(self, machine, state, cost):
        self.machine, self.state, self.backend, self.cost = machine, state, state.backend, cost
        self.batch, self.tokens_read = Batch(state, 512), 0
        self._lay_out = self.backend.capture(lambda: self.backend.step_ops.lay_out(self.batch))

    @property
    def spans(self):
        return self.batch.spans.on_host[: self.batch.header.on_host["num_spans"][0]]

    def forward(self):
        self._lay_out()
        counts = self.spans["num_known"] + self.spans["num_nodes"]
        contexts = (self.spans["start"] + self.spans["num_known"] // 2) * (counts > 0)
        self.tokens_read += counts.sum()
        self.machine.run(self.cost, Load(float(counts.sum()), float(contexts.sum()), float(counts @ contexts)))

    def run_blank(self, count):
        self.machine.run(self.cost, Load(count))

    def logits(self, is_short=False):
        yield None

    def capture_on_logits(self, op):
        return [self.guess]

    def capture_whole_pass(self, op):
        return []  # no pass fits

    def guess(self):
        world, choices = self.machine.world, self.batch.choices.on_host
        for output, (span, _, position, _) in enumerate(
            self.batch.output_records.on_host[: len(self.batch.outputs)].tolist()
        ):
            rule = self.state.rules[self.spans["request"][span]]
            rng, skill = random.Random(rule.key << 20 | position), rule.temperature
            chance = rng.betavariate(3 * skill, 3 - 3 * skill) if skill else 0.0
            right = 0 if rng.random() < chance else 1 if skill and rng.random() < 0.4 else None
            share = chance if world.is_confidence_telling else 0.7
            choices[output] = [
                (RIGHT if rank == right else WRONG + rank, (1 - share) * 0.4**rank if rank else share)
                for rank in range(3)
            ]


class Machine:
    def __init__(self, world, pinned):
        self.world, self.rng, self.now, self.verified = world, random.Random(0), 0.0, defaultdict(list)
        cap = 32 if pinned is None else pinned
        limits = Limits(1 << 13, 64, 512, 16, 1 << 13, max_draft_tokens=cap, num_lookahead_slots=2 * cap)
        self.backend = backend = CpuBackend(1)
        backend.is_async = world.costs is GPU
        on_host = [CopyDrafter(world.copied)] if world.copied else []
        self.state = state = PersistentBatch(backend, batch_capacity(limits, 9, len(on_host) + 1))
        self.target, self.drafter = (Model(self, state, cost) for cost in world.costs)
        # What warm-up would have measured is somewhat off.
        target, own = (replace(cost, floor=cost.floor * 1.1, per_token=cost.per_token * 0.9) for cost in world.costs)
        own = StepCost(
            *(term * world.drafter_warm_up for term in (own.floor, own.per_token, own.per_key, own.per_pair))
        )
        controller = Controller(
            limits, target, len(on_host) + 1, pinned is not None, backend.is_async, backend.is_async
        )
        model = TreeDrafter("model", len(on_host), self.drafter, own, limits)
        self.speculator = Speculator(state, controller, on_host, None, model)
        self.scheduler = Scheduler(KVCacheManager(limits, None, DraftCacheSpec()))

    def run(self, cost, load):
        self.now += cost.seconds(load) * self.rng.uniform(0.9, 1.1)

    def step(self):
        state, scheduler, speculator, batch = self.state, self.scheduler, self.speculator, self.target.batch
        inputs, started = step_inputs(step := scheduler.schedule()), self.now
        for request in step.update.new_requests:
            state.add_request(request.row, request.tokens, request.num_computed, request.rule)
        if step.update.blocks:
            state.set_blocks(*step.update.blocks)
        state.flush()
        drafted = speculator.plan(step, inputs)
        state.load_step(inputs.header, inputs.entries, inputs.calibration)
        speculator.draft(step, drafted)
        if drafted.model:
            scheduler.note_draft_model(step, drafted.model.entries)
        verifying = self.now
        self.backend.step_ops.choose_for_target(batch)
        self.target.forward()
        batch.choices.on_host[: len(batch.outputs), 0] = (RIGHT, 1.0)
        self.backend.step_ops.accept(batch)

        count, drafting = len(step.rows), inputs.num_drafting
        tables = state.results.on_host[:count], state.sampled.on_host[:count], None, state.trees.on_host[:drafting]
        output = RunnerOutput(*tables, state.nodes.copy_of((drafting, inputs.max_nodes)))
        for sequence, tokens, depth in zip(
            step.sequences, output.token_lists(), self.target.spans["depth"], strict=True
        ):
            sequence.tokens += tokens
            self.verified[sequence.rule.key].append(int(depth))
        num_new = np.array(output.results["num_sampled"])
        scheduler.commit(step, output.results, num_new)
        speculator.observe(step, drafted, output, num_new, self.now - verifying)
        host = self.world.host_seconds
        speculator.controller.note_host_time(host)
        self.now = max(self.now, started + host) if self.backend.is_async else self.now + host
        for sequence in step.sequences:
            if sequence.num_generated >= self.world.reply:
                speculator.retire(sequence)
                scheduler.remove(sequence)


def simulate(world, pinned=None):
    """The machine after the run, with `speed` in tokens a second and by request the depth `verified` in each step."""
    machine, count = Machine(world, pinned), world.requests or max(8, 2 * world.concurrency)
    scheduler = machine.scheduler
    unsent = [
        Sequence(
            [10 + key] * world.prompt,
            world.prompt + (world.cap or world.reply),
            SamplingRule(key, world.skill[key % len(world.skill)], prompt_length=world.prompt),
        )
        for key in range(count)
    ]
    with patch("specserve_kernels.ops.time", SimpleNamespace(perf_counter=lambda: machine.now)):
        while unsent or scheduler.running:
            while unsent and len(scheduler.running) + len(scheduler.waiting) < world.concurrency:
                scheduler.add(unsent.pop())
            machine.step()
    machine.speed = count * world.reply / machine.now
    return machine
