"""The tensors of NVFP4 and MXFP4 matrices. All layouts store the same bytes, under names of their own."""

import torch

from specserve.checkpoint.formats.base import read_scales
from specserve.checkpoint.scheme import NVFP4, Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve.errors import CheckpointError
from specserve_kernels.quantized import FLOAT8, Fp4Matrix

BYTES = (torch.uint8,)
_E4M3_NAN, _E8M0_NAN = 0x7F, 0xFF


def count_groups(layer: str, inputs: int, scheme: Scheme) -> int:
    assert scheme.group_size
    if inputs % scheme.group_size:
        raise CheckpointError(
            f"{layer} has {inputs} inputs, and {scheme.number_type} needs a multiple of {scheme.group_size}"
        )
    return inputs // scheme.group_size


def read_group_scales(tensors: TensorReader, name: str, scheme: Scheme, *shape: int) -> torch.Tensor:
    """As bytes."""
    types, limit = ([FLOAT8], _E4M3_NAN) if scheme == NVFP4 else ([torch.uint8, torch.float8_e8m0fnu], _E8M0_NAN)
    scales = tensors.read(name, *shape, types=types).view(torch.uint8)
    if int(scales.max()) >= limit:
        raise tensors.fault(name, "has values that are negative or not finite")
    return scales


def read_global_scale(tensors: TensorReader, name: str) -> float:
    scale = float(read_scales(tensors, name, 1))
    if scale <= 0:
        raise tensors.fault(name, "must be positive")
    return scale


def read_fp4(
    tensors: TensorReader, layer: str, codes_suffix: str, scheme: Scheme, outputs: int, inputs: int, global_scale: float
) -> Fp4Matrix:
    scales = read_group_scales(tensors, f"{layer}.weight_scale", scheme, outputs, count_groups(layer, inputs, scheme))
    return Fp4Matrix.of(
        tensors.read(f"{layer}.{codes_suffix}", outputs, inputs // 2, types=BYTES), scales, global_scale
    )
