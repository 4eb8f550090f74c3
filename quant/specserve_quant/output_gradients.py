"""How the model's predictions depend on the outputs of each matrix, token by token. High effort rounds by this.

An error E in a matrix costs a KL of half the mean of (g . E x)^2, where x is a token's input and g the gradient at
its output. That is split into a Hessian of the inputs, in which each token counts by |g|, and the Fisher information
of the outputs, in which each counts by 1 / |g|. The first token, on which attention rests, counts many times over.
"""

from collections import defaultdict
from collections.abc import Iterator

import torch

from specserve.models.config import ModelConfig
from specserve.models.layer_shape import DENSE, LayerShape
from specserve_quant.methods.output_feedback import LayerGradients
from specserve_quant.stored_model import StoredModel
from specserve_quant.whole_model import WholeModel, product_type

# The gate makes the outputs of an MLP's first matrices nearly independent, so a wide one is not worth its memory.
_WIDEST_GATED = 2048


def _is_watched(shape: LayerShape, name: str) -> bool:
    return not (shape.experts and name.startswith("mlp."))


def _has_fisher(shape: LayerShape, name: str) -> bool:
    return _is_watched(shape, name) and (name not in DENSE[:2] or shape.matrices[name].outputs <= _WIDEST_GATED)


def fisher_bytes(model: ModelConfig) -> int:
    """Those of all layers are in host memory at once."""
    return sum(
        4 * matrix.outputs**2
        for shape in model.layers
        for name, matrix in shape.matrices.items()
        if _has_fisher(shape, name)
    )


class OutputGradients:
    def __init__(self, stored: StoredModel) -> None:
        """They are kept among the entries of `stored`."""
        self._stored, self._source = stored, stored.source
        self._fishers: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)  # on the host
        # Each is made once. A small new tensor for every batch would fragment the heap, by gigabytes.
        self._norms: dict[int, dict[str, torch.Tensor]] = defaultdict(dict)
        self._tokens = self._tokens_done = 0

    @property
    def is_measured(self) -> bool:
        return f"norms-{len(self._source.config.layers) - 1}" in self._stored

    def of_layer(self, index: int) -> LayerGradients:
        return LayerGradients(*(self._stored.load(f"{kind}-{index}")[0] for kind in ("fishers", "norms")))

    def measure(self, windows: torch.Tensor, seed: int) -> Iterator[int]:
        """Yields the number of windows in each batch that it has done."""
        source = self._source
        model = WholeModel(source, source.layer_weights, product_type(source.ops.device), self._add)
        self._tokens = windows.numel()
        for count in model.backward_on_own_samples(windows, seed):
            self._tokens_done += count * windows.shape[1]
            yield count
        for index in range(len(source.config.layers)):
            self._stored.save(f"fishers-{index}", self._fishers.pop(index, {}))
            self._stored.save(f"norms-{index}", self._norms.pop(index, {}))

    def _add(self, index: int, name: str, gradients: torch.Tensor) -> None:
        shape = self._source.config.layers[index]
        if name not in shape.matrices or not _is_watched(shape, name):
            return
        norms = gradients.float().norm(dim=1)
        if name not in self._norms[index]:
            self._norms[index][name] = torch.empty(self._tokens)
        self._norms[index][name][self._tokens_done : self._tokens_done + len(norms)] = norms
        if _has_fisher(shape, name):
            scaled = (gradients * norms.clamp(min=1e-20).rsqrt()[:, None]).to(gradients.dtype)
            fishers = self._fishers[index]
            product = (scaled.T @ scaled).float().cpu()
            fishers[name] = fishers[name].add_(product) if name in fishers else product
