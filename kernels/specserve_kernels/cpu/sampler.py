"""Hands draws and logprob questions to the native sampling ops."""

from array import array
from collections.abc import Sequence
from ctypes import addressof, c_char_p, c_float, c_int32, c_void_p, cast
from weakref import WeakKeyDictionary

from specserve_kernels.batch import Activations
from specserve_kernels.cpu import abi
from specserve_kernels.cpu.library import Library, Op
from specserve_kernels.operands import live_row
from specserve_kernels.sampling import (
    Choice,
    Draw,
    Question,
    SamplingRule,
    TokenHistory,
    TokenScore,
    check_mask,
    check_tokens,
)


def _row_address(logits: Activations, row: int) -> int:
    return logits.data.data_ptr() + live_row(logits, row) * logits.width * logits.data.element_size()


class _NativeRule:
    def __init__(self, rule: SamplingRule) -> None:
        self._arrays = rule.bias.tokens, rule.bias.values, array("i", rule.early_banned)
        self.history = TokenHistory()
        named = [*rule.bias.token_range, *rule.early_banned]
        self.token_range = (min(named), max(named)) if named else ()
        self.struct = abi.SamplingRule(
            rule.key,
            *(values.buffer_info()[0] for values in self._arrays),
            len(rule.bias),
            len(rule.early_banned),
            rule.banned_until,
            rule.prompt_length,
            min(rule.top_k, 2**31 - 1),
            rule.temperature,
            rule.top_p,
            rule.min_p,
            rule.repetition_penalty,
            rule.frequency_penalty,
            rule.presence_penalty,
        )


class Sampler:
    def __init__(self, library: Library) -> None:
        self._library = library
        self._rules: WeakKeyDictionary[SamplingRule, _NativeRule] = WeakKeyDictionary()

    def sample(self, logits: Activations, vocab: int, draws: Sequence[Draw]) -> list[Choice]:
        native = (abi.Draw * len(draws))()
        histories = []
        for entry, draw in zip(native, draws, strict=True):
            rule = self._rules.get(draw.rule) or self._rules.setdefault(draw.rule, _NativeRule(draw.rule))
            check_tokens(rule.token_range, vocab)
            entry.logits = _row_address(logits, draw.row)
            entry.rule = addressof(rule.struct)
            entry.position, entry.rank = draw.position, draw.rank
            if draw.allowed is not None:
                check_mask(draw.allowed, vocab)
                entry.allowed = cast(c_char_p(draw.allowed), c_void_p)
            if draw.rule.has_penalties:
                check_tokens([*draw.committed[-1:], *draw.drafted], vocab)
                histories.append(rule.history.of(draw.committed, vocab) + array("i", draw.drafted))
                entry.history = histories[-1].buffer_info()[0]
        self._library.run(Op("sample", abi.SampleOp(addressof(native), len(draws), vocab)))
        return [Choice(entry.token, entry.confidence) for entry in native]

    def score(self, logits: Activations, vocab: int, questions: Sequence[Question]) -> list[TokenScore]:
        check_tokens([question.token for question in questions], vocab)
        native = (abi.Score * len(questions))()
        tops = []
        for index, (row, token, num_top) in enumerate(questions):
            count = min(num_top, vocab)
            tokens, logprobs = (c_int32 * count)(), (c_float * count)()
            tops.append((tokens, logprobs))
            native[index] = abi.Score(_row_address(logits, row), addressof(tokens), addressof(logprobs), count, token)
        self._library.run(Op("score", abi.ScoreOp(addressof(native), len(questions), vocab, logits.width)))
        return [
            TokenScore(entry.token, entry.logprob, entry.rank, list(zip(*top, strict=True)))
            for entry, top in zip(native, tops, strict=True)
        ]
