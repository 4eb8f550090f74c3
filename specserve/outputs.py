"""What `LLM` returns, under vLLM's names."""

from dataclasses import dataclass


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None  # for each token: itself first, then the most likely ones
    finish_reason: str | None  # "stop" or "length"; "error" if no token could follow, and then stop_reason says why
    stop_reason: int | str | None  # the stop string or stop token id; None for the model's own end

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None  # None if it was given as token ids
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None  # None for the first token
    outputs: list[CompletionOutput]
    num_cached_tokens: int
    finished: bool = True
