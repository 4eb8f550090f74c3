"""The running requests as the device holds them. Each has one row, and the host sends only what changes."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from numpy.typing import NDArray

from specserve_kernels import records
from specserve_kernels.buffers import Table, words_of
from specserve_kernels.records import Records
from specserve_kernels.sampling import LogitBias, SamplingRule, check_tokens, mask_size

if TYPE_CHECKING:
    from specserve_kernels.ops import Backend

Ints = NDArray[np.int64]

_MAX_NODES = 256
_LARGEST = float(np.finfo(np.float32).max)


class Capacity(NamedTuple):
    num_requests: int
    max_length: int
    max_num_tokens: int  # in one step
    vocab: int  # tokens that may be sampled
    block_size: int
    max_blocks: int  # of one request in one KV cache group
    num_groups: int = 1
    max_depth: int = 0  # of a draft tree
    num_drafters: int = 0


class PersistentBatch:
    """It also holds the tables of the step that is running, in which each scheduled request is an entry."""

    def __init__(self, backend: "Backend", capacity: Capacity) -> None:
        self.backend, self.capacity = backend, capacity
        self.rules: dict[int, SamplingRule] = {}
        self._token_lists: dict[int, list[torch.Tensor]] = {}  # that a row points to
        self._biases: WeakKeyDictionary[LogitBias, torch.Tensor] = WeakKeyDictionary()
        self._addresses: list[Ints] = []
        self._values: list[NDArray[np.int32]] = []

        # One allocation, so that all changes are one scatter. A request at its longest still samples one token.
        rows = capacity.num_requests
        sizes = [rows * words_of(records.REQUEST), rows * (capacity.max_length + 1), rows, rows]
        self._memory = backend.words(sum(sizes) + capacity.num_groups * rows * capacity.max_blocks)
        self._first_token, self._first_state_slot, self._first_lora_slot, self._first_block = accumulate(sizes)
        self.requests = Table(self._memory[: self._first_token], records.REQUEST, rows)
        self.tokens = self._memory[self._first_token : self._first_state_slot].view(rows, -1)
        self.state_slots = self._memory[self._first_state_slot : self._first_lora_slot]  # of recurrent layers
        self.lora_slots = self._memory[self._first_lora_slot : self._first_block]
        self.block_tables = self._memory[self._first_block :].view(capacity.num_groups, rows, -1)

        # Another allocation, so that a step is one upload.
        sizes = [words_of(records.STEP), capacity.num_drafters * records.CELLS_PER_DRAFTER]
        self._step_memory = backend.words(sum(sizes) + rows * words_of(records.ENTRY))
        self.step = Table(self._step_memory[: sizes[0]], records.STEP, 1)
        self.calibration = self._step_memory[sizes[0] : sum(sizes)].view(torch.float32)
        self.entries = Table(self._step_memory[sum(sizes) :], records.ENTRY, rows)

        # Room for the guesses that are only recorded, beside those that are verified.
        self.max_nodes = min(_MAX_NODES, max(32, 1 << (8 * capacity.max_depth - 1).bit_length()))
        drafting = rows if capacity.max_depth else 1
        self.offers = backend.table(records.OFFER, drafting * records.MAX_OFFERS)
        self.trees = backend.table(records.TREE, drafting)
        self.nodes = backend.table(records.NODE, drafting, self.max_nodes)

        self.mask_words = mask_size(capacity.vocab) // 4
        max_masks = min(capacity.max_num_tokens, rows + records.MAX_DRAFT_MASKS) + rows
        self._mask_memory = backend.words(rows + max_masks * self.mask_words)
        self.first_masks, self.masks = self._mask_memory[:rows], self._mask_memory[rows:].view(max_masks, -1)

        self.results = backend.table(records.RESULT, rows)
        self.sampled = backend.table(records.SAMPLED, rows, capacity.max_depth + 1)
        # For each KV cache group, the slots of accepted nodes and where they belong, each list after its count.
        self.moves = backend.words(capacity.num_groups * 2 * (1 + capacity.max_num_tokens))
        self.moves = self.moves.view(capacity.num_groups, 2, -1)

    def add_request(self, row: int, tokens: Sequence[int], num_computed: int, rule: SamplingRule) -> None:
        """Like the other changes, it takes effect at `flush`."""
        check_tokens([*rule.bias.token_range, *rule.early_banned], self.capacity.vocab)
        self.rules[row], self._token_lists[row] = rule, []
        self._write_run(row * words_of(records.REQUEST), self._request_record(row, num_computed, rule).view(np.int32))
        self.set_tokens(row, 0, tokens)

    def copy_requests(self, other: "PersistentBatch") -> None:
        """Takes all rows of a batch whose capacity differs at most in its drafters."""
        self._memory.copy_(other._memory)
        self.rules, self._token_lists, self._biases = other.rules, other._token_lists, other._biases

    def set_tokens(self, row: int, start: int, tokens: Sequence[int]) -> None:
        width = self.tokens.shape[1]
        if not 0 <= start <= start + len(tokens) < width:
            raise ValueError(f"{len(tokens)} tokens from position {start} on do not fit in {width - 1}")
        self._write_run(self._first_token + row * width + start, np.array(tokens, np.int32))

    def set_state_slot(self, row: int, slot: int) -> None:
        self._write_run(self._first_state_slot + row, np.array([slot], np.int32))

    def set_lora_slot(self, row: int, slot: int) -> None:
        self._write_run(self._first_lora_slot + row, np.array([slot], np.int32))

    def set_block_table(self, group: int, row: int, blocks: Sequence[int]) -> None:
        if len(blocks) > self.capacity.max_blocks:
            raise ValueError(f"{len(blocks)} blocks do not fit in a table of {self.capacity.max_blocks}")
        first = (group * self.capacity.num_requests + row) * self.capacity.max_blocks
        self._write_run(self._first_block + first, np.array(blocks, np.int32))

    def set_blocks(self, groups: Ints, rows: Ints, columns: Ints, blocks: Ints) -> None:
        tables = groups * self.capacity.num_requests + rows
        self._addresses.append(self._first_block + tables * self.capacity.max_blocks + columns)
        self._values.append(blocks.astype(np.int32))

    def flush(self) -> None:
        """No word may have been given two different values since the last flush."""
        if self._values:
            self.backend.scatter(self._memory, np.concatenate(self._addresses), np.concatenate(self._values))
            self._addresses, self._values = [], []

    def load_step(self, step: Records, entries: Records, calibration: NDArray[np.float32] | None = None) -> None:
        calibration = np.ones(len(self.calibration), np.float32) if calibration is None else calibration
        words = np.concatenate([step.view(np.int32), calibration.view(np.int32), entries.view(np.int32)])
        self.backend.upload(words, self._step_memory)

    def load_offers(self, offers: Records) -> None:
        self.backend.upload(offers.view(np.int32), self.offers.data.view(-1))

    def load_masks(self, first_masks: Ints, masks: Sequence[bytes]) -> None:
        """A constrained entry has its root's mask at `first_masks`, and after it one for each node of the pass.

        A mask has a bit for each token, the lowest first.
        """
        firsts = np.zeros(self.capacity.num_requests, np.int32)
        firsts[: len(first_masks)] = first_masks
        words = np.frombuffer(bytearray().join([firsts.tobytes(), *masks]), np.int32)
        if len(words) != len(firsts) + len(masks) * self.mask_words or len(masks) > len(self.masks):
            raise ValueError(f"a step takes at most {len(self.masks)} masks of {4 * self.mask_words} bytes each")
        self.backend.upload(words, self._mask_memory)

    def _write_run(self, first: int, values: NDArray[np.int32]) -> None:
        self._addresses.append(np.arange(first, first + len(values)))
        self._values.append(values)

    def _request_record(self, row: int, num_computed: int, rule: SamplingRule) -> Records:
        is_noisy, bans = rule.temperature > 0, rule.early_banned if rule.banned_until else ()
        min_p_gap = abs(rule.temperature * math.log(rule.min_p)) if is_noisy and rule.min_p else _LARGEST
        end_tokens = [*rule.end_tokens, *[-1] * records.MAX_END_TOKENS][: records.MAX_END_TOKENS]
        if rule.bias and rule.bias not in self._biases:
            words = np.concatenate([np.array(rule.bias.tokens), np.array(rule.bias.values).view(np.int32)])
            self._biases[rule.bias] = self.backend.upload(words)
        fields = {
            "key": rule.key,
            "biases": self._hold(row, self._biases[rule.bias]) if rule.bias else 0,
            "early_banned": self._hold(row, self.backend.upload(np.array(bans, np.int32))) if bans else 0,
            "num_computed": num_computed,
            "prompt_length": rule.prompt_length,
            "num_biases": len(rule.bias),
            "num_early_banned": len(bans),
            "banned_until": rule.banned_until,
            "top_k": min(rule.top_k, 2**31 - 1),
            "temperature": min(rule.temperature, _LARGEST),
            "top_p": rule.top_p,
            "min_p": rule.min_p,
            "inverse_temperature": max(1 / rule.temperature, 1e-30) if is_noisy else 0,
            "min_p_gap": min(min_p_gap, _LARGEST),
            "repetition_penalty": min(rule.repetition_penalty, _LARGEST),
            "frequency_penalty": rule.frequency_penalty,
            "presence_penalty": rule.presence_penalty,
            "num_logprobs": -1 if rule.num_logprobs is None else rule.num_logprobs,
            "num_prompt_logprobs": rule.num_prompt_logprobs,
            "end_tokens": end_tokens,
        }
        return np.array([tuple(fields[name] for name in records.REQUEST.names or ())], records.REQUEST)

    def _hold(self, row: int, tokens: torch.Tensor) -> int:
        self._token_lists[row].append(tokens)
        return tokens.data_ptr()
