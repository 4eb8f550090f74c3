"""What the drafters with weights share: deciding who is worth a pass, and a KV cache that may fall behind.

They sample with the target's own rule and noise, so the two agree often at any temperature.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.kv_cache.ops import Evict, Ints
from specserve.runner.eviction import first_and_latest_slots
from specserve.runner.model_runner import ModelRunner
from specserve.runner.output import RunnerOutput
from specserve.scheduler.output import BatchUpdate, SchedulerOutput
from specserve.speculation.acceptance import Outlook
from specserve.speculation.budget import DraftBudget
from specserve.speculation.costs import CatchUpCost, Floats, Load, StepCost
from specserve_kernels.batch import Span
from specserve_kernels.ops import Stopwatch
from specserve_kernels.records import OUTLOOK

_PLANNED_DEPTH = 16
_MOST_UNREAD_IN_A_PASS = 15
_ALWAYS_READ = 4  # unread tokens, which is what an ordinary round leaves
_DEMAND_MEMORY, _FULL_DEMAND = 0.8, 0.9
_MEAN = np.full(OUTLOOK, 1 / OUTLOOK)
_IDLE_STRIDE, _IDLE_STEPS_BETWEEN_TIMINGS = 4, 200
# On catching up. The price is certain and the gain is not, and drafts make a batch's requests end at different times.
_LEAST_RETURN = 2


@dataclass
class ModelRound:
    """A draft model's part in one step."""

    entries: Ints  # that it drafts for
    catch_up: list[Span]
    num_unread: int  # an upper bound, after catching up
    num_passes: int  # the most
    contexts: Floats  # of those entries, as this model attends
    # Filled in as it runs:
    catching_up: Stopwatch | None = None
    passes: Stopwatch | None = None
    passes_run: float = 0  # one with the short head counts as less
    mean_tokens: float = 0  # of a pass


class ModelDrafter(ABC):
    reads_prompts = True

    def __init__(self, name: str, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> None:
        """`number` is its own among the engine's drafters."""
        self.name, self.number, self.runner, self.cost, self._limits = name, number, runner, cost, limits
        self.outlook, self._catch_up_cost = Outlook(), CatchUpCost()
        self._tokens_per_entry = 1  # in its first pass, beside the unread ones
        # The share of its recent steps in which a request had a use for this drafter.
        self._demand = np.ones(limits.max_num_seqs)
        self._idle_steps, self._has_newcomers, self._is_demand_rising = 0, False, False
        self._timing: Stopwatch | None = None
        self._discount = 0.0  # seconds by which a pass of this step is cheaper than `cost` says

    @property
    def cache_spec(self) -> DraftCacheSpec | None:
        """None if it has no KV of its own."""
        return self.runner.cache_spec if self.reads_prompts else None

    def update(self, update: BatchUpdate) -> None:
        for request in update.new_requests:
            self._demand[request.row], self._has_newcomers = 1, True
        for op in update.cache_ops:
            if isinstance(op, Evict) and op.moves_drafter and self._limits.compression:
                pool, budget = self.runner.pool, self._limits.compression.budget
                sources, targets = first_and_latest_slots(pool, op, budget, self.runner.backend.device)
                for layer in range(len(pool.caches)):
                    pool.copy_layer(layer, sources, targets)

    def plan(
        self, step: SchedulerOutput, budget: DraftBudget, corrections: Floats, rivals: Floats
    ) -> ModelRound | None:
        """`rivals` has, for each entry, the chance of the other drafters' best guess as far as the host knows it."""
        # Even deciding against a pass takes a percent of a small model's step, so an idle drafter does that less often.
        has_news = self._has_newcomers or self._is_demand_rising
        is_due = budget.is_fixed_length or has_news or self._idle_steps < 2 * _IDLE_STRIDE
        planned = (
            self._plan(step, budget, corrections, rivals) if is_due or self._idle_steps % _IDLE_STRIDE == 0 else None
        )
        self._idle_steps, self._has_newcomers = 0 if planned else self._idle_steps + 1, False
        return planned

    def draft(self, step: SchedulerOutput, budget: DraftBudget, planned: ModelRound) -> None:
        backend = self.runner.backend
        if planned.catch_up:
            planned.catching_up = backend.stopwatch()
            self._catch_up(planned.catch_up)
            planned.catching_up.stop()
        planned.passes = backend.stopwatch()
        self._run_passes(step, budget, planned)
        planned.passes.stop()

    def rest(self) -> None:
        """In a step without it. Now and then it is timed, or one slow measurement would keep it idle for good."""
        self.outlook.note_idle_step()
        if self._timing:
            self.cost.rescale(self._timing.seconds())
            self._timing = None
        if self._idle_steps % _IDLE_STEPS_BETWEEN_TIMINGS == _IDLE_STEPS_BETWEEN_TIMINGS - 1:
            self._timing = self.runner.backend.stopwatch()
            self.runner.run_blank(1)
            self._timing.stop()

    def observe(self, step: SchedulerOutput, planned: ModelRound | None, output: RunnerOutput) -> None:
        if planned and planned.catching_up:
            unread = np.array([span.num_tokens for span in planned.catch_up], np.float64)
            ends = np.array([span.start + span.num_tokens - span.num_evicted for span in planned.catch_up])
            self._catch_up_cost.observe(self.cost, unread, self.cost.contexts(ends), planned.catching_up.seconds())
        if planned and planned.passes:
            keys = sum(planned.contexts.tolist())
            load = Load(planned.mean_tokens, keys, keys * planned.mean_tokens / len(planned.entries))
            self.cost.observe(load, planned.passes.seconds() / planned.passes_run)

    @abstractmethod
    def _run_passes(self, step: SchedulerOutput, budget: DraftBudget, planned: ModelRound) -> None: ...

    @abstractmethod
    def _net_gains(self, gains: Floats, pass_price: float) -> Floats:
        """From [entries, depth], the seconds that a guess at each depth saves: the same, less what it costs to make."""

    @abstractmethod
    def _set_shape(self, budget: DraftBudget, entries: Ints, contexts: Floats, gains: Floats | None) -> int:
        """Tells the device how to grow the trees. Returns the most passes to run. `gains` is None if pinned."""

    @property
    def _read(self) -> Callable[[], None]:
        """The pass that caches known tokens."""
        return self.runner.forward

    def _plan(
        self, step: SchedulerOutput, budget: DraftBudget, corrections: Floats, rivals: Floats
    ) -> ModelRound | None:
        count, table, runner = step.num_decodes, budget.entries, self.runner
        positions, depths = step.positions[:count], table["max_depth"]
        starts = np.minimum(step.drafter_starts, positions) if self.reads_prompts else positions
        may_run = depths > 0
        if runner.max_positions < self._limits.max_model_len:
            may_run &= positions + budget.in_flight_depth + depths < runner.max_positions
        contexts = budget.contexts
        if self.cost.windows != budget.cost.windows:
            contexts = self.cost.contexts(positions + 1 - step.num_evicted[:count])
        outlook = self.outlook.chances(corrections)
        table["outlook"] = outlook
        gains = None
        if budget.is_fixed_length:
            entries = (may_run & (rivals == 0)).nonzero()[0]
        else:
            entries, gains = self._worthwhile(step, budget, may_run, outlook, rivals, contexts, positions - starts)
        room = runner.batch.max_num_tokens - budget.in_flight_drafts
        entries = entries[: min(room, runner.batch.max_num_tokens // self._tokens_per_entry)]
        if not len(entries):
            return None

        first_unread, ends, catch_up = starts[entries], positions[entries], []
        unread, most_unread = (ends - first_unread).tolist(), min(_MOST_UNREAD_IN_A_PASS, room // len(entries) - 1)
        if max(unread) > most_unread:
            for place in np.flatnonzero(ends - first_unread > most_unread).tolist():
                row, num_evicted = step.rows.item(entries[place]), step.num_evicted.item(entries[place])
                catch_up.append(Span(row, first_unread.item(place), unread[place], 0, num_evicted))
                first_unread[place], unread[place] = ends[place], 0
        # The device takes the smaller of this and its last token's position.
        table["drafter_start"][entries] = first_unread if self.reads_prompts else 2**30
        num_unread = sum(unread) + len(entries) + (budget.in_flight_drafts if self.reads_prompts else 0)
        contexts = contexts[entries]
        num_passes = self._set_shape(budget, entries, contexts, None if gains is None else gains[entries])
        return ModelRound(entries, catch_up, num_unread, num_passes, contexts)

    def _worthwhile(
        self,
        step: SchedulerOutput,
        budget: DraftBudget,
        may_run: np.ndarray,
        outlook: Floats,
        rivals: Floats,
        contexts: Floats,
        unread: Ints,
    ) -> tuple[Ints, Floats]:
        """The entries that repay their passes and their catching up, and the seconds that each depth would save."""
        table, levels = budget.entries, np.arange(min(_PLANNED_DEPTH, budget.inputs.max_depth))
        usual = outlook @ _MEAN[:, None]
        reached = usual**levels  # the chance that all guesses before a depth are right
        # A rival that is sure of its first guess tends to stay so.
        hurdles = np.maximum(table["least_chance"][:, None], rivals[:, None] ** (levels + 1))
        gains = np.maximum(reached[..., None] * outlook[:, None] - hurdles[..., None], 0) @ _MEAN
        gains *= budget.token_values[:, None] * (levels < (table["max_depth"] * may_run)[:, None])

        first_gains = gains[:, 0] if self._tokens_per_entry == 1 else gains.sum(axis=1)
        entries, price = self._share_a_pass(first_gains, contexts)
        rows, is_wanted = step.rows[: len(gains)], np.zeros(len(gains))
        is_wanted[entries] = 1
        self._demand[rows] = demand = is_wanted + _DEMAND_MEMORY * (self._demand[rows] - is_wanted)
        self._is_demand_rising = min(demand[entries].tolist(), default=1) < _FULL_DEMAND
        if max(unread[entries].tolist(), default=0) <= _ALWAYS_READ:
            return entries, gains

        net = self._net_gains(gains, price)
        rounds = budget.tokens_to_come() / (1 + (reached * usual * (net > 0)).sum(axis=1))
        seconds = self._catch_up_cost.seconds(self.cost, unread.astype(np.float64), contexts)
        may_catch_up = seconds <= max(budget.allowances[self.number], self.cost.floor)
        repays = may_catch_up & (demand * net.sum(axis=1) * rounds >= _LEAST_RETURN * seconds)
        return self._share_a_pass(first_gains * is_wanted * repays, contexts)[0], gains

    def _share_a_pass(self, gains: Floats, contexts: Floats) -> tuple[Ints, float]:
        """The entries that together gain the most from a pass, the best first, and its price for each of them."""
        order, each = np.argsort(-gains), self._tokens_per_entry
        keys = np.cumsum(contexts[order])
        seconds = self.cost.matmuls(each * np.arange(1.0, len(order) + 1)) - self._discount
        seconds += keys * (self.cost.per_key + each * self.cost.per_pair)
        profits = np.cumsum(gains[order]) - seconds
        best = int(profits.argmax())
        return order[: best + 1 if profits[best] > 0 else 0], float(seconds[best]) / (best + 1)

    def _catch_up(self, spans: list[Span]) -> None:
        batch, chunk = self.runner.batch, list[Span]()
        room = batch.max_num_tokens
        for span in spans:
            while span.num_tokens:
                taken = min(room, span.num_tokens)
                chunk.append(span._replace(num_tokens=taken))
                span, room = span._replace(start=span.start + taken, num_tokens=span.num_tokens - taken), room - taken
                if room == 0:
                    batch.load(chunk)
                    self._read()
                    chunk, room = [], batch.max_num_tokens
        if chunk:
            batch.load(chunk)
            self._read()
