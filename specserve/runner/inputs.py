"""A step as the tables that the device reads."""

from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from specserve.scheduler.output import SchedulerOutput
from specserve_kernels import records
from specserve_kernels.records import Records


@dataclass
class StepInputs:
    """The controller and the drafters fill in what concerns drafts."""

    header: Records
    entries: Records
    calibration: NDArray[np.float32] | None = None
    num_tokens: int = 0  # without drafts
    num_outputs: int = 0
    wants_logprobs: bool = False
    # Upper bounds, by which the host sizes its launches and its download.
    max_depth: int = 0
    max_nodes: int = 0  # of one tree
    # As in the header.
    num_drafting: int = 0
    max_draft_tokens: int = 0


def step_inputs(step: SchedulerOutput) -> StepInputs:
    header, entries = np.zeros(1, records.STEP), np.zeros(len(step.rows), records.ENTRY)
    header["num_entries"] = len(entries)
    entries["request"] = step.rows
    entries["num_tokens"] = step.num_tokens
    entries["first_output"] = step.first_outputs
    entries["num_evicted"] = step.num_evicted
    entries["limit"] = step.limits
    entries["capacity"] = step.capacities
    if step.has_constraints:
        entries["is_constrained"] = step.is_constrained
    entries["drafter_start"] = -1
    num_tokens = num_outputs = step.num_decodes
    for entry in range(step.num_decodes, len(entries)):
        start, count = int(step.positions[entry]), int(step.num_tokens[entry])
        num_tokens += count
        num_outputs += max(0, start + count - max(start, int(step.first_outputs[entry])))
    return StepInputs(header, entries, None, num_tokens, num_outputs, bool(np.count_nonzero(step.wants_logprobs)))
