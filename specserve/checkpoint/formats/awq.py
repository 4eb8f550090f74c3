"""AWQ's GEMM layout: 4-bit codes and zero points, packed along the outputs with the even ones first."""

from typing import Any

import torch

from specserve.checkpoint.formats import words
from specserve.checkpoint.formats.base import WORDS, Format, Settings, Writer, group_size, read_scales, setting
from specserve.checkpoint.formats.modules import skipped_with_head
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve_kernels.quantized import QuantizedMatrix


class Awq(Format):
    names = ("awq", "awq_marlin", "auto_awq")

    def __init__(self, settings: Settings) -> None:
        setting(settings, "version format", ["gemm"], "gemm")
        setting(settings, "bits w_bit", [4], 4)
        setting(settings, "zero_point", [True], True)
        self._group_size = group_size("group_size", settings.get("group_size", settings.get("q_group_size")))
        self._skipped = skipped_with_head(settings, "modules_to_not_convert")

    def stated_scheme(self, layer: str) -> Scheme:
        return Scheme(4, self._group_size, symmetric=False)

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> QuantizedMatrix:
        group = self._group_size or inputs
        groups, width = -(-inputs // group), words.words_for(outputs, 4)
        codes = _unpack(tensors.read(f"{layer}.qweight", inputs, width, types=WORDS), outputs)
        zeros = _unpack(tensors.read(f"{layer}.qzeros", groups, width, types=WORDS), outputs)
        return QuantizedMatrix(codes, read_scales(tensors, f"{layer}.scales", groups, outputs).T, zeros, 4, group)


def _unpack(packed: torch.Tensor, outputs: int) -> torch.Tensor:
    """[n, words] as [outputs, n]. The words are transposed, which is an eighth of the work for the codes."""
    columns = packed.T.contiguous()
    codes = torch.empty(len(columns), 8, len(packed), dtype=torch.uint8)
    for output in range(8):
        codes[:, output] = columns >> 4 * (output // 2 + output % 2 * 4) & 15
    return codes.flatten(0, 1)[:outputs]


def _pack(codes: torch.Tensor) -> torch.Tensor:
    return words.pack(codes.T.unflatten(1, (-1, 4, 2)).transpose(2, 3).flatten(1), 4)


def _tensors(matrix: QuantizedMatrix, scheme: Scheme) -> dict[str, torch.Tensor]:
    return {"qweight": _pack(matrix.codes), "qzeros": _pack(matrix.zeros), "scales": matrix.scales.T.half()}


def _config(scheme: Scheme) -> dict[str, Any]:
    return {
        "quant_method": "awq",
        "version": "gemm",
        "bits": 4,
        "group_size": scheme.group_size or -1,
        "zero_point": True,
        "modules_to_not_convert": None,
    }


WRITER = Writer(_tensors, _config, lambda modules: {"modules_to_not_convert": modules})
