"""Replies laid end to end, with a row for each token that the target has computed."""

from collections.abc import Sequence

import torch
from torch.nn import functional

from specserve.training.replies import Reply


class ReplyBatch:
    """A draft starts at a root: the row of the last token that is known. Its guess at depth d is for row root + d."""

    def __init__(self, replies: Sequence[Reply], device: torch.device) -> None:
        def joined(parts: list[torch.Tensor]) -> torch.Tensor:
            return torch.cat(parts).to(device)

        def after_prompt(reply: Reply, values: torch.Tensor) -> torch.Tensor:
            return functional.pad(values, (0, 0, reply.prompt_length - 1, 0))

        self.lengths = [len(reply.hidden) for reply in replies]
        self.tokens = joined([reply.tokens[:-1] for reply in replies]).long()
        self.next_tokens = joined([reply.tokens[1:] for reply in replies]).long()
        self.hidden = joined([reply.hidden for reply in replies]).float()
        # Of the token that follows the row. The prompt's rows have none.
        self.top_tokens = joined([after_prompt(reply, reply.top_tokens) for reply in replies]).long()
        self.top_logprobs = joined([after_prompt(reply, reply.top_logprobs.float()) for reply in replies])

        self.positions = joined([torch.arange(length) for length in self.lengths])
        self.num_later = joined([torch.arange(length).flip(0) for length in self.lengths])  # rows of the same reply
        self._replies = joined([torch.full((length,), number) for number, length in enumerate(self.lengths)])
        prompt_lengths = torch.tensor([reply.prompt_length for reply in replies], device=device)
        self.roots = (self.positions >= prompt_lengths[self._replies]).nonzero()[:, 0]

    def count_by_reply(self, rows: torch.Tensor) -> list[int]:
        return self._replies[rows].bincount(minlength=len(self.lengths)).tolist()
