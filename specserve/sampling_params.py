"""A request's sampling settings, under vLLM's names, and their limits."""

import reprlib
from dataclasses import dataclass, field
from numbers import Integral, Real

from specserve.errors import RequestError
from specserve.structured_outputs import StructuredOutputsParams

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 32
MAX_STOP_LENGTH = 256
MAX_STOP_TOKENS = 1024
MAX_BAD_WORDS = 1024
# Of a request to the server. In Python, these two have no limit.
MAX_ALLOWED_TOKENS = 300_000  # more than any published vocabulary
MAX_BIASED_TOKENS = 1 << 17

_RANGES: dict[str, tuple[type, float, float]] = {
    "n": (Integral, 1, MAX_CHOICES),
    "temperature": (Real, 0, 1e6),
    "top_p": (Real, 0, 1),
    "top_k": (Integral, -1, 2**63),
    "min_p": (Real, 0, 1),
    "seed": (Integral, -(2**63), 2**64 - 1),
    "presence_penalty": (Real, -2, 2),
    "frequency_penalty": (Real, -2, 2),
    "repetition_penalty": (Real, 1e-6, 1e6),
    "max_tokens": (Integral, 0, 2**63),
    "min_tokens": (Integral, 0, 2**63),
    "logprobs": (Integral, 0, MAX_LOGPROBS),
    "prompt_logprobs": (Integral, 0, MAX_LOGPROBS),
    "max_spec_tokens": (Integral, 0, 2**63),
    "thinking_token_budget": (Integral, -1, 2**63),
}
_OPTIONAL = ("seed", "max_tokens", "logprobs", "prompt_logprobs", "max_spec_tokens", "thinking_token_budget")


def check_number(name: str, value: object, kind: type, low: float, high: float) -> None:
    if isinstance(value, bool) or not isinstance(value, kind) or not low <= value <= high:  # type: ignore[operator]
        noun = "an integer" if kind is Integral else "a number"
        raise RequestError(f"{name} must be {noun} from {low} to {high}, got {reprlib.repr(value)}", name)


@dataclass(kw_only=True)
class SamplingParams:
    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 or -1 for all
    min_p: float = 0.0
    seed: int | None = None  # None or -1 for a random one
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    max_tokens: int | None = 16  # None for the rest of the context; 0 only scores the prompt
    min_tokens: int = 0
    stop: str | list[str] | None = field(default_factory=list)
    stop_token_ids: list[int] | None = field(default_factory=list)
    ignore_eos: bool = False
    logprobs: int | None = None  # how many of the most likely tokens to report beside each chosen one
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    thinking_token_budget: int | None = None  # the most tokens of reasoning; None or -1 for no limit
    # These two change only the speed.
    max_spec_tokens: int | None = None  # drafted tokens in a step; 0 turns speculation off
    prediction: str | None = None  # text that the reply is likely to repeat, but for some edits

    def __post_init__(self) -> None:
        for name, limits in _RANGES.items():
            if getattr(self, name) is not None or name not in _OPTIONAL:
                check_number(name, getattr(self, name), *limits)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) exceeds max_tokens ({self.max_tokens})", "min_tokens")

        if not isinstance(self.prediction, str | None):
            raise RequestError(f"prediction must be text, got {reprlib.repr(self.prediction)}", "prediction")

        self.stop = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if len(self.stop) > MAX_STOP_STRINGS:
            raise RequestError(f"stop takes at most {MAX_STOP_STRINGS} strings, got {len(self.stop)}", "stop")
        if not all(isinstance(text, str) and 0 < len(text) <= MAX_STOP_LENGTH for text in self.stop):
            raise RequestError(f"each stop must be a string of 1 to {MAX_STOP_LENGTH} characters", "stop")
        if self.stop and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")

        self.stop_token_ids = list(self.stop_token_ids or ())
        if len(self.stop_token_ids) > MAX_STOP_TOKENS:
            raise RequestError(f"stop_token_ids takes at most {MAX_STOP_TOKENS} ids", "stop_token_ids")

        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError("structured_outputs must be a StructuredOutputsParams", "structured_outputs")
        if self.allowed_token_ids is not None and len(self.allowed_token_ids) == 0:
            raise RequestError("allowed_token_ids must not be empty", "allowed_token_ids")
        words = self.bad_words or []
        if isinstance(words, str) or len(words) > MAX_BAD_WORDS:
            raise RequestError(f"bad_words is a list of at most {MAX_BAD_WORDS} strings", "bad_words")
        if not all(isinstance(word, str) and word.strip() and len(word) <= MAX_STOP_LENGTH for word in words):
            raise RequestError(f"each of bad_words must be a word of 1 to {MAX_STOP_LENGTH} characters", "bad_words")

        if self.logit_bias:
            for bias in self.logit_bias.values():
                check_number("logit_bias", bias, Real, -100, 100)
            try:
                self.logit_bias = {int(token): float(bias) for token, bias in self.logit_bias.items()}
            except (TypeError, ValueError):
                raise RequestError("the keys of logit_bias must be token ids", "logit_bias") from None
