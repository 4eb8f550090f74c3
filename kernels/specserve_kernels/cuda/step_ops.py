"""Launches the step ops."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
import triton

from specserve_kernels import records
from specserve_kernels.batch import AttentionMetadata, Batch
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.cuda.attention_jobs import PROGRAMS_PER_PROCESSOR, AttentionJobs
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import groups, guesses, layout, logprobs, sampling, spans
from specserve_kernels.cuda.device_code import logits as logits_code
from specserve_kernels.operands import expect_logits
from specserve_kernels.persistent_batch import PersistentBatch
from specserve_kernels.step_ops import DrafterPass, Lookup, StepOps

_TOKENS_AT_ONCE = 256
_ENDS_AT_ONCE = 1024  # of lookup's matches
_MOST_GROUPS = 2048  # of a vocabulary; their summary fits in a program's registers
_SUMMARIZED_AT_ONCE = 2048


class CudaStepOps(StepOps):
    def __init__(self, gpu: CudaDevice, launch_size: Callable[[Index], int]) -> None:
        self.gpu, self._launch_size = gpu, launch_size
        self._jobs: WeakKeyDictionary[Batch, dict[tuple[int, ...], AttentionJobs]] = WeakKeyDictionary()
        self.num_layouts: WeakKeyDictionary[Batch, int] = WeakKeyDictionary()  # a new one outdates lists of work

    def start_trees(self, state: PersistentBatch) -> None:
        self._for_each_entry(
            guesses.start_trees,
            state,
            *(state.step.data, state.entries.data, state.requests.data, state.tokens, state.calibration),
            *(state.offers.data, state.trees.data, state.nodes.data, state.capacity.max_length),
            NODES=state.max_nodes,
        )

    def propose_lookup(self, state: PersistentBatch, lookup: Lookup) -> None:
        self._for_each_entry(
            guesses.propose_lookup,
            state,
            *(state.step.data, state.entries.data, state.requests.data, state.tokens, state.calibration),
            *(state.trees.data, state.nodes.data, lookup.confidences, state.capacity.max_length),
            DRAFTER=lookup.drafter,
            SHORTEST=lookup.shortest,
            LONGEST=lookup.longest,
            CONFIDENCES=len(lookup.confidences),
            NODES=state.max_nodes,
            BLOCK=_ENDS_AT_ONCE,
        )

    def start_drafter_pass(self, batch: Batch, kind: DrafterPass, block_size: int = 0) -> None:
        state = batch.state
        self._for_each_entry(
            spans.start_drafter_pass,
            state,
            *(state.step.data, state.entries.data, state.trees.data, batch.header.data, batch.spans.data),
            KIND=int(kind),
            BLOCK_SIZE=block_size,
        )

    def add_guesses(self, batch: Batch, drafter: int, is_block: bool = False) -> None:
        state = batch.state
        self._for_each_entry(
            guesses.add_guesses,
            state,
            *(state.step.data, state.entries.data, state.requests.data, state.calibration, state.trees.data),
            *(state.nodes.data, batch.spans.data, batch.output_records.data, batch.choices.data),
            DRAFTER=drafter,
            IS_BLOCK=is_block,
            NODES=state.max_nodes,
        )

    def choose_for_drafter(self, batch: Batch) -> None:
        state = batch.state
        self._for_each_entry(
            spans.choose_for_drafter,
            state,
            *(state.step.data, state.entries.data, state.trees.data, state.nodes.data),
            *(batch.header.data, batch.spans.data),
            MAX_TOKENS=batch.max_num_tokens,
            NODES=state.max_nodes,
        )

    def choose_for_target(self, batch: Batch) -> None:
        state = batch.state
        self._for_each_entry(
            spans.choose_for_target,
            state,
            *(state.step.data, state.entries.data, state.requests.data, state.trees.data, state.nodes.data),
            *(state.moves, batch.header.data, batch.spans.data),
            GROUPS=state.capacity.num_groups,
            MAX_MOVES=state.capacity.max_num_tokens,
            NODES=state.max_nodes,
        )

    def lay_out(self, batch: Batch) -> None:
        state, capacity = batch.state, batch.state.capacity
        constants = {"GROUPS": capacity.num_groups, "MAX_TOKENS": batch.max_num_tokens, "LAG": batch.lag}
        self.gpu.launch(
            layout.place_spans,
            (1,),
            *(batch.header.data, batch.spans.data, batch.tokens.data, batch.outputs.data, batch.slots),
            *(batch.input_slots.data, batch.output_slots.data),
            **constants,
            BLOCK=_TOKENS_AT_ONCE,
        )
        self._for_each_entry(
            layout.lay_out,
            state,
            *(
                state.tokens,
                state.block_tables,
                state.trees.data,
                state.nodes.data,
                batch.header.data,
                batch.spans.data,
            ),
            *(batch.tokens.data, batch.positions, batch.branch_depths, batch.ancestors, batch.places, batch.slots),
            *(batch.outputs.data, batch.output_records.data, batch.input_slots.data, batch.output_slots.data),
            *(capacity.max_length, capacity.num_requests, capacity.max_blocks),
            **constants,
            MAX_DEPTH=batch.ancestors.shape[1],
            MASK_TOKEN=batch.mask_token,
            STAYS_AT_ROOT=batch.stays_at_root,
            PAGE=capacity.block_size,
            NODES=state.max_nodes,
            BLOCK=_TOKENS_AT_ONCE,
        )
        for jobs in self._jobs.get(batch, {}).values():
            jobs.is_listed = False
        self.num_layouts[batch] = self.num_layouts.get(batch, 0) + 1

    def attention_jobs(
        self, metadata: AttentionMetadata, heads: int, kv_heads: int, wide_queries: int, max_num_tokens: int
    ) -> AttentionJobs:
        """The first layer of a pass that needs these jobs has them listed."""
        batch, key = metadata.batch, (metadata.group, heads, kv_heads, wide_queries)
        lists = self._jobs.setdefault(batch, {})
        if key not in lists:
            lists[key] = AttentionJobs(heads, kv_heads, wide_queries, batch.max_num_tokens, self.gpu)
        if not lists[key].is_listed:
            lists[key].list_for(metadata, max_num_tokens)
        return lists[key]

    def next_outputs(self, batch: Batch, outputs: Index) -> None:
        capacity = len(outputs.values)
        self.gpu.launch(
            layout.next_outputs,
            (1,),
            *(batch.header.data, batch.outputs.data, outputs.data),
            CAPACITY=capacity,
            BLOCK=triton.next_power_of_2(capacity),
        )

    def sample(self, logits: Activations, batch: Batch, is_draft: bool = False, uses_masks: bool = True) -> None:
        state, gpu, size = batch.state, self.gpu, self._launch_size(logits.index)
        expect_logits(logits, state.capacity.vocab)
        adjusted = gpu.scratch("logits", logits.data.numel(), torch.float32)
        marks = gpu.scratch("marks", logits.data.numel(), torch.int32)
        common = (
            logits.index.data,
            batch.output_records.data,
            batch.spans.data,
            state.requests.data,
            state.entries.data,
        )
        gpu.launch(
            logits_code.adjust,
            (size,),
            *(*common, state.tokens, state.nodes.data, state.first_masks, state.masks, logits.data, adjusted, marks),
            *(state.capacity.max_length, state.capacity.vocab),
            USES_MASKS=uses_masks,
            NODES=state.max_nodes,
            **_row_block(logits),
        )
        summaries, listings = self._search_scratch(logits)
        grid, constants = _summarizing(logits, size)
        gpu.launch(
            sampling.summarize,
            grid,
            *(*common, logits.data, adjusted, summaries, state.capacity.vocab),
            USES_MASKS=uses_masks,
            **constants,
        )
        gpu.launch(
            sampling.choose,
            (size, records.MAX_RANKS if is_draft else 1),
            *(*common, state.step.data, logits.data, adjusted, summaries, listings, batch.choices.data),
            state.capacity.vocab,
            USES_MASKS=uses_masks,
            **_searching(logits),
        )

    def score(self, logits: Activations, batch: Batch) -> None:
        state, size = batch.state, self._launch_size(logits.index)
        expect_logits(logits, state.capacity.vocab)
        summaries, listings = self._search_scratch(logits)
        grid, constants = _summarizing(logits, size)
        self.gpu.launch(
            logprobs.summarize_for_scores,
            grid,
            *(logits.index.data, logits.data, summaries, state.capacity.vocab),
            **constants,
        )
        self.gpu.launch(
            logprobs.score,
            (size,),
            *(logits.index.data, batch.output_records.data, batch.spans.data, state.requests.data, state.tokens),
            *(batch.choices.data, logits.data, summaries, listings, batch.scores.data),
            *(state.capacity.max_length, state.capacity.vocab),
            **_searching(logits),
        )

    def _search_scratch(self, logits: Activations) -> tuple[torch.Tensor, torch.Tensor]:
        count = len(logits.data) * _searching(logits)["GROUPS"]
        return (
            self.gpu.scratch("summaries", count * groups.SUMMARY_FIELDS.value, torch.float32),
            self.gpu.scratch("listings", count * records.MAX_RANKS, torch.int32),
        )

    def accept(self, batch: Batch) -> None:
        state, capacity = batch.state, batch.state.capacity
        self._for_each_entry(
            spans.accept,
            state,
            *(state.step.data, state.requests.data, state.tokens, state.block_tables, state.trees.data),
            *(state.nodes.data, state.results.data, state.sampled.data, state.moves),
            *(batch.header.data, batch.spans.data, batch.choices.data),
            *(capacity.max_length, capacity.num_requests, capacity.max_blocks),
            GROUPS=capacity.num_groups,
            MAX_MOVES=capacity.max_num_tokens,
            MAX_DEPTH=capacity.max_depth,
            PAGE=capacity.block_size,
            NODES=state.max_nodes,
        )

    def _for_each_entry(self, kernel: Any, state: PersistentBatch, *arguments: Any, **constants: Any) -> None:
        programs = min(state.capacity.num_requests, PROGRAMS_PER_PROCESSOR * self.gpu.processors)
        self.gpu.launch(kernel, (programs,), *arguments, **constants, num_warps=1)


def _row_block(logits: Activations) -> dict[str, int]:
    block = min(4096, max(128, triton.next_power_of_2(logits.width)))
    return {"WIDTH": logits.width, "BLOCK": block, "num_warps": max(1, block // 256)}


def _searching(logits: Activations) -> dict[str, int]:
    """For the kernels that give a program to each row. A block holds the groups of the most logprobs."""
    padded = max(128, triton.next_power_of_2(logits.width))
    size = max(16, padded // _MOST_GROUPS)
    block = min(padded, size * triton.next_power_of_2(records.MAX_LOGPROBS))
    return {"WIDTH": logits.width, "SIZE": size, "GROUPS": padded // size, "BLOCK": block, "num_warps": 8}


def _summarizing(logits: Activations, num_rows: int) -> tuple[tuple[int, int], dict[str, int]]:
    constants = _searching(logits)
    block = min(_SUMMARIZED_AT_ONCE, constants["GROUPS"] * constants["SIZE"])
    return (triton.cdiv(logits.width, block), num_rows), constants | {"BLOCK": block, "num_warps": 4}
