"""How a request samples, and what it learns of logprobs. Plain data, with no tensors."""

from array import array
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple


def check_tokens(tokens: Sequence[int], vocab: int) -> None:
    if tokens and not 0 <= min(tokens) <= max(tokens) < vocab:
        raise ValueError(f"token ids must lie in [0, {vocab}), got {min(tokens)} to {max(tokens)}")


def mask_size(vocab: int) -> int:
    return -(-vocab // 32) * 4


class LogitBias:
    """In the arrays that kernels read. All sequences of a call share one, since it may name a whole vocabulary."""

    def __init__(self, values: Mapping[int, float]) -> None:
        self.tokens, self.values = array("i", values), array("f", values.values())
        self.token_range = (min(values), max(values)) if values else ()

    def __len__(self) -> int:
        return len(self.tokens)


NO_BIAS = LogitBias({})


@dataclass(frozen=True, eq=False)
class SamplingRule:
    """How one sequence turns logits into a token.

    In order: bias, the repetition penalty (over prompt and reply), the frequency and presence penalties (over
    the reply), the early ban, a grammar's mask, temperature, min-p, top-k, top-p. Tokens that tie at a cut-off all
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
    end_tokens: Sequence[int] = ()  # that no draft should hold
    num_logprobs: int | None = None  # top tokens to list with each sampled token; None for no logprobs
    num_prompt_logprobs: int = 0  # the same for each prompt token that has an output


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
