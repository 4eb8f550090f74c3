"""A step, as the scheduler hands it to the runner and the drafters."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specserve.kv_cache.ops import BlockUpdates, CacheOp, Ints
from specserve.scheduler.sequence import Sequence
from specserve_kernels.sampling import SamplingRule

Flags = NDArray[np.bool_]


class NewRequest(NamedTuple):
    row: int
    tokens: list[int]
    num_computed: int
    rule: SamplingRule
    state_slot: int | None = None  # of the recurrent layers
    lora_slot: int = 0


class BatchUpdate(NamedTuple):
    """What has changed in the persistent batch and the KV cache since the last step."""

    new_requests: tuple[NewRequest, ...] = ()
    blocks: BlockUpdates | None = None
    cache_ops: tuple[CacheOp, ...] = ()


class SchedulerOutput(NamedTuple):
    """Each array has one entry for each scheduled request. The first `num_decodes` of them decode, and may draft.

    The arrays are read-only.
    """

    update: BatchUpdate
    num_decodes: int
    is_overlapped: bool  # whether the step before it is still in flight
    is_last_batch: bool  # whether no further request is expected before these end
    has_constraints: bool  # whether any entry has one
    sequences: tuple[Sequence, ...]  # for committing, and for what drafters and grammars read on the host

    rows: Ints
    arrivals: Ints  # they tell whether a row still has the same request
    lengths: Ints  # of the tokens that the host knows
    prompt_lengths: Ints
    is_in_flight: Flags
    positions: Ints  # of its first token; more by the drafts that a step in flight accepts
    num_tokens: Ints  # without drafts
    first_outputs: Ints
    max_computed: Ints  # before its reply ends
    limits: Ints  # the same, or before its next eviction
    capacities: Ints  # positions that its blocks cover, with the slots that are reserved for drafts
    num_evicted: Ints
    max_draft_tokens: Ints
    drafter_starts: Ints  # the first token that the draft model has not read; empty if it reads no prompts
    is_constrained: Flags
    wants_logprobs: Flags
    has_prediction: Flags
