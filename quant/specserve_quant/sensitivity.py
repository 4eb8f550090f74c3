"""How much the rounding of each matrix matters to the whole model's predictions.

With labels that the model samples itself, the gradient G of its loss gives the KL that a small error E in the weights
causes: half the mean of (G . E)^2. For E, a first pass over the model has kept what its rounding really added.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from functools import partial

import torch

from specserve.errors import QuantizationError
from specserve.models.naming import HEAD
from specserve_quant.layer_weights import layer_prefix
from specserve_quant.stored_model import StoredModel
from specserve_quant.whole_model import WholeModel, product_type, watched


class Sensitivity:
    def __init__(self, first_pass: StoredModel) -> None:
        self._stored, self._source = first_pass, first_pass.source
        self._squares: dict[str, float] = defaultdict(float)

    @property
    def is_measured(self) -> bool:
        return "sensitivity" in self._stored

    def kl_by_matrix(self) -> dict[str, float]:
        """In nats a token, by our full names."""
        return dict(self._stored.load("sensitivity")[1])

    def measure(self, windows: torch.Tensor, seed: int) -> Iterator[int]:
        """Yields the number of windows in each batch that it has done."""
        model = WholeModel(self._source, self._layer_weights, product_type(self._source.ops.device))
        take_head = partial(self._add, HEAD, "noise-head", HEAD) if self._stored.job.quantizes_head else None
        yield from model.backward_on_own_samples(windows, seed, take_head)
        kl = {name: total / 2 / windows.numel() for name, total in self._squares.items()}
        if not all(map(math.isfinite, kl.values())):
            raise QuantizationError("the model's gradients are not finite")
        self._stored.save("sensitivity", {}, kl)
        for entry in ("head", *range(len(self._source.config.layers))):
            self._stored.delete(f"noise-{entry}")

    def _layer_weights(self, index: int) -> dict[str, torch.Tensor]:
        weights, device = self._source.layer_weights(index), self._source.ops.device
        for name in self._source.config.layers[index].matrices:
            take = partial(self._add, f"{layer_prefix(index)}.{name}", f"noise-{index}", name)
            # A gradient comes back in the type of its matrix, and could overflow in FP16.
            weights[f"{name}.weight"] = watched(weights[f"{name}.weight"].to(device, product_type(device)), take)
        return weights

    def _add(self, matrix: str, entry: str, name: str, gradient: torch.Tensor) -> None:
        """Rows are rounded independently, so their effects add up as squares. That is far steadier than the total's."""
        noise = self._stored.load_one(entry, name).to(gradient.device)
        self._squares[matrix] += float((gradient * noise).sum(dim=1).square().sum())
