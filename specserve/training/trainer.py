"""The steps of gradient descent, for any kind of drafter."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from itertools import starmap
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.nn import functional

from specserve.checkpoint.writing import write_weights
from specserve.config.limits import size_text
from specserve.errors import TrainingError
from specserve.models.heads.weights import DFlashHead
from specserve.training.acceptance import model_of, predict_acceptance
from specserve.training.batch import ReplyBatch
from specserve.training.loss import OutputHead, SampledHead
from specserve.training.replies import Reply
from specserve.training.soap import Soap
from specserve.training.sources import CHAIN_DEPTH, Source
from specserve.training.unrolling import Drafter, unroll
from specserve_kernels.reference.autograd import AutogradBackend
from specserve_kernels.reference.norms import normalize

logger = logging.getLogger(__name__)

_NEW_RATE = 1.0  # times the inverse of the width
_ADAPTING_RATE = 0.0004  # of a tensor's own size
# A sharper target suits a new head, which can learn only the likeliest tokens. It would unsettle a trained drafter.
_NEW_TEMPERATURE, _ADAPTING_TEMPERATURE = 0.5, 1.0
_DEPTH_DECAY = 0.8
_FOLLOWED_SHARE = 0.5  # of the right guesses, whose next guess is trained too
_REGRESSION_WEIGHT = 10.0
_MOST_ROWS = {"cpu": 2048, "cuda": 16384}  # of one pass; more would be no faster


class Trainer:
    def __init__(
        self, source: Source, accelerator: Accelerator, masses: torch.Tensor, memory: int, to_head: torch.Tensor | None
    ) -> None:
        """It keeps within `memory` bytes. A new head also learns the target's final state, by the matrix `to_head`."""
        device = accelerator.device
        self._source, self._accelerator = source, accelerator
        self._to_head = None if to_head is None else to_head.to(device)
        self._tensors = {
            name: tensor.to(device) if tensor.is_floating_point() else tensor for name, tensor in source.read().items()
        }
        self._stored_types = {name: tensor.dtype for name, tensor in self._tensors.items()}
        trained = _fitting(source.trainable(self._tensors), self._tensors, memory // 2)
        self._parameters = {name: self._tensors[name].to(torch.float32, copy=True).requires_grad_() for name in trained}
        self._tensors |= self._parameters
        self._most_rows = min(_MOST_ROWS[device.type], memory // 3 // _bytes_per_row(source))
        self._optimizer = Soap(self._parameters, {name: self._rate(one) for name, one in self._parameters.items()})
        self._load = source.loader(self._tensors, AutogradBackend(device))
        self._head = OutputHead(model_of(self._load()), masses)

    def step(self, replies: Sequence[Reply], number: int, rate: float) -> None:
        """Steps count from 1. `rate` is a share of the peak learning rate."""
        num_roots = sum(reply.num_generated - 1 for reply in replies)
        for part in _parts(replies, self._most_rows):
            with self._accelerator.autocast():
                loss = self._loss(self._load(), ReplyBatch(part, self._accelerator.device))
            if not loss.isfinite():
                raise TrainingError("the loss is not finite; the model's or the drafter's weights may be damaged")
            self._accelerator.backward(loss / num_roots)
        self._optimizer.step(number, rate)

    def acceptance(self, replies: Sequence[Reply]) -> list[float]:
        with torch.no_grad(), self._accelerator.autocast():
            return predict_acceptance(self._load(), self._head, replies, min(CHAIN_DEPTH, self._source.depth))

    def state(self) -> dict[str, torch.Tensor]:
        return {name: parameter.detach() for name, parameter in self._parameters.items()} | self._optimizer.tensors()

    def restore(self, saved: Mapping[str, torch.Tensor]) -> None:
        for name, tensor in self.state().items():
            tensor.copy_(saved[name])

    def write(self, folder: Path) -> None:
        """Each tensor keeps the type that it had, except that a new head is stored in BF16."""

        def stored(name: str, tensor: torch.Tensor) -> tuple[str, torch.Tensor]:
            is_narrowed = self._to_head is not None and tensor.is_floating_point()
            return name, tensor.detach().to(
                "cpu", torch.bfloat16 if is_narrowed else self._stored_types[name], copy=True
            )

        write_weights(folder, starmap(stored, self._tensors.items()))
        self._source.write_settings(folder)

    def _rate(self, parameter: torch.Tensor) -> float:
        if self._to_head is not None:
            return _NEW_RATE / self._source.model_config.hidden_size * (1 if parameter.ndim == 2 else 2)
        return _ADAPTING_RATE * float(parameter.detach().square().mean().sqrt())

    def _loss(self, drafter: Drafter, batch: ReplyBatch) -> torch.Tensor:
        """Summed over the roots, and over the depths that their drafts reach."""
        roots, followed, weight = batch.roots, _FOLLOWED_SHARE, 1.0
        if isinstance(drafter, DFlashHead):  # each root costs a whole block, and then all its depths are free
            every = max(1, round(drafter.config.block_size / self._source.rows_per_root))
            roots, followed, weight = (
                roots[int(torch.randint(min(every, len(roots)), ())) :: every].contiguous(),
                1.0,
                every,
            )
        temperature = _ADAPTING_TEMPERATURE if self._to_head is None else _NEW_TEMPERATURE
        head = self._head.sample(batch.top_tokens[batch.roots], batch.top_logprobs[batch.roots], temperature)
        at_depth, norm, total = unroll(drafter, batch, roots), model_of(drafter).decoder.final_norm, torch.zeros(())
        for depth in range(self._source.depth if self._source.hidden_layers else 1):
            losses, is_right = self._losses(head, normalize(at_depth(depth, roots), norm), batch, roots + depth)
            total = total + weight * _DEPTH_DECAY**depth * losses.sum()
            roots = roots[is_right & (batch.num_later[roots] > depth) & (torch.rand_like(losses) < followed)]
            if not len(roots):
                break
        return total

    def _losses(
        self, head: SampledHead, normed: torch.Tensor, batch: ReplyBatch, rows: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor]:
        losses, is_right = head.losses(normed, batch.top_tokens[rows], batch.top_logprobs[rows])
        if self._to_head is not None:  # a whole vector for each token tells more than its few likely successors
            final = batch.hidden[rows, -len(self._to_head) :]
            wanted = functional.rms_norm(final, final.shape[-1:]) @ self._to_head
            losses = losses + _REGRESSION_WEIGHT * (normed - wanted).square().mean(dim=1)
        return losses, is_right


def _fitting(names: list[str], tensors: Mapping[str, torch.Tensor], memory: int) -> list[str]:
    """As many of the first as fit with their gradients and the optimizer's state, in FP32."""
    needs = torch.tensor([4 * (2 * tensors[name].numel() + Soap.state_numbers(tensors[name].shape)) for name in names])
    count = int((needs.cumsum(0) <= memory).sum())
    if count == 0:
        raise TrainingError(f"training needs {size_text(2 * int(needs.sum()))} of memory, and too little is free")
    if count < len(names):
        logger.warning("The memory allows to train only %d of the drafter's %d tensors", count, len(names))
    return names[:count]


def _bytes_per_row(source: Source) -> int:
    """About what autograd keeps of a token's passes."""
    config = source.model_config
    per_layer = 16 * config.hidden_size + 2 * config.active_layer_parameters // len(config.layers) // config.hidden_size
    return int(4 * source.rows_per_root * (len(config.layers) * per_layer + 16384))


def _parts(replies: Sequence[Reply], most_rows: int) -> Iterator[list[Reply]]:
    """A reply is never cut, so one part may have more rows."""
    part: list[Reply] = []
    for reply in replies:
        if part and sum(len(one.hidden) for one in (*part, reply)) > most_rows:
            yield part
            part = []
        part.append(reply)
    yield part
