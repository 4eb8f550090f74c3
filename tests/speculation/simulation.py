"""The real controller, scheduler and tree drafter, on made-up models and a made-up clock."""

import random
from collections import Counter, defaultdict
from dataclasses import astuple, dataclass, replace
from types import SimpleNamespace

from specserve.config.limits import Limits
from specserve.scheduler.scheduler import Scheduler
from specserve.scheduler.sequence import Sequence
from specserve.speculation.controller import Controller
from specserve.speculation.costs import Load, StepCost
from specserve.speculation.draft_model import ModelDrafter
from specserve_kernels.sampling import Choice, Sampled, SamplingRule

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
    requests: int = 8
    drafter_warm_up: float = 1.0  # how much too slow it was


class Machine:
    """Both the backend and the drafter's runner. Every true token is RIGHT."""

    lag, keeps_guesses, is_async, block_size, max_num_tokens, max_positions = 0, True, False, 16, 512, 1 << 14
    resolve = staticmethod(list)

    def __init__(self, world):
        self.world, self.backend, self.rng, self.now, self.rows_read = world, self, random.Random(0), 0.0, 0

    def run(self, cost, load):
        self.now += (seconds := cost.seconds(load) * self.rng.uniform(0.9, 1.1))
        return seconds

    def stopwatch(self):
        times = [self.now]
        return SimpleNamespace(stop=lambda: times.append(self.now), seconds=lambda: times[1] - times[0])

    def forward(self, spans, parents=()):
        load, self.outputs = Load(), sum(span.num_outputs for span in spans)
        for span in spans:
            load = load.plus(len(span.tokens), span.start + len(span.tokens) // 2)
        self.rows_read += load.rows
        self.run(self.world.costs[1], load)

    read = go_on = forward

    def logits(self, is_short=False):
        yield range(self.outputs), None

    def start_sampling(self, logits, vocab, draws):
        choices = []
        for draw in draws:
            rng, skill = random.Random(draw.rule.key << 20 | draw.position), draw.rule.temperature
            chance = rng.betavariate(3 * skill, 3 - 3 * skill) if skill else 0.0
            right = 0 if rng.random() < chance else 1 if skill and rng.random() < 0.4 else None
            share = chance if self.world.is_confidence_telling else 0.7
            token = RIGHT if draw.rank == right else WRONG + draw.rank
            choices.append(Choice(token, share if draw.rank == 0 else (1 - share) * 0.4**draw.rank))
        return Sampled([], lambda: choices)


def simulate(world, pinned=None):
    """The machine after the run, with `speed` in tokens a second and by request the depth `verified` in each step."""
    machine, scheduler = Machine(world), Scheduler(Limits(1 << 14, 256, 512, 16, 1 << 14))
    # What warm-up would have measured is somewhat off.
    target, own = (replace(cost, floor=cost.floor * 1.1, per_token=cost.per_token * 0.9) for cost in world.costs)
    own = StepCost(*(term * world.drafter_warm_up for term in astuple(own)))
    drafter = ModelDrafter("model", machine, own, scheduler, 9)
    cap = 32 if pinned is None else pinned
    controller = Controller(scheduler, machine, [drafter], target, 9, cap, pinned is not None)
    count, machine.verified = max(world.requests, 2 * world.concurrency), defaultdict(list)
    unsent = [
        Sequence(
            [10 + key] * world.prompt,
            world.prompt + (world.cap or world.reply),
            SamplingRule(key, world.skill[key % len(world.skill)], prompt_length=world.prompt),
        )
        for key in range(count)
    ]
    while unsent or scheduler.running:
        while unsent and len(scheduler.running) + len(scheduler.waiting) < world.concurrency:
            scheduler.add(unsent.pop())
        drafted, load, accepted = controller.draft(step := scheduler.schedule()), Load(), Counter()
        for work in step:
            sequence, path = work.sequence, [-1]
            spans = max(1, len({row.branch for row in work.draft}))
            load = load.plus(work.count + len(work.draft), work.end - work.count // 2, spans)
            for index, row in enumerate(work.draft):
                path += [index] * (row.parent == path[-1] and row.token == RIGHT)
            machine.verified[sequence.rule.key].append(len({row.position for row in work.draft}))
            accepted["model"] += len(path) - 1
            sequence.tokens += [RIGHT] * len(path) * (work.end == len(sequence.tokens))
            scheduler.advance(work, len(path) - 1)
        controller.observe(drafted, accepted, machine.run(world.costs[0], load))
        for work in step:
            if work.sequence.num_generated >= world.reply:
                controller.retire(work.sequence)
                scheduler.remove(work.sequence)
    machine.speed = count * world.reply / machine.now
    return machine
