"""Drafts with a DFlash head, whose one pass guesses a whole block."""

from collections.abc import Callable
from functools import partial

import numpy as np

from specserve.config.limits import Limits
from specserve.kv_cache.ops import Ints
from specserve.runner.dflash import DFlashRunner
from specserve.scheduler.output import SchedulerOutput
from specserve.speculation.budget import DraftBudget
from specserve.speculation.costs import Floats, StepCost
from specserve.speculation.model_drafter import ModelDrafter, ModelRound
from specserve_kernels.step_ops import DrafterPass


class BlockDrafter(ModelDrafter):
    runner: DFlashRunner

    def __init__(self, name: str, number: int, runner: DFlashRunner, cost: StepCost, limits: Limits) -> None:
        super().__init__(name, number, runner, cost, limits)
        backend, ops, batch = runner.backend, runner.backend.step_ops, runner.batch
        # The head knows only whole blocks, so one is cut short only where there is no room.
        self._tokens_per_entry = min(runner.config.block_size, batch.max_num_tokens)
        block = DrafterPass.ANCHORED_BLOCK if runner.config.sample_from_anchor else DrafterPass.BLOCK
        self._start_context = backend.capture(partial(ops.start_drafter_pass, batch, DrafterPass.CONTEXT))
        self._start_block = backend.capture(partial(ops.start_drafter_pass, batch, block, self._tokens_per_entry))
        # It does not know the guesses before a place, so no mask fits, and its penalties go without them.
        self.samplers = runner.capture_on_logits(partial(ops.sample, batch=batch, is_draft=True, uses_masks=False))
        self._add_guesses = backend.capture(partial(ops.add_guesses, batch, number, is_block=True))

    @property
    def _read(self) -> Callable[[], None]:
        return self.runner.cache_context

    def _net_gains(self, gains: Floats, pass_price: float) -> Floats:
        totals = np.maximum(gains.sum(axis=1, keepdims=True), 1e-30)
        net: Floats = gains * np.maximum(1 - pass_price / totals, 0)
        return net

    def _set_shape(self, budget: DraftBudget, entries: Ints, contexts: Floats, gains: Floats | None) -> int:
        budget.inputs.max_nodes += int(budget.header["num_ranks"][0]) * self._tokens_per_entry
        return 1

    def _run_passes(self, step: SchedulerOutput, budget: DraftBudget, planned: ModelRound) -> None:
        runner, num_tokens = self.runner, len(planned.entries) * self._tokens_per_entry
        runner.batch.expect(planned.num_unread, 0)
        self._start_context()
        runner.cache_context()
        runner.batch.expect(num_tokens, num_tokens)
        self._start_block()
        runner.forward()
        for _ in runner.logits():
            self.samplers[0]()
        self._add_guesses()
        planned.passes_run, planned.mean_tokens = 1, num_tokens
