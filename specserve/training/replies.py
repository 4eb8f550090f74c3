"""The target's replies, with all that a drafter learns from, and how they are kept on disk."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

import torch


@dataclass(frozen=True)
class Reply:
    tokens: torch.Tensor  # int32: the prompt, then the reply
    top_tokens: torch.Tensor  # [reply tokens, k], int32: the target's likeliest at the place of each
    top_logprobs: torch.Tensor  # the same, FP16
    hidden: torch.Tensor  # [tokens - 1, auxiliary layers * hidden size], BF16: the last token is never computed

    @property
    def num_generated(self) -> int:
        return len(self.top_tokens)

    @property
    def prompt_length(self) -> int:
        return len(self.tokens) - self.num_generated

    @property
    def nbytes(self) -> int:
        return sum(tensor.nbytes for tensor in vars(self).values())


def join_replies(replies: Sequence[Reply]) -> dict[str, torch.Tensor]:
    tensors = {name: torch.cat([getattr(reply, name) for reply in replies]) for name in vars(replies[0])}
    return tensors | {"lengths": torch.tensor([[len(reply.tokens), reply.num_generated] for reply in replies])}


def split_replies(tensors: Mapping[str, torch.Tensor]) -> list[Reply]:
    """They are views, so the hidden states stay in their file until they are read."""
    lengths, generated = tensors["lengths"].T.tolist()

    def split(name: str, sizes: list[int]) -> list[torch.Tensor]:
        return [tensors[name][end - size : end] for size, end in zip(sizes, accumulate(sizes), strict=True)]

    tops = split("top_tokens", generated), split("top_logprobs", generated)
    return [*map(Reply, split("tokens", lengths), *tops, split("hidden", [length - 1 for length in lengths]))]


def token_masses(replies: Sequence[Reply], vocab: int) -> torch.Tensor:
    """How often the target would write each token, by its own probabilities."""
    masses = torch.zeros(vocab)
    for reply in replies:
        masses.index_add_(0, reply.top_tokens.flatten(), reply.top_logprobs.flatten().float().exp())
    return masses
