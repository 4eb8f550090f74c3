"""gpt-oss's layout: only the experts are quantized, to MXFP4, and a layer's experts share their tensors."""

from collections.abc import Sequence

from specserve.checkpoint.formats.base import Format, Settings
from specserve.checkpoint.formats.fp4 import BYTES, count_groups, read_group_scales
from specserve.checkpoint.formats.modules import skipped_with_head
from specserve.checkpoint.scheme import MXFP4, Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve_kernels.quantized import MXFP4_GROUP, Fp4Matrix, Matrix


class Mxfp4(Format):
    names = ("mxfp4", "gpt_oss_mxfp4")

    def __init__(self, settings: Settings) -> None:
        self._skipped = skipped_with_head(settings, "modules_to_not_convert")

    def stated_scheme(self, layer: str) -> Scheme | None:
        return MXFP4 if ".experts." in layer else None

    def stacked_matrices(
        self, tensors: TensorReader, name: str, count: int, outputs: int, inputs: int
    ) -> Sequence[Matrix] | None:
        """They are views of the file, so only the expert that is being packed takes memory."""
        if name in tensors:
            return None
        groups = count_groups(name, inputs, MXFP4)
        codes = tensors.read(f"{name}_blocks", count, outputs, groups, MXFP4_GROUP // 2, types=BYTES).flatten(2)
        scales = read_group_scales(tensors, f"{name}_scales", MXFP4, count, outputs, groups)
        return [Fp4Matrix.of(codes[expert], scales[expert]) for expert in range(count)]

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> Matrix:
        return tensors.read(f"{layer}.weight", outputs, inputs)
