"""Solves a layer's matrices, and keeps what will be stored of them.

The layer keeps running on unscaled inputs; scales are folded only into the tensors that are stored.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import torch

from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve.models.layer_shape import VALUE
from specserve.models.layers.attention import AttentionConfig
from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.layer import CalibrationLayer
from specserve_quant.methods.solver import Method, Solver, fitting_damping


@dataclass
class LayerResult:
    plain: dict[str, torch.Tensor]  # by the tensor's name within the layer, in its stored type
    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    kv_peaks: tuple[float, float] = (0.0, 0.0)
    raised_damping: float | None = None  # the most that a singular Hessian needed
    error: float = 0.0  # of the layer's output on the held-out text, relative to the original's


class Ledger:
    def __init__(self, layer: CalibrationLayer, scheme: Scheme | None, method: Method, damping: float | None) -> None:
        self.layer, self.method, self._scheme, self._damping = layer, method, scheme, damping
        self.result = LayerResult(dict(layer.stored))
        self.folded: dict[str, torch.Tensor] = {}  # what each source's outputs are divided by

    def stacked(self, names: Sequence[str]) -> torch.Tensor:
        return torch.cat([self.layer.weight(name) for name in names])

    def round(self, names: Sequence[str]) -> None:
        for name in names if self._scheme else ():
            assert self._scheme
            self._keep(name, round_to_nearest(self.layer.weight(name), self._scheme), 1.0)

    def solve(
        self, names: Sequence[str], source: str | None, weight: torch.Tensor, hessian: torch.Tensor, tokens: int
    ) -> None:
        """The inputs are proportional to the outputs of `source`. If that is scaled already, its scales are taken."""
        assert self._scheme
        rows, solver = [len(self.layer.weight(name)) for name in names], self._solver(weight, hessian, tokens)
        scales: torch.Tensor | float = 1.0
        if self.method.scales_inputs and source:
            sources = self._sources(source)
            if source not in self.folded:
                self.folded[source] = self._fold(source, solver.search_scales(sources, rows))
            scales = self.folded[source][sources]
            solver.rescale(scales)
        matrix = solver.solve()
        parts = (tensor.split(rows) for tensor in (matrix.codes, matrix.scales, matrix.zeros))
        for name, *part in zip(names, *parts, strict=True):
            self._keep(name, self._scheme.matrix(*part), scales)

    def scale_for(
        self, source: str, sample: torch.Tensor, hessian: torch.Tensor, tokens: int, plain_readers: Sequence[str]
    ) -> None:
        """Settles the scales of a norm that many matrices read, by a sample of their rows."""
        found = self._solver(sample, hessian, tokens).search_scales(self._sources(source), [len(sample)])
        self.folded[source] = scales = self._fold(source, found)
        for reader in plain_readers:
            weight, name = self.layer.weight(reader), f"{reader}.weight"
            self.result.plain[name] = (weight * scales).to(self.result.plain[name].dtype)
            self.layer.set_weight(reader, self.result.plain[name] / scales)

    def _solver(self, weight: torch.Tensor, hessian: torch.Tensor, tokens: int) -> Solver:
        assert self._scheme
        damping = fitting_damping(len(hessian), tokens) if self._damping is None else self._damping
        solver = Solver(weight, hessian, self._scheme, self.method, damping)
        if solver.raised_damping:
            self.result.raised_damping = max(self.result.raised_damping or 0, solver.raised_damping)
        return solver

    def _keep(self, name: str, matrix: QuantizedMatrix, input_scales: torch.Tensor | float) -> None:
        self.layer.set_weight(name, matrix.dequantize() / input_scales)
        self.result.matrices[name] = matrix
        del self.result.plain[f"{name}.weight"]

    def _sources(self, source: str) -> torch.Tensor:
        """For each input of the next matrix, the output of `source` that it is proportional to."""
        weight, shape = self.layer.weight(source), self.layer.shape
        outputs = torch.arange(len(weight), device=weight.device)
        if source != VALUE:
            return outputs
        assert isinstance(shape.mixer, AttentionConfig)
        group = shape.mixer.heads // shape.mixer.kv_heads
        return outputs.view(-1, shape.mixer.head_dim).repeat_interleave(group, dim=0).flatten()

    def _fold(self, source: str, scales: torch.Tensor) -> torch.Tensor:
        """Divides the stored outputs of `source` by `scales`. Returns the scales that rounding left in effect."""
        plain, matrices = self.result.plain, self.result.matrices
        if source not in matrices:
            before, offset = self.layer.weight(source), self.layer.norm_offset
            after = plain[f"{source}.weight"] = (before / scales - offset).to(plain[f"{source}.weight"].dtype)
            effective = before / (after.float() + offset)
            return effective.where(effective.isfinite() & (effective > 0), scales)
        assert self._scheme
        matrices[source] = replace(
            matrices[source], scales=self._scheme.storable(matrices[source].scales / scales[:, None])
        )
        if (bias := f"{source}.bias") in plain:
            plain[bias] = (self.layer.bias(source) / scales).to(plain[bias].dtype)
        return scales
