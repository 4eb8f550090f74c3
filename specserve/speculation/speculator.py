"""Runs a step's drafters within the controller's budget, and tells the controller how they did.

The drafters on the host go first, then lookup, and last the draft model. Each sees what has been guessed already.
"""

import math
from collections.abc import Sequence as Many
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from specserve.kv_cache.ops import Ints
from specserve.runner.inputs import StepInputs
from specserve.runner.output import RunnerOutput
from specserve.scheduler.output import SchedulerOutput
from specserve.scheduler.sequence import Sequence
from specserve.speculation.budget import DraftBudget
from specserve.speculation.controller import Controller, DraftTimes
from specserve.speculation.costs import Floats
from specserve.speculation.host_drafters import EditDrafter, HostDrafter
from specserve.speculation.model_drafter import ModelDrafter, ModelRound
from specserve.speculation.offers import Offers
from specserve.speculation.outcomes import NO_DRAFTS, DraftCounts, DraftTotals
from specserve_kernels import records
from specserve_kernels.ops import Stopwatch
from specserve_kernels.persistent_batch import PersistentBatch
from specserve_kernels.records import Records
from specserve_kernels.step_ops import Lookup

_NONE: Ints = np.zeros(0, np.int64)


@dataclass
class DraftRound:
    """The drafting of one step."""

    budget: DraftBudget | None
    offers: Records | None = None
    model: ModelRound | None = None
    lookup_on_device: Stopwatch | None = None
    times: DraftTimes = field(default_factory=DraftTimes)

    @property
    def model_entries(self) -> Ints:
        return self.model.entries if self.model else _NONE


class Speculator:
    def __init__(
        self,
        state: PersistentBatch,
        controller: Controller,
        host_drafters: Many[HostDrafter],
        lookup: Lookup | None,
        model: ModelDrafter | None,
    ) -> None:
        """Drafters are numbered in this order."""
        self.controller, self.host_drafters, self._backend = controller, host_drafters, state.backend
        self.host_seconds = 0.0  # of all its work since the start
        self._learning_seconds = 0.0
        self._edits = EditDrafter()
        self._use(state, lookup, model)

    def replace_model(self, state: PersistentBatch, lookup: Lookup | None, model: ModelDrafter | None) -> None:
        """`state` is a new batch, which must still be empty. The `totals` start again."""
        self.controller.replace_model(len(self.host_drafters) + bool(lookup), model is not None)
        self._use(state, lookup, model)

    def _use(self, state: PersistentBatch, lookup: Lookup | None, model: ModelDrafter | None) -> None:
        self._state, self._lookup, self.model = state, lookup, model
        self.names = [drafter.name for drafter in self.host_drafters]
        if lookup:
            self.names.append("lookup")
        if model:
            self.names.append(model.name)
        self.totals = DraftTotals(len(self.names), state.capacity.max_depth)
        ops = self._backend.step_ops
        if self.names:
            self._start_trees = self._backend.capture(partial(ops.start_trees, state))
        if lookup:
            self._propose_lookup = self._backend.capture(partial(ops.propose_lookup, state, lookup))

    def plan(self, step: SchedulerOutput, inputs: StepInputs) -> DraftRound:
        """Fills in what the device needs to know of the drafts."""
        if not self.names:
            return DraftRound(None)
        stopwatch = Stopwatch()
        for request in step.update.new_requests:
            self.controller.estimator.begin_request(request.row)
        if self.model:
            self.model.update(step.update)
        budget = self.controller.plan(step, inputs)
        drafted = DraftRound(budget)
        if budget:
            drafted.offers = self._ask_host_drafters(step, budget, drafted.times)
            if self._lookup:
                budget.entries["lookup_odds"] = budget.request_odds[:, self._lookup.drafter]
                inputs.max_nodes += 2 * inputs.max_depth  # the best match, and a runner-up
            if self._backend.is_async:
                self._plan_model(step, budget, drafted, np.zeros(step.num_decodes))
        self._charge_the_rest(drafted.times, stopwatch, 0.0)
        return drafted

    def draft(self, step: SchedulerOutput, drafted: DraftRound) -> None:
        """Grows the trees. The step's inputs must have been loaded."""
        budget, state, times, count = drafted.budget, self._state, drafted.times, step.num_decodes
        if not budget:
            return
        stopwatch, charged = Stopwatch(), sum(times.host.values())
        if drafted.offers is not None:
            state.load_offers(drafted.offers)
        self._start_trees()
        if self._lookup and self._lookup.drafter in budget.allowances:
            drafted.lookup_on_device = self._backend.stopwatch()
            self._propose_lookup()
            drafted.lookup_on_device.stop()
        if not self._backend.is_async:  # so the host can look at the trees, and change the plan
            trees, nodes = state.trees.on_host[:count], state.nodes.on_host[:count]
            budget.header, budget.entries = state.step.on_host, state.entries.on_host[:count]
            if self.model and self.model.number in budget.allowances:
                budget.reprice(trees, nodes, newcomers=count)
                self._plan_model(step, budget, drafted, nodes["rival"][:, 0].astype(np.float64))
        if self.model and drafted.model:
            on_host = Stopwatch()
            self.model.draft(step, budget, drafted.model)
            times.host[self.model.number] += on_host.lap()
        elif self.model:
            self.model.rest()
        if not self._backend.is_async:
            budget.inputs.max_nodes = max(trees["num_nodes"].tolist())
            if budget.inputs.max_nodes > 1:
                budget.reprice(trees, nodes, newcomers=None)
        self._charge_the_rest(times, stopwatch, charged)

    def observe(
        self, step: SchedulerOutput, drafted: DraftRound, output: RunnerOutput, num_new: Ints, verify_seconds: float
    ) -> tuple[float, float]:
        """Returns what the step's tokens took, and would have taken without speculation.

        `num_new` has the tokens that each reply has kept, which is fewer than were accepted if it has ended.
        """
        stopwatch, times = Stopwatch(), drafted.times
        counts = self._learn(step, drafted, output, num_new) if output.nodes.shape[1] > 1 else NO_DRAFTS
        if self.model and drafted.budget and not drafted.model:
            self.controller.estimator.fade(self.model.number)
        if self.model:
            self.model.observe(step, drafted.model, output)
        on_device = times.device if self._backend.is_async else {}
        if self._lookup and drafted.lookup_on_device:
            on_device[self._lookup.drafter] = drafted.lookup_on_device.seconds()
        if self.model and drafted.model and drafted.model.passes:
            catching_up = drafted.model.catching_up.seconds() if drafted.model.catching_up else 0.0
            times.catching_up[self.model.number] = catching_up
            on_device[self.model.number] = catching_up + drafted.model.passes.seconds()
        if drafted.budget:
            times.shared_host += self._learning_seconds  # the last step's, as this one's is not known yet
        seconds = self.controller.observe(step, verify_seconds, drafted.budget, counts, times)
        for drafter in self.host_drafters:
            drafter.after_step()
        elapsed = stopwatch.lap()
        self.host_seconds += elapsed
        self._learning_seconds = min(elapsed, max(2 * self._learning_seconds, 1e-4))  # it ignores an outlier
        return seconds

    def retire(self, sequence: Sequence) -> None:
        self.controller.note_reply(sequence.num_generated)
        for drafter in (*self.host_drafters, self._edits):
            drafter.remember(sequence)

    def forget(self) -> None:
        for drafter in self.host_drafters:
            drafter.forget()

    def _ask_host_drafters(self, step: SchedulerOutput, budget: DraftBudget, times: DraftTimes) -> Records | None:
        offers, drafters = None, [*enumerate(self.host_drafters)]
        if self._lookup:
            drafters.append((self._lookup.drafter, self._edits))
        for number, drafter in drafters:
            if number in budget.allowances and drafter.has_work(step):
                stopwatch, offers = Stopwatch(), offers or Offers(step, budget)
                drafter.offer(offers, number)
                times.host[number] = stopwatch.lap()
        return offers.finish() if offers else None

    def _plan_model(self, step: SchedulerOutput, budget: DraftBudget, drafted: DraftRound, rivals: Floats) -> None:
        if self.model and (number := self.model.number) in budget.allowances:
            stopwatch = Stopwatch()
            budget.entries["model_odds"] = budget.request_odds[:, number]
            corrections = self.controller.estimator.correction(number, step.rows[: step.num_decodes])
            drafted.model = self.model.plan(step, budget, corrections, rivals)
            drafted.times.host[number] = stopwatch.lap()

    def _charge_the_rest(self, times: DraftTimes, stopwatch: Stopwatch, charged_before: float) -> None:
        """The host's time that no single drafter has been charged for is shared."""
        elapsed = stopwatch.lap()
        self.host_seconds += elapsed
        times.shared_host += max(0.0, elapsed - (math.fsum(times.host.values()) - charged_before))

    def _learn(self, step: SchedulerOutput, drafted: DraftRound, output: RunnerOutput, num_new: Ints) -> DraftCounts:
        counts, marked, entries = self.totals.add(output, num_new)
        if self._lookup:
            self._edits.note_step(step, counts.accepted_entries[counts.accepted_drafters == self._lookup.drafter])
        if not len(marked):
            return counts
        estimator, rows = self.controller.estimator, step.rows[entries]
        if self.model and drafted.model and not self.controller.is_fixed_length:
            first_cell = self.model.number * records.CELLS_PER_DRAFTER
            is_first_choice = (marked["depth"] == 1) & ((marked["cell"] - first_cell) // records.CELLS_PER_RANK == 0)
            corrections = estimator.correction(self.model.number, rows[is_first_choice])
            self.model.outlook.note(marked["estimate"][is_first_choice].tolist(), corrections.tolist())
        estimator.learn(marked, rows)
        return counts
