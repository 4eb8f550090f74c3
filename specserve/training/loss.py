"""What a drafter is trained towards: the target's distribution over its likeliest tokens."""

import torch
from torch.nn import functional

from specserve.models.loaded import LoadedModel
from specserve_kernels.reference.backend import DenseWeight

# Both distributions are compared at this temperature. That weighs the tokens that get accepted, and leaves the
# drafter's probabilities calibrated.
_TEMPERATURE = 0.5
_SAMPLED_TOKENS = 2048
_FADING, _LEAST_OVERLAP = 4.0, 0.25
_LEAST_PROBABILITY = 0.01  # of a token that must take part in its batch's softmax


class OutputHead:
    """A drafter's output layer. It is not trained, so a step needs the logits of only a sample of its tokens."""

    def __init__(self, model: LoadedModel, masses: torch.Tensor) -> None:
        """`masses` say how often the target writes each of its tokens."""
        head, device = model.decoder.head, model.backend.device
        assert isinstance(head.weight, DenseWeight)
        self._matrix, self._cap = head.weight.parts[0].matrix[: len(masses)].detach(), model.model_config.logit_cap
        self._tokens = torch.arange(len(self._matrix), device=device) if head.tokens is None else head.tokens.long()
        self._outputs = torch.full((len(masses),), -1, device=device)  # of each of the target's tokens
        self._outputs[self._tokens] = torch.arange(len(self._tokens), device=device)
        weights = (masses.to(device)[self._tokens] + 0.1) ** 0.75
        self._chances = torch.ones_like(weights)
        if len(weights) > _SAMPLED_TOKENS:
            self._chances = (_SAMPLED_TOKENS * weights / weights.sum()).clamp(max=1)

    def guesses(self, normed: torch.Tensor) -> torch.Tensor:
        """The likeliest token for each row, of all that it has."""
        return self._tokens[functional.linear(normed, self._matrix.to(normed.dtype)).argmax(dim=1)]

    def sample(self, top_tokens: torch.Tensor, top_logprobs: torch.Tensor) -> "SampledHead":
        """The tokens that the target finds likely in a batch, and a sample that stands for all the others."""
        likely = self._outputs[top_tokens[(top_logprobs / _TEMPERATURE).softmax(dim=1) >= _LEAST_PROBABILITY]]
        chances = self._chances.index_fill(0, likely[likely >= 0], 1)
        chosen = (torch.rand_like(chances) < chances).nonzero()[:, 0]
        columns = torch.full_like(self._outputs, -1)
        columns[self._tokens[chosen]] = torch.arange(len(chosen), device=chosen.device)
        return SampledHead(self._matrix[chosen].float(), -chances[chosen].log(), columns, self._cap)


class SampledHead:
    def __init__(
        self, matrix: torch.Tensor, log_weights: torch.Tensor, columns: torch.Tensor, cap: float | None
    ) -> None:
        self._matrix, self._log_weights, self._columns, self._cap = matrix, log_weights, columns, cap

    def losses(
        self, normed: torch.Tensor, top_tokens: torch.Tensor, top_logprobs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """For each row, its loss, and whether its likeliest token is the target's.

        A sampled guess is accepted about as often as the two distributions overlap, so that is what counts. But where
        they hardly overlap it has no gradient. The cross-entropy has, and its weight fades as the drafter gets better.
        """
        logits = functional.linear(normed, self._matrix).float()
        if self._cap:
            logits = self._cap * torch.tanh(logits / self._cap)
        columns = self._columns[top_tokens]
        is_right = logits.argmax(dim=1) == columns[:, 0]
        logprobs = self._log_weights.add(logits, alpha=1 / _TEMPERATURE).log_softmax(dim=1)
        wanted = (top_logprobs / _TEMPERATURE).softmax(dim=1) * (columns >= 0)
        own = logprobs.gather(1, columns.clamp(min=0))
        cross_entropy, overlap = -(wanted * own).sum(dim=1), torch.minimum(wanted, own.exp()).sum(dim=1)
        usual = overlap.detach().mean()
        return torch.exp(-_FADING * usual) * cross_entropy + (1 - overlap) / usual.clamp(min=_LEAST_OVERLAP), is_right
