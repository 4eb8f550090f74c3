"""What a drafter is trained towards: the target's distribution over its likeliest tokens."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from specserve.models.loaded import LoadedModel
from specserve.training.sources import dense_matrix
from specserve_kernels.reference.backend import DensePart

_SAMPLED_TOKENS = 2048
_CROSS_ENTROPY_WEIGHT, _LEAST_OVERLAP = 0.3, 0.01
_LEAST_PROBABILITY = 0.01  # of a token that must take part in its batch's softmax


class OutputHead:
    """A drafter's output layer. It is not trained, so a step needs the logits of only a sample of its tokens."""

    def __init__(self, model: LoadedModel, masses: torch.Tensor) -> None:
        """`masses` say how often the target writes each of its tokens."""
        head, device = model.decoder.head, model.backend.device
        self._matrix, self._cap = dense_matrix(head.weight)[: len(masses)].detach(), model.model_config.logit_cap
        self._tokens = torch.arange(len(self._matrix), device=device) if head.tokens is None else head.tokens.long()
        self._outputs = torch.full((len(masses),), -1, device=device)  # of each of the target's tokens
        self._outputs[self._tokens] = torch.arange(len(self._tokens), device=device)
        weights = (masses.to(device)[self._tokens] + 0.1) ** 0.75
        self._chances = torch.ones_like(weights)
        if len(weights) > _SAMPLED_TOKENS:
            self._chances = (_SAMPLED_TOKENS * weights / weights.sum()).clamp(max=1)

    def guesses(self, normed: torch.Tensor) -> torch.Tensor:
        """The likeliest token for each row, of all that it has."""
        return self._tokens[DensePart(self._matrix).times(normed).argmax(dim=1)]

    def sample(self, top_tokens: torch.Tensor, top_logprobs: torch.Tensor, temperature: float) -> "SampledHead":
        """The tokens that the target finds likely in a batch, and a sample that stands for all the others.

        Both distributions are compared at the `temperature`, which leaves the drafter's own calibrated.
        """
        likely = self._outputs[top_tokens[(top_logprobs / temperature).softmax(dim=1) >= _LEAST_PROBABILITY]]
        chances = self._chances.index_fill(0, likely[likely >= 0], 1)
        chosen = (torch.rand_like(chances) < chances).nonzero()[:, 0]
        columns = torch.full_like(self._outputs, -1)
        columns[self._tokens[chosen]] = torch.arange(len(chosen), device=chosen.device)
        return SampledHead(self._matrix[chosen].float(), -chances[chosen].log(), columns, self._cap, temperature)


@dataclass(frozen=True)
class SampledHead:
    matrix: torch.Tensor
    log_weights: torch.Tensor  # of each output: for how many tokens it stands
    columns: torch.Tensor  # the output of each of the target's tokens, or -1
    cap: float | None
    temperature: float

    def losses(
        self, normed: torch.Tensor, top_tokens: torch.Tensor, top_logprobs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row, its loss, and whether its likeliest token is the target's.

        A sampled guess is accepted about as often as the two distributions overlap, so that is what counts. But where
        they hardly overlap it has no gradient. The cross-entropy has.
        """
        logits = functional.linear(normed, self.matrix).float()
        if self.cap:
            logits = self.cap * torch.tanh(logits / self.cap)
        columns = self.columns[top_tokens]
        is_right = logits.argmax(dim=1) == columns[:, 0]
        logprobs = self.log_weights.add(logits, alpha=1 / self.temperature).log_softmax(dim=1)
        wanted = (top_logprobs / self.temperature).softmax(dim=1) * (columns >= 0)
        own = logprobs.gather(1, columns.clamp(min=0))
        cross_entropy, overlap = -(wanted * own).sum(dim=1), torch.minimum(wanted, own.exp()).sum(dim=1)
        return _CROSS_ENTROPY_WEIGHT * cross_entropy - (overlap + _LEAST_OVERLAP).log(), is_right
