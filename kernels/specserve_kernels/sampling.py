"""What the sampling ops take and return. Plain data, with no tensors.

A backend that queues its work names a token that it has yet to choose by a *promise*, a negative number. Its ops take
a promise wherever they take a token, so the host can queue the next step without waiting.
"""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

NAN_CONFIDENCE = -1.0  # the kernels report this for a row that holds a NaN


def is_promise(token: int) -> bool:
    return token < 0


def check_tokens(tokens: Sequence[int], vocab: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab:
        raise ValueError(f"token ids must lie in [0, {vocab}), got {min(tokens)} to {max(tokens)}")


def mask_size(vocab: int) -> int:
    return -(-vocab // 32) * 4


def check_mask(allowed: bytes, vocab: int) -> None:
    if len(allowed) != mask_size(vocab):
        raise ValueError(f"a mask of {vocab} tokens has {mask_size(vocab)} bytes, got {len(allowed)}")


class LogitBias:
    """In the arrays that kernels read. All sequences of a call share one, since it may name a whole vocabulary."""

    def __init__(self, values: Mapping[int, float]) -> None:
        self.tokens, self.values = array("i", values), array("f", values.values())
        self.token_range = (min(values), max(values)) if values else ()

    def __len__(self) -> int:
        return len(self.tokens)


NO_BIAS = LogitBias({})


class TokenHistory:
    """A sequence's tokens as an array, which follows it without converting them all for every draw."""

    def __init__(self) -> None:
        self._source: Sequence[int] = ()
        self._settled = array("i")

    def of(self, committed: Sequence[int], vocab: int) -> "array[int]":
        if committed is not self._source:
            self._source, self._settled = committed, array("i")
        new = committed[len(self._settled) :]
        settled = new[:-1]  # the last may be a promise
        check_tokens(settled, vocab)
        check_tokens([token for token in new[-1:] if not is_promise(token)], vocab)
        self._settled.extend(settled)
        return self._settled + array("i", new[-1:])


@dataclass(frozen=True, eq=False)
class SamplingRule:
    """How one sequence turns logits into a token.

    In order: bias, the repetition penalty (over prompt and reply), the frequency and presence penalties (over
    the reply), the early ban, a draw's mask, temperature, min-p, top-k, top-p. Tokens that tie at a cut-off all
    stay. The winner is the argmax of score + noise, with no noise at temperature 0; ties go to the lowest id.
    """

    key: int = 0  # 64 bits; selects the noise
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    prompt_length: int = 0
    bias: LogitBias = NO_BIAS
    early_banned: Sequence[int] = ()  # cannot be chosen before position `banned_until`
    banned_until: int = 0

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.frequency_penalty, self.presence_penalty) != (1, 0, 0)


class Draw(NamedTuple):
    """Asks for the token that follows `committed` and then `drafted`, from one row of logits."""

    row: int
    rule: SamplingRule
    committed: Sequence[int]
    drafted: Sequence[int] = ()
    rank: int = 0  # 1 asks for the runner-up, which a drafter offers as a second guess. Top-p may not rule it out.
    allowed: bytes | None = None  # a bit for each token, the lowest first, in whole words of 32

    @property
    def position(self) -> int:
        return len(self.committed) + len(self.drafted)


class Choice(NamedTuple):
    token: int
    confidence: float  # the token's share of the softmax over the noisy scores; with top-p, it may be less

    @property
    def has_nan(self) -> bool:
        """Whether the row held a NaN. The token is then a valid id, and means nothing."""
        return self.confidence == NAN_CONFIDENCE


class Sampled(NamedTuple):
    tokens: list[int]  # or promises of them
    wait: Callable[[], list[Choice]]


class Question(NamedTuple):
    """Asks one row of logits for a token's logprob, and for the most likely tokens."""

    row: int
    token: int
    num_top: int


class TokenScore(NamedTuple):
    """Logprobs of the model itself, before any bias, penalty or temperature."""

    token: int
    logprob: float  # NaN if the row holds a NaN
    rank: int  # from 1; among equals, the lower id comes first
    top: list[tuple[int, float]]  # (token, logprob), most likely first

    def ranked(self) -> list[tuple[int, float, int]]:
        """(token, logprob, rank) of the token itself, then of the most likely others."""
        others = [(token, logprob, rank) for rank, (token, logprob) in enumerate(self.top, 1) if token != self.token]
        return [(self.token, self.logprob, self.rank), *others]
