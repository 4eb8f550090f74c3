"""Solves a layer's matrices, and keeps what will be stored of them.

The layer keeps running on unscaled inputs; scales are folded only into the tensors that are stored.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch

from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.layer import CalibrationLayer
from specserve_quant.methods.output_feedback import LayerGradients
from specserve_quant.methods.solver import Method, Solver, fitting_damping
from specserve_quant.scale_sources import ScaleSource


@dataclass
class LayerResult:
    plain: dict[str, torch.Tensor]  # by the tensor's name within the layer, in its stored type
    matrices: dict[str, QuantizedMatrix] = field(default_factory=dict)
    kv_peaks: tuple[float, float] | None = None  # a recurrent layer has none
    raised_damping: float | None = None  # the most that a singular Hessian needed
    error: float = 0.0  # of the layer's output on the held-out text, relative to the original's
    # What rounding added to each matrix, if that was asked for. It leaves out the correction of earlier layers' drift.
    noise: dict[str, torch.Tensor] = field(default_factory=dict)


class Ledger:
    def __init__(
        self,
        layer: CalibrationLayer,
        schemes: Mapping[str, Scheme],
        method: Method,
        damping: float | None,
        keeps_noise: bool = False,
        gradients: LayerGradients | None = None,
    ) -> None:
        """A matrix without a scheme stays as it is."""
        self.layer, self.method, self._schemes, self._damping = layer, method, schemes, damping
        self._keeps_noise, self.gradients = keeps_noise, gradients or LayerGradients()
        self.result = LayerResult(dict(layer.stored))
        self.folded: dict[str, torch.Tensor] = {}  # what each source's outputs are divided by

    def stacked(self, names: Sequence[str]) -> torch.Tensor:
        return torch.cat([self.layer.weight(name) for name in names])

    def round(self, names: Sequence[str]) -> None:
        for name in names:
            if scheme := self._schemes.get(name):
                weight = self.layer.weight(name)
                self._keep(name, round_to_nearest(weight, scheme), weight, 1.0)

    def solve(self, names: Sequence[str], weight: torch.Tensor, hessian: torch.Tensor, tokens: int) -> None:
        """Matrices with the same inputs. If the source of those is scaled already, its scales are taken."""
        rows = [len(self.layer.weight(name)) for name in names]
        solver = self._solver(names[0], weight, hessian, tokens)
        scales: torch.Tensor | float = 1.0
        if self.method.scales_inputs and (source := self._scale_source(names[0])):
            outputs = self._outputs(source)
            if source.name not in self.folded:
                self._fold(source, solver.search_scales(outputs, rows))
            scales = self.folded[source.name][outputs]
            solver.rescale(scales)
        fisher = self.gradients.fisher(names)
        matrix, first = solver.solve(None if fisher is None else fisher.to(weight.device)), 0
        for name, count in zip(names, rows, strict=True):
            own = slice(first, first + count)
            self._keep(name, matrix[own], weight[own], scales)
            first += count

    def scale_for(self, reader: str, sample: torch.Tensor, hessian: torch.Tensor, tokens: int) -> None:
        """Settles the scales of a norm that many matrices read, such as `reader`, by a sample of their rows."""
        source, solver = self.layer.scale_sources[reader], self._solver(reader, sample, hessian, tokens)
        self._fold(source, solver.search_scales(self._outputs(source), [len(sample)]))

    def _scale_source(self, name: str) -> ScaleSource | None:
        """FP4's scales are too coarse to take a factor, so nothing is folded into such a matrix."""
        source = self.layer.scale_sources.get(name)
        scheme = self._schemes.get(source.name) if source else None
        return None if scheme and scheme.is_fp4 else source

    def _solver(self, name: str, weight: torch.Tensor, hessian: torch.Tensor, tokens: int) -> Solver:
        damping = fitting_damping(len(hessian), tokens) if self._damping is None else self._damping
        solver = Solver(weight, hessian, self._schemes[name], self.method, damping)
        if solver.raised_damping:
            self.result.raised_damping = max(self.result.raised_damping or 0, solver.raised_damping)
        return solver

    def _keep(
        self, name: str, matrix: QuantizedMatrix, target: torch.Tensor, input_scales: torch.Tensor | float
    ) -> None:
        weight = matrix.dequantize() / input_scales
        if self._keeps_noise:
            self.result.noise[name] = (weight - target).to("cpu", torch.bfloat16)
        self.layer.set_weight(name, weight)
        self.result.matrices[name] = matrix
        del self.result.plain[f"{name}.weight"]

    def _outputs(self, source: ScaleSource) -> torch.Tensor:
        outputs = torch.arange(len(self.layer.weight(source.name))) if source.outputs is None else source.outputs
        return outputs.to(self.layer.device)

    def _fold(self, source: ScaleSource, wanted: torch.Tensor) -> None:
        """Divides the stored outputs of `source` by the scales, and makes up for that in its plain readers."""
        layer, plain = self.layer, self.result.plain
        divide = self._divide_matrix if source.name in self.result.matrices else self._divide_norm
        self.folded[source.name] = scales = divide(source.name, wanted)
        for reader in source.plain_readers:
            name = f"{reader}.weight"
            plain[name] = (layer.weight(reader) * scales).to(plain[name].dtype)
            layer.set_weight(reader, plain[name] / scales)

    def _divide_norm(self, norm: str, scales: torch.Tensor) -> torch.Tensor:
        """Returns the scales that rounding left in effect."""
        plain, before, offset = self.result.plain, self.layer.weight(norm), self.layer.offset(norm)
        after = plain[f"{norm}.weight"] = (before / scales - offset).to(plain[f"{norm}.weight"].dtype)
        effective = before / (after.float() + offset)
        return effective.where(effective.isfinite() & (effective > 0), scales)

    def _divide_matrix(self, name: str, scales: torch.Tensor) -> torch.Tensor:
        plain, matrix = self.result.plain, self.result.matrices[name]
        divided = self._schemes[name].storable(matrix.scales / scales[:, None])
        self.result.matrices[name] = replace(matrix, scales=divided)
        if (bias := f"{name}.bias") in plain:
            plain[bias] = (self.layer.bias(name) / scales).to(plain[bias].dtype)
        return scales
