"""The target's side of a step: update the persistent batch, verify, sample, accept, and move the accepted KV.

Nothing here waits for the device. With tensor parallelism every rank runs the same calls, and so samples and accepts
alike; only the first has drafters, and it broadcasts their trees.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

import torch

from specserve.checkpoint.peft import LoraUpdate
from specserve.config.limits import Limits
from specserve.distributed.tp_group import Replicated, on_every_rank
from specserve.kv_cache.ops import CacheOp, CopyState, Evict, ForgetAttention, MeasureAttention, SwapIn, SwapOut
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.loaded import LoadedModel
from specserve.runner.eviction import Evictor, first_and_latest_slots
from specserve.runner.inputs import StepInputs
from specserve.runner.kv_pool import KvPool
from specserve.runner.masks import Masks
from specserve.runner.model_runner import ModelRunner
from specserve.runner.output import RunnerOutput
from specserve.runner.synthetic import SyntheticAcceptance
from specserve.scheduler.output import BatchUpdate
from specserve_kernels.buffers import Activations, Part, Table
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.records import Records


class Handover(NamedTuple):
    """All that a runner holds of its requests. A runner for another drafter goes on from it."""

    number: int  # of that runner, by which the other ranks find their own
    pool: KvPool
    state: PersistentBatch
    attention_sums: dict[int, torch.Tensor]


class TargetRunner(Replicated):
    def __init__(
        self,
        model: LoadedModel,
        limits: Limits,
        capacity: Capacity,
        fusion: AuxHiddenFusion | None = None,
        finishes_all: bool = False,
        handover: Handover | None = None,
    ) -> None:
        """`finishes_all` is for a `fusion` of the last layer's output. Every rank takes part in computing that.

        With a `handover` it works in that pool. Its batch stays empty until `resume`, since recording and tuning run
        kernels on it.
        """
        if model.tp_group.drives_workers:
            model.tp_group.announce_runner(limits, capacity, finishes_all, handover.number if handover else None)
        super().__init__(model.tp_group)
        self.model, self.backend, self._compression = model, model.backend, limits.compression
        self.state = PersistentBatch(model.backend, capacity)
        pool = handover.pool if handover else None
        self._earlier_state = handover.state if handover else None
        self._attention_sums = handover.attention_sums if handover else {}
        self.model_runner = runner = ModelRunner(model, limits, self.state, fusion, pool, finishes_all=finishes_all)
        self._evictor = Evictor(runner, limits.compression, self._attention_sums) if limits.compression else None
        self._synthetic: SyntheticAcceptance | None = None

        backend, ops, batch = self.backend, self.backend.step_ops, runner.batch
        self._choose = backend.capture(partial(ops.choose_for_target, batch))
        self._sample = runner.capture_on_logits(partial(ops.sample, batch=batch))[0]
        self._score = runner.capture_on_logits(partial(ops.score, batch=batch))[0]
        self._accept = backend.capture(partial(ops.accept, batch))
        self._moves = [[backend.index_over(slots) for slots in group] for group in self.state.moves]
        self._move = self._capture_move() if capacity.max_depth else None

    def hand_over(self) -> Handover:
        """It runs no step afterwards. Its hidden states are freed with it."""
        self.model_runner.pool.set_hidden_states(None)
        return Handover(self.number, self.model_runner.pool, self.state, self._attention_sums)

    @on_every_rank
    def resume(self) -> None:
        """Takes up the requests of the runner that has handed over."""
        assert self._earlier_state
        self.state.copy_requests(self._earlier_state)
        self._earlier_state = None

    @on_every_rank
    def update(self, update: BatchUpdate) -> None:
        for op in update.cache_ops:
            self._run_cache_op(op)
        for row, tokens, num_computed, rule, state_slot, lora_slot in update.new_requests:
            self.state.add_request(row, tokens, num_computed, rule)
            if self.model.decoder.lora:
                self.state.set_lora_slot(row, lora_slot)
            if state_slot is not None:
                self.state.set_state_slot(row, state_slot)
        if update.blocks:
            self.state.set_blocks(*update.blocks)
        self.state.flush()

    @on_every_rank
    def store_lora(self, slot: int, updates: Mapping[str, LoraUpdate]) -> None:
        assert self.model.decoder.lora
        self.model.decoder.lora.store(slot, updates)

    @on_every_rank
    def load(self, inputs: StepInputs) -> None:
        self.state.load_step(inputs.header, inputs.entries, inputs.calibration)

    @on_every_rank
    def choose(self, num_drafting: int) -> None:
        """Settles which nodes of the trees are verified."""
        self._choose()
        if num_drafting and self.tp_group.size > 1:
            state, batch = self.state, self.model_runner.batch
            for tensor in (state.trees.data[:num_drafting], state.nodes.data[:num_drafting], batch.span_memory):
                self.tp_group.collectives.broadcast(tensor)

    @on_every_rank
    def forward(self, max_num_tokens: int, max_num_outputs: int) -> None:
        self.model_runner.batch.expect(max_num_tokens, max_num_outputs)
        self.model_runner.forward()

    @on_every_rank
    def sample(self, masks: Masks | None, wants_logprobs: bool) -> None:
        """Samples every output as if its ancestors were accepted."""
        if masks:
            self.state.load_masks(*masks)
        for _ in self.model_runner.logits():
            self._sample()
            if wants_logprobs:
                self._score()

    @on_every_rank
    def accept(self, max_draft_tokens: int) -> None:
        if self._synthetic and max_draft_tokens:
            self._synthetic.override_choices()
        self._accept()
        sources = self._moves[0][0]
        sources.expect(max_draft_tokens)
        if self._move and len(sources):
            self._move()

    def download_trees(self, inputs: StepInputs) -> Callable[[], list[Records]]:
        return self.backend.download(self._tree_parts(inputs))

    def download(self, inputs: StepInputs) -> Callable[[], RunnerOutput]:
        """Starts the step's one copy to the host. The function that it returns waits for it."""
        entries = len(inputs.entries)
        num_scores = inputs.num_outputs + inputs.max_draft_tokens if inputs.wants_logprobs else 0
        wait = self.backend.download(
            [
                (self.state.results, (entries,)),
                (self.state.sampled, (entries, 1 + inputs.max_depth)),
                (self.model_runner.batch.scores, (num_scores,)),
                *self._tree_parts(inputs),
            ]
        )
        return lambda: RunnerOutput(*wait())

    @on_every_rank
    def logits_slice(self, number: int) -> Activations:
        return self.model_runner.logits_slice(number)

    @on_every_rank
    def run_blank(self, num_tokens: int, samples: bool = False) -> int:
        """A pass that touches no request's KV. Returns how many tokens it had."""
        if not samples:
            return self.model_runner.run_blank(num_tokens)
        count = self.model_runner.load_blank(num_tokens)
        self.model_runner.forward()
        self.sample(None, True)
        return count

    @on_every_rank
    def last_logits(self, tokens: list[int], start: int, block_tables: list[list[int]]) -> torch.Tensor:
        """Of a pass that belongs to no request, and writes to these blocks."""
        self.model_runner.load_tokens(tokens, start, block_tables, 1)
        self.model_runner.forward()
        return self.model_runner.logits_slice(0).data[0].clone()

    @on_every_rank
    def touch_blocks(self, count: int) -> None:
        self.model_runner.pool.touch(count)

    @on_every_rank
    def impose_acceptance(self, rate: float) -> None:
        self._synthetic = SyntheticAcceptance(self.model_runner.batch, rate)

    def _tree_parts(self, inputs: StepInputs) -> list[tuple[Table, Part]]:
        drafting = inputs.num_drafting
        return [(self.state.trees, (drafting,)), (self.state.nodes, (drafting, inputs.max_nodes))]

    def _run_cache_op(self, op: CacheOp) -> None:
        pool, hidden_states = self.model_runner.pool, self.model_runner.hidden_states
        match op:
            case SwapOut():
                pool.swap_out(*op)
            case SwapIn():
                pool.swap_in(*op)
            case CopyState():
                pool.copy_state(*op)
            case MeasureAttention() if self._evictor:
                self._evictor.measure(op)
            case ForgetAttention() if self._evictor:
                self._evictor.forget(op.key)
            case Evict() if self._evictor and self._compression:
                self._evictor.evict(op)
                if hidden_states:
                    sources, targets = first_and_latest_slots(pool, op, self._compression.budget, self.backend.device)
                    hidden_states.rows.data[targets] = hidden_states.rows.data[sources[0]]

    def _capture_move(self) -> Callable[[], None]:
        backend, moves, batch = self.backend, self._moves, self.model_runner.batch
        pool, hidden_states = self.model_runner.pool, self.model_runner.hidden_states

        def move() -> None:
            for layer in pool.own_layers:
                backend.copy_slots(pool.caches[layer], *moves[pool.groups[layer]])
            if hidden_states:
                hidden_states.copy_slots(*moves[0])
            if pool.states:
                backend.recurrent_ops.move_accepted(batch, pool.states)

        return backend.capture(move, moves[0][0])
