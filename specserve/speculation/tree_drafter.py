"""Drafters that grow a tree pass by pass: a small model, the target's own 4-bit copy, an EAGLE-3 head or MTP."""

from functools import partial
from itertools import compress
from operator import mul

import numpy as np

from specserve.config.limits import Limits
from specserve.kv_cache.ops import Ints
from specserve.runner.masks import pass_masks
from specserve.runner.model_runner import ModelRunner
from specserve.runner.output import RunnerOutput
from specserve.scheduler.output import BatchUpdate, SchedulerOutput
from specserve.speculation.budget import DraftBudget
from specserve.speculation.costs import Floats, Load, StepCost
from specserve.speculation.model_drafter import ModelDrafter, ModelRound
from specserve.speculation.short_vocab import RareTokenRates, ShortVocab
from specserve_kernels.buffers import Activations
from specserve_kernels.records import MAX_DRAFT_MASKS
from specserve_kernels.step_ops import DrafterPass

_WIDEST = 4  # nodes of one tree in one pass
_LEAST_GAIN = 0.01  # in tokens


class TreeDrafter(ModelDrafter):
    """A GPU runs the passes that were planned. A CPU, where looking is free, stops at the first that would not pay."""

    def __init__(
        self,
        name: str,
        number: int,
        runner: ModelRunner,
        cost: StepCost,
        limits: Limits,
        short_vocab: ShortVocab | None = None,
    ) -> None:
        super().__init__(name, number, runner, cost, limits)
        backend, ops, batch = runner.backend, runner.backend.step_ops, runner.batch
        vocab = runner.state.capacity.vocab
        self._rare = RareTokenRates(short_vocab, vocab, limits.max_num_seqs) if short_vocab else None

        def grow() -> None:
            ops.add_guesses(batch, number)
            ops.choose_for_drafter(batch)

        self._start = backend.capture(partial(ops.start_drafter_pass, batch, DrafterPass.EXTEND))
        # A mask needs the tokens before it, which a GPU cannot wait for the host to see.
        sample = partial(ops.sample, batch=batch, is_draft=True, uses_masks=not backend.is_async)

        def finish_pass(logits: Activations) -> None:
            sample(logits)
            if backend.is_async:
                grow()

        self._samplers, self.grow = runner.capture_on_logits(sample), backend.capture(grow)
        self._whole_passes = runner.capture_whole_pass(finish_pass)

    def update(self, update: BatchUpdate) -> None:
        super().update(update)
        if self._rare:
            for request in update.new_requests:
                self._rare.begin_request(request.row, request.tokens)

    def observe(self, step: SchedulerOutput, planned: ModelRound | None, output: RunnerOutput) -> None:
        super().observe(step, planned, output)
        if self._rare:
            self._rare.note(step.rows, output.sampled["token"], output.results["num_sampled"])

    def _plan(
        self, step: SchedulerOutput, budget: DraftBudget, corrections: Floats, rivals: Floats
    ) -> ModelRound | None:
        """Most of an MTP layer's pass is its head, so the whole head's price would rule out guesses that pay."""
        self._discount = 0.0
        if self._rare and not (step.has_constraints or budget.is_fixed_length):
            loss = float(self._rare.rates[step.rows[: step.num_decodes]] @ budget.token_values)
            self._discount = max(0.0, self._rare.saving * self.cost.floor - loss)
        return super()._plan(step, budget, corrections, rivals)

    def _net_gains(self, gains: Floats, pass_price: float) -> Floats:
        return np.maximum(gains - pass_price, 0)

    def _set_shape(self, budget: DraftBudget, entries: Ints, contexts: Floats, gains: Floats | None) -> int:
        inputs, count = budget.inputs, len(entries)
        width, num_passes = 1, int(max(budget.entries["max_depth"][entries].tolist()))
        if gains is not None:
            width = max(1, min(_WIDEST, min(self.runner.batch.max_num_tokens, MAX_DRAFT_MASKS) // count))
            price = self.cost.next_token(float(count)) + contexts * self.cost.per_pair
            budget.entries["least_gain"][entries] = np.maximum(price / budget.token_values[entries], _LEAST_GAIN)
            if self.runner.backend.is_async:
                keys = float(contexts.sum())
                seconds = self.cost.seconds(Load(count, keys, keys)) - self._discount
                num_passes = max(1, int((gains.sum(axis=0) > seconds).sum()))
        budget.header["width"] = width
        inputs.max_nodes += int(budget.header["num_ranks"][0]) * (1 + (num_passes - 1) * width)
        return num_passes

    def _run_passes(self, step: SchedulerOutput, budget: DraftBudget, planned: ModelRound) -> None:
        runner, count, is_async = self.runner, len(planned.entries), self.runner.backend.is_async
        most_nodes, may_be_short = count * int(budget.header["width"][0]), self._rare and not step.has_constraints
        first_short_pass = self._first_short_pass(step, budget, planned) if may_be_short else None
        self._start()
        num_tokens, bounds = 0, (planned.num_unread, count)
        for number in range(planned.num_passes):
            is_short = first_short_pass is not None and number >= first_short_pass
            self._run_pass(step, *bounds, is_short)
            planned.passes_run += 1 - self._rare.saving if is_short and self._rare else 1
            num_tokens, bounds = (
                num_tokens + (count if is_async else len(runner.batch.tokens)),
                (most_nodes, most_nodes),
            )
            if not is_async:
                if number:
                    budget.reprice(*self._trees(step), newcomers=2 * len(runner.batch.outputs))
                self.grow()
                if not self._pays_to_go_on(step, budget):
                    break
        planned.mean_tokens = max(1, num_tokens / (number + 1))

    def _run_pass(self, step: SchedulerOutput, max_num_tokens: int, max_num_outputs: int, is_short: bool) -> None:
        """On a GPU it also grows the trees. A CPU does that once the host has looked at them."""
        runner, is_async = self.runner, self.runner.backend.is_async
        needs_masks = step.has_constraints and not is_async
        if max_num_tokens <= runner.max_num_logits and not needs_masks:
            self._whole_passes[is_short](max_num_tokens)
            return
        runner.batch.expect(max_num_tokens, max_num_outputs)
        runner.forward()
        if needs_masks:
            runner.state.load_masks(*pass_masks(step, *self._trees(step)))
        for _ in runner.logits(is_short):
            self._samplers[is_short]()
        if is_async:
            self.grow()

    def _trees(self, step: SchedulerOutput) -> tuple[np.ndarray, np.ndarray]:
        state = self.runner.state
        return state.trees.on_host[: step.num_decodes], state.nodes.on_host[: step.num_decodes]

    def _pays_to_go_on(self, step: SchedulerOutput, budget: DraftBudget) -> bool:
        num_nodes = self.runner.batch.spans.on_host["num_nodes"][: step.num_decodes].tolist()
        if budget.is_fixed_length or not any(num_nodes):
            return any(num_nodes)
        contexts = budget.contexts.tolist()
        load = Load(sum(num_nodes), sum(compress(contexts, num_nodes)), sum(map(mul, contexts, num_nodes)))
        gains = self.runner.state.trees.on_host["gain"][: step.num_decodes].tolist()
        return bool(sum(map(mul, gains, budget.token_values.tolist())) > self.cost.seconds(load) - self._discount)

    def _first_short_pass(self, step: SchedulerOutput, budget: DraftBudget, planned: ModelRound) -> int | None:
        """From where on the short head saves more than the guesses are worth that it would miss."""
        assert self._rare
        if budget.is_fixed_length:
            return None
        loss = float(self._rare.rates[step.rows[planned.entries]] @ budget.token_values[planned.entries])
        usual = float(budget.entries["outlook"][planned.entries].mean())
        saving = self._rare.saving * self.cost.floor
        return next((number for number in range(planned.num_passes) if loss * usual**number < saving), None)


class SharedKvDrafter(TreeDrafter):
    """It attends to the target's own KV, so it never reads a prompt. The target overwrites whatever it adds there."""

    reads_prompts = False
