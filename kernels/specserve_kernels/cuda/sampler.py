"""Hands draws and logprob questions to the sampling kernels, without waiting for their answers.

Chosen tokens stay in a ring on the GPU. The promise of the token at place `p` is the number `-1 - p`.
"""

import math
import struct
from array import array
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from weakref import WeakKeyDictionary

import numpy as np
import torch
import triton

from specserve_kernels import noise
from specserve_kernels.batch import Activations
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import sampling as sampling_code
from specserve_kernels.operands import live_row
from specserve_kernels.sampling import (
    Choice,
    Draw,
    LogitBias,
    Question,
    Sampled,
    SamplingRule,
    TokenHistory,
    TokenScore,
    check_mask,
    check_tokens,
)

MAX_NUM_TOKENS = 1 << 16
# Two steps are in flight at most. In each the target draws once for a row, and a drafter up to three times.
_RING = 8 * MAX_NUM_TOKENS
_LARGEST = torch.finfo(torch.float32).max
_DRAW, _EDIT = struct.Struct("ifIIfifii"), struct.Struct("8i3f3i")


class Sampler:
    def __init__(self, gpu: CudaDevice) -> None:
        self._gpu = gpu
        self.choices = gpu.zeros(_RING, 2)  # [places, (token, the bits of its confidence)]
        self._on_host = gpu.pinned(torch.zeros(_RING, 2, dtype=torch.int32))
        self._tokens, self._confidences = self._on_host.numpy()[:, 0], self._on_host.view(torch.float32).numpy()[:, 1]
        self._next_place = 0
        self._histories: WeakKeyDictionary[SamplingRule, TokenHistory] = WeakKeyDictionary()

    def resolve(self, tokens: Sequence[int]) -> list[int]:
        return [token if token >= 0 else int(self._tokens[-1 - token]) for token in tokens]

    def start_sampling(self, logits: Activations, vocab: int, draws: Sequence[Draw]) -> Sampled:
        if not draws:
            return Sampled([], list)
        gpu, first = self._gpu, self._next_place if self._next_place + len(draws) <= _RING else 0
        places = slice(first, first + len(draws))
        self._next_place = places.stop
        table, edited = bytearray(), list[Draw]()
        for draw in draws:
            rule = draw.rule
            row = unedited = live_row(logits, draw.row)
            if rule.bias or rule.has_penalties or draw.position < rule.banned_until or draw.allowed is not None:
                edited.append(draw)
                row = -len(edited)
            if rule.temperature == 0:
                table += _DRAW.pack(row, 0, 0, 0, 0, 0, 0, draw.rank, unedited)
                continue
            gap = min(abs(rule.temperature * math.log(rule.min_p)), _LARGEST) if rule.min_p else _LARGEST
            top_k, sharpness = rule.top_k if rule.top_k < vocab else 0, max(1 / rule.temperature, 1e-30)
            seeds = noise.seeds(rule.key, draw.position)
            table += _DRAW.pack(row, sharpness, *seeds, gap, top_k, rule.top_p, draw.rank, unedited)
        adjusted = self._adjust(logits, vocab, edited) if edited else logits.data
        arguments = (self._send(table), logits.data, adjusted, self.choices, first, vocab)
        gpu.launch(sampling_code.choose, (len(draws),), *arguments, **_row_block(logits))
        wait = gpu.fetch(self.choices[places], self._on_host[places])

        def choices() -> list[Choice]:
            wait()
            return list(map(Choice, self._tokens[places].tolist(), self._confidences[places].tolist()))

        return Sampled(list(range(-1 - places.start, -1 - places.stop, -1)), choices)

    def _adjust(self, logits: Activations, vocab: int, draws: list[Draw]) -> torch.Tensor:
        gpu, table, lists = self._gpu, bytearray(), array("i", [0])

        def listed(values: "Sequence[int]") -> int:
            lists.extend(values)
            return len(lists) - len(values)

        shared: dict[tuple[SamplingRule, int], tuple[int, int, int]] = {}  # by the rows of one sequence
        biases: dict[LogitBias, int] = {}
        for draw in draws:
            rule, key = draw.rule, (draw.rule, id(draw.committed))
            if key not in shared:
                check_tokens([*rule.bias.token_range, *rule.early_banned], vocab)
                if rule.bias not in biases:
                    biases[rule.bias] = listed(rule.bias.tokens + array("i", rule.bias.values.tobytes()))
                history = self._histories.setdefault(rule, TokenHistory())
                committed = history.of(draw.committed, vocab) if rule.has_penalties else ()
                shared[key] = biases[rule.bias], listed(committed), listed(rule.early_banned)
            bias_list, committed_list, ban_list = shared[key]
            check_tokens([token for token in draw.drafted if token >= 0], vocab)
            if draw.allowed is not None:
                check_mask(draw.allowed, vocab)
            table += _EDIT.pack(
                *(draw.row, bias_list, len(rule.bias), committed_list, len(draw.committed), listed(draw.drafted)),
                *(draw.position * rule.has_penalties, rule.prompt_length),
                *(min(rule.repetition_penalty, _LARGEST), rule.frequency_penalty, rule.presence_penalty),
                *(ban_list, len(rule.early_banned) * (draw.position < rule.banned_until)),
                0 if draw.allowed is None else listed(array("i", draw.allowed)),
            )
        size = max(len(draws), len(logits.data)) * logits.width
        adjusted, marks = gpu.scratch("logits", size, torch.float32), gpu.scratch("marks", size, torch.int32)
        arguments = (self._send(table), self._send(lists), self.choices, logits.data, adjusted, marks, vocab)
        gpu.launch(sampling_code.adjust, (len(draws),), *arguments, **_row_block(logits))
        return adjusted

    def start_scoring(
        self, logits: Activations, vocab: int, questions: Sequence[Question]
    ) -> Callable[[], list[TokenScore]]:
        if not questions:
            return list
        check_tokens([question.token for question in questions if question.token >= 0], vocab)
        gpu, table = self._gpu, array("i")
        starts = list(accumulate((3 + 2 * min(question.num_top, vocab) for question in questions), initial=0))
        for (row, token, num_top), start in zip(questions, starts, strict=False):
            table.extend((live_row(logits, row), token, min(num_top, vocab), start))
        answers = torch.empty(starts[-1], dtype=torch.int32, device=gpu.device)
        arguments = (self._send(table), self.choices, logits.data, answers, vocab)
        gpu.launch(sampling_code.score, (len(questions),), *arguments, **_row_block(logits))
        on_host = gpu.pinned(torch.empty(len(answers), dtype=torch.int32))
        wait = gpu.fetch(answers, on_host)

        def scores() -> list[TokenScore]:
            wait()
            numbers, floats, read = on_host.tolist(), on_host.view(torch.float32).tolist(), []
            for start, end in pairwise(starts):
                (token, logprob), *top = zip(numbers[start + 1 : end : 2], floats[start + 2 : end : 2], strict=True)
                read.append(TokenScore(token, logprob, numbers[start], top))
            return read

        return scores

    def _send(self, table: "bytearray | array[int]") -> torch.Tensor:
        return self._gpu.send(np.frombuffer(table, dtype=np.int32))


def _row_block(logits: Activations) -> dict[str, int]:
    block = min(4096, max(128, triton.next_power_of_2(logits.width)))
    return {"WIDTH": logits.width, "BLOCK": block, "num_warps": max(1, block // 256)}
