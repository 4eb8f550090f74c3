"""Random matrices of any size that are quick to make, to quantize and to multiply in torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specserve.checkpoint.dummy import random_quantized, shuffled
from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve.kernel_checks.harness import FP32_TOLERANCE, Harness, rounding_tolerance, seeded
from specserve_kernels.checking import type_name
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.cpu.library import has_fast_bf16
from specserve_kernels.ops import Backend, Weight
from specserve_kernels.quantized import Matrix, QuantizedMatrix
from specserve_kernels.reference.backend import ReferenceBackend

DISTINCT_OUTPUTS = 128
_FP8_SUM_TOLERANCE = 8e-3  # tensor cores add FP8 products with fewer bits
# Where an activation lies halfway between two integers, its last bit decides, and that is not torch's.
_INTEGER_TOLERANCE = 1e-2


@dataclass(frozen=True)
class WeightFormat:
    dtype: torch.dtype
    scheme: Scheme | None = None
    is_shuffled: bool = False  # by a g_idx
    round_activations: bool = True

    def __str__(self) -> str:
        if not (scheme := self.scheme):
            return type_name(self.dtype)
        traits = {
            f"groups of {scheme.group_size}": scheme.group_size,
            "zero points": not scheme.symmetric,
            "g_idx": self.is_shuffled,
            "plain activations": not self.round_activations,
        }
        name = f"{scheme.number_type} in {type_name(self.dtype)}"
        return ", ".join([name, *(trait for trait, holds in traits.items() if holds)])

    @property
    def is_fp8(self) -> bool:
        return self.scheme is not None and self.scheme.is_fp8

    def cpu_operands(self, instruction_set: str) -> str:
        """The type in which the CPU kernels multiply it."""
        if self.scheme and not self.is_fp8:
            return ("int8" if self.scheme.bits == 4 else "int16") if self.round_activations else "float32"
        is_narrow = self.is_fp8 or self.dtype == torch.bfloat16
        return "bfloat16" if is_narrow and has_fast_bf16(instruction_set) else "float32"

    def tolerance(self, backend: Backend) -> float:
        if not isinstance(backend, CpuBackend):
            return rounding_tolerance(self.dtype) + (_FP8_SUM_TOLERANCE if self.is_fp8 else 0)
        by_operands = {"bfloat16": rounding_tolerance(torch.bfloat16), "int8": _INTEGER_TOLERANCE}
        return by_operands.get(self.cpu_operands(backend.library.isa), 2 * FP32_TOLERANCE)

    def random_matrix(self, outputs: int, inputs: int, generator: torch.Generator) -> Matrix:
        if self.scheme and self.scheme.is_fp4:
            return random_quantized(self.scheme, outputs, inputs, generator)
        matrix = torch.randn(outputs, inputs, generator=generator) / math.sqrt(inputs)
        if self.scheme is None:
            return matrix.to(self.dtype)
        rounded = round_to_nearest(matrix, self.scheme)
        return shuffled(rounded) if self.is_shuffled else rounded


def random_sources(outputs: int, distinct: int, generator: torch.Generator) -> torch.Tensor:
    """For each output, the distinct row that it repeats. No period would hide an output that is misplaced."""
    return torch.randperm(outputs, generator=generator) % distinct


def repeat_rows(matrix: Matrix, sources: torch.Tensor, device: torch.device) -> Matrix:
    sources = sources.to(device)

    def repeat(rows: torch.Tensor) -> torch.Tensor:
        return rows.to(device).index_select(0, sources)

    return matrix.map_rows(repeat) if isinstance(matrix, QuantizedMatrix) else repeat(matrix)


class RepeatedWeight:
    """Its outputs repeat a few distinct rows. The reference multiplies only those, and so knows all the outputs."""

    def __init__(
        self, harness: Harness, form: WeightFormat, inputs: int, outputs: int, gated: bool, has_bias: bool, seed: int
    ) -> None:
        self._form, self._gated = form, gated
        self._reference_rounds = form.round_activations and isinstance(harness.backend, CpuBackend)
        self.distinct, generator = min(outputs, DISTINCT_OUTPUTS), seeded(seed)
        self.sources = random_sources(outputs, self.distinct, seeded(outputs))  # the same for all experts
        self._parts: Sequence[Matrix] = [form.random_matrix(self.distinct, inputs, generator) for _ in range(1 + gated)]
        self._bias = torch.randn(1 + gated, self.distinct, generator=generator) if has_bias else None

    def pack(self, backend: Backend) -> Weight:
        parts, bias, rounds = self._parts, self._bias, self._reference_rounds
        if not isinstance(backend, ReferenceBackend):
            parts = [repeat_rows(part, self.sources, backend.device) for part in parts]
            bias, rounds = None if bias is None else bias[:, self.sources], self._form.round_activations
        return backend.pack(parts, self._form.dtype, None if bias is None else bias.flatten(), self._gated, rounds)
