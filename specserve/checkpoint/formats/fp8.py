"""Checkpoints whose quant_method is fp8: one scale for a matrix, or one for each block of it."""

from specserve.checkpoint.formats.base import (
    Format,
    Settings,
    block_shape,
    fp8_scale_name,
    read_block_scales,
    read_float8,
    setting,
)
from specserve.checkpoint.formats.modules import skipped_with_head
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve_kernels.quantized import QuantizedMatrix


class Fp8(Format):
    names = ("fp8",)

    def __init__(self, settings: Settings) -> None:
        setting(settings, "fmt", ["e4m3"], "e4m3")
        setting(settings, "activation_scheme", ["dynamic", "static"], "dynamic")
        block = settings.get("weight_block_size")
        self._block = None if block is None else block_shape("weight_block_size", block)
        key = "ignored_layers" if settings.get("ignored_layers") else "modules_to_not_convert"
        self._skipped = skipped_with_head(settings, key)

    def stated_scheme(self, layer: str) -> Scheme:
        return Scheme(8, self._block[1] if self._block else None, is_float=True)

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> QuantizedMatrix:
        name = f"{layer}.weight_scale_inv" if self._block else fp8_scale_name(tensors, layer)
        block = self._block or (outputs, inputs)
        return read_float8(tensors, layer, read_block_scales(tensors, name, outputs, inputs, block), inputs, block[1])
