"""The running requests as arrays, so that a step's work for each of them is array arithmetic."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from specserve.kv_cache.ops import Ints
from specserve.scheduler.sequence import Sequence


class RequestSettings(NamedTuple):
    """What does not change while these rows run. `SchedulerOutput` describes the fields."""

    sequences: tuple[Sequence, ...]
    rows: Ints
    arrivals: Ints
    prompt_lengths: Ints
    first_outputs: Ints
    max_computed: Ints
    max_draft_tokens: Ints
    is_constrained: NDArray[np.bool_]
    wants_logprobs: NDArray[np.bool_]
    has_prediction: NDArray[np.bool_]
    has_constraints: bool


class RunningRequests:
    """Each has a row here, in the block tables, and in the persistent batch.

    There is no prefill phase and no decode phase, only tokens known and tokens computed. Between steps,
    `num_computed < lengths`. A step in flight computes `num_in_flight` tokens, and also the drafts that it accepts.
    """

    def __init__(self, capacity: int) -> None:
        self.rows: Ints = np.zeros(0, np.int64)  # in order of admission
        self.version = 0  # it changes whenever `rows` does
        self.sequences = np.full(capacity, None, object)
        self.lengths, self.num_computed, self.num_in_flight = np.zeros((3, capacity), np.int64)
        # These stay as they are at admission.
        self.arrivals = np.full(capacity, -1, np.int64)
        self.prompt_lengths, self.admitted_lengths, self.max_computed = np.zeros((3, capacity), np.int64)
        self.first_outputs, self.max_draft_tokens = np.zeros((2, capacity), np.int64)
        self.priorities, self.size_classes, self.calls = np.zeros((3, capacity), np.int64)
        self.is_constrained, self.wants_logprobs, self.has_prediction = np.zeros((3, capacity), np.bool_)
        self._settings: tuple[tuple[int, bytes], RequestSettings] | None = None
        self._free_rows = list(reversed(range(capacity)))

    def __len__(self) -> int:
        return len(self.rows)

    def all(self) -> list[Sequence]:
        return list(self.sequences[self.rows])

    def add(self, sequence: Sequence, max_draft_tokens: int) -> int:
        sequence.row = row = self._free_rows.pop()
        self.rows = np.append(self.rows, row)
        self.version += 1
        self.sequences[row] = sequence
        self.arrivals[row] = sequence.arrival
        self.lengths[row] = self.admitted_lengths[row] = len(sequence.tokens)
        self.num_computed[row] = self.num_in_flight[row] = 0
        self.prompt_lengths[row] = sequence.prompt_length
        self.max_computed[row] = sequence.max_computed
        self.first_outputs[row] = sequence.first_output
        own_cap = sequence.max_draft_tokens
        self.max_draft_tokens[row] = max_draft_tokens if own_cap is None else min(own_cap, max_draft_tokens)
        self.priorities[row] = sequence.priority
        self.size_classes[row] = sequence.size_class
        self.calls[row] = id(sequence.call)
        self.is_constrained[row] = sequence.constraint is not None
        self.wants_logprobs[row] = sequence.is_scoring or sequence.rule.num_logprobs is not None
        self.has_prediction[row] = sequence.prediction is not None
        return row

    def remove(self, row: int) -> None:
        self.sequences[row].row = None
        self.sequences[row], self.arrivals[row] = None, -1
        self.rows = self.rows[self.rows != row]
        self.version += 1
        self._settings = None  # or it would keep the sequence
        self._free_rows.append(row)

    def settings(self, rows: Ints) -> RequestSettings:
        """Most steps have the rows of the last, and so share its arrays."""
        key = self.version, rows.tobytes()
        if self._settings is None or self._settings[0] != key:
            arrays = {name: getattr(self, name)[rows] for name in RequestSettings._fields[2:-1]}
            arrays["rows"] = rows.copy()
            for array in arrays.values():
                array.setflags(write=False)
            has_constraints = bool(arrays["is_constrained"].any())
            self._settings = (
                key,
                RequestSettings(tuple(self.sequences[rows]), **arrays, has_constraints=has_constraints),
            )
        return self._settings[1]

    def newest_of_lowest_priority(self) -> int:
        newest_first = self.rows[::-1]
        return int(newest_first[self.priorities[newest_first].argmax()])

    def positions(self, rows: Ints) -> Ints:
        """Where each row's next step starts. It starts later by as many drafts as a step in flight accepts."""
        return self.num_computed[rows] + self.num_in_flight[rows]

    def position(self, row: int) -> int:
        return self.num_computed.item(row) + self.num_in_flight.item(row)

    def is_decoding(self, rows: Ints) -> NDArray[np.bool_]:
        """Whether only the newest token of its reply is left to compute."""
        return self.positions(rows) >= np.maximum(self.lengths[rows] - 1, self.prompt_lengths[rows])

    def num_generated(self, rows: Ints) -> Ints:
        return self.lengths[rows] - self.prompt_lengths[rows]
