"""compressed-tensors: packed integers of 4 or 8 bits, plain int8, FP8, FP4, and the scheme of an FP8 KV cache."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from specserve.checkpoint.formats import words
from specserve.checkpoint.formats.base import (
    WORDS,
    Format,
    Settings,
    Writer,
    block_shape,
    group_size,
    read_block_scales,
    read_float8,
    read_order,
    read_scales,
    setting,
)
from specserve.checkpoint.formats.fp4 import read_fp4, read_global_scale
from specserve.checkpoint.formats.modules import ModuleList, pattern, spellings
from specserve.checkpoint.scheme import MXFP4, NVFP4, Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve.errors import CheckpointError
from specserve_kernels.quantized import FLOAT8, Fp4Matrix, Matrix, QuantizedMatrix

_FP4_LAYOUTS = {"nvfp4-pack-quantized": NVFP4, "mxfp4-pack-quantized": MXFP4}
_LAYOUTS = ("pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "dense", *_FP4_LAYOUTS)
_NVFP4_SETTINGS = {"strategy": "tensor_group", "scale_dtype": "torch.float8_e4m3fn"}
_MXFP4_SETTINGS = {"scale_dtype": "torch.uint8"}
KV_CACHE_SCHEME = {"num_bits": 8, "type": "float", "strategy": "tensor", "symmetric": True, "dynamic": False}


@dataclass(frozen=True)
class _Weights:
    bits: int
    is_float: bool
    is_packed: bool
    symmetric: bool
    block: tuple[int | None, int | None]  # the outputs and the inputs that share a scale; None is all
    is_shuffled: bool

    @property
    def scheme(self) -> Scheme:
        return Scheme(self.bits, self.block[1], self.symmetric, self.is_float)


def _fp4_weights(weights: Settings, scheme: Scheme) -> _Weights:
    setting(weights, "type", ["float"], "int")
    setting(weights, "num_bits", [4], 8)
    setting(weights, "group_size", [scheme.group_size])
    setting(weights, "symmetric", [True], True)
    setting(weights, "strategy", ["tensor_group", "group"], "group")
    setting(weights, "actorder", [False, "weight", "static"], False)
    return _Weights(4, True, True, True, (1, scheme.group_size), False)


def _weights(group: Settings, layout: str) -> _Weights:
    layout = setting(group, "format", _LAYOUTS, layout)
    weights = group["weights"]
    if layout in _FP4_LAYOUTS:
        return _fp4_weights(weights, _FP4_LAYOUTS[layout])
    is_float, is_packed = setting(weights, "type", ["int", "float"], "int") == "float", layout == "pack-quantized"
    bits = setting(weights, "num_bits", [4, 8] if is_packed and not is_float else [8], 8)
    symmetric = setting(weights, "symmetric", [True] if is_float else [True, False], True)
    usual = "tensor" if weights.get("group_size") is None else "group"
    block: tuple[int | None, int | None]
    match setting(weights, "strategy", ["tensor", "channel", "group", "block"], usual):
        case "tensor":
            block = None, None
        case "channel":
            block = 1, None
        case "group":
            block = 1, group_size("group_size", weights.get("group_size"))
        case _:
            block = block_shape("block_structure", weights.get("block_structure"))
    return _Weights(bits, is_float, is_packed, symmetric, block, weights.get("actorder") in ("group", "dynamic", True))


def _specificity(target: str) -> int:
    """A module's name beats a pattern, and a pattern beats a class."""
    return 2 if target == "Linear" else target.startswith("re:")


class CompressedTensors(Format):
    names: tuple[str, ...] = ("compressed-tensors",)

    def __init__(self, settings: Settings) -> None:
        layout = setting(settings, "format", [*_LAYOUTS, "mixed-precision"], "dense")
        setting(settings.get("sparsity_config") or {}, "format", ["dense"], "dense")
        if settings.get("transform_config"):
            raise CheckpointError("transform_config is not supported")
        if cache := settings.get("kv_cache_scheme"):
            if (cache.get("num_bits"), cache.get("type"), cache.get("symmetric", True)) != (8, "float", True):
                raise CheckpointError("kv_cache_scheme must be symmetric 8-bit float")
            self.wants_fp8_cache = True
        targets = [
            (target, _weights(group, layout))
            for group in (settings.get("config_groups") or {}).values()
            if group.get("weights")
            for target in group["targets"]
        ]
        self._targets = [
            (target, pattern("targets", target[3:]) if target.startswith("re:") else None, weights)
            for target, weights in sorted(targets, key=lambda entry: _specificity(entry[0]))
        ]
        kinds = {"fp8" if weights.is_float else "int8" for _, weights in targets if weights.bits == 8}
        self.names = (*self.names, *sorted(kinds))
        self._skipped = ModuleList("ignore", settings.get("ignore"))

    def _weights_of(self, layer: str) -> _Weights | None:
        names = spellings(layer)
        for target, match, weights in self._targets:
            if any(map(match.match, names)) if match else target in (*names, "Linear"):
                return weights
        return None

    def stated_scheme(self, layer: str) -> Scheme | None:
        weights = self._weights_of(layer)
        return None if weights is None else weights.scheme

    def is_shuffled(self, layer: str) -> bool:
        weights = self._weights_of(layer)
        return weights is not None and weights.is_shuffled

    def stacked_matrices(
        self, tensors: TensorReader, name: str, count: int, outputs: int, inputs: int
    ) -> Sequence[Matrix] | None:
        if f"{name}_packed" not in tensors:
            return None
        weights = self._weights_of(name)
        if not (weights and weights.is_packed and weights.symmetric and weights.block[0] == 1) or weights.is_float:
            raise tensors.fault(f"{name}_packed", "stacks experts, which is supported only for symmetric integers")
        bits, group = weights.bits, weights.block[1] or inputs
        packed = tensors.read(f"{name}_packed", count, outputs, words.words_for(inputs, bits), types=WORDS)
        scales = read_scales(tensors, f"{name}_scale", count, outputs, -(-inputs // group))
        zeros = _zeros(tensors, f"{name}_zero_point", weights, scales[0].shape, 1)
        return [
            QuantizedMatrix(words.unpack(own, bits, inputs), own_scales, zeros, bits, group)
            for own, own_scales in zip(packed, scales, strict=True)
        ]

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> Matrix:
        weights = self._weights_of(layer)
        if weights is None:
            return tensors.read(f"{layer}.weight", outputs, inputs)
        if weights.symmetric and (name := f"{layer}.weight_zero_point") in tensors:
            if tensors.view(name).float().any():
                raise tensors.fault(name, "is not zero, but config.json says that the weights are symmetric")
            tensors.unread.discard(name)
        if (name := f"{layer}.weight_shape") in tensors:
            stated = tensors.read(name, 2, types=(torch.int64, torch.int32)).tolist()
            if stated != [outputs, inputs]:
                raise tensors.fault(name, f"is {stated}; config.json implies {[outputs, inputs]}")
        if (scheme := weights.scheme).is_fp4:
            divisor = read_global_scale(tensors, f"{layer}.weight_global_scale") if scheme == NVFP4 else 1.0
            return read_fp4(tensors, layer, "weight_packed", scheme, outputs, inputs, 1 / divisor)

        block = weights.block[0] or outputs, weights.block[1] or inputs
        scales = read_block_scales(tensors, f"{layer}.weight_scale", outputs, inputs, block)
        if weights.is_float:
            return read_float8(tensors, layer, scales, inputs, block[1])

        bits = weights.bits
        if weights.is_packed:
            packed = tensors.read(f"{layer}.weight_packed", outputs, words.words_for(inputs, bits), types=WORDS)
            codes = words.unpack(packed, bits, inputs)
        else:
            codes = tensors.read(f"{layer}.weight", outputs, inputs, types=[torch.int8]).view(torch.uint8) ^ 0x80
        if weights.is_shuffled:
            tensors.view(f"{layer}.weight_g_idx")
        order = read_order(tensors, f"{layer}.weight_g_idx", inputs, block[1])
        zeros = _zeros(tensors, f"{layer}.weight_zero_point", weights, scales.shape, block[0])
        return QuantizedMatrix(codes, scales, zeros, bits, block[1], order)


def _zeros(tensors: TensorReader, name: str, weights: _Weights, shape: torch.Size, rows_each: int) -> torch.Tensor:
    (outputs, groups), middle = shape, 1 << (weights.bits - 1)
    if weights.symmetric:
        return torch.full(shape, middle, dtype=torch.uint8)
    if tensors.dtype(name) == torch.int8:  # unpacked, and signed
        signed = tensors.read(name, -(-outputs // rows_each), groups, types=[torch.int8]).int()
        if signed.min() < -middle or signed.max() >= middle:
            raise tensors.fault(name, f"has values beyond {weights.bits} bits")
        return (signed + middle).byte()[torch.arange(outputs) // rows_each]
    packed = tensors.read(name, words.words_for(outputs, weights.bits), groups, types=WORDS)
    return words.unpack(packed.T, weights.bits, outputs).T


def _tensors(matrix: QuantizedMatrix, scheme: Scheme) -> dict[str, torch.Tensor]:
    if isinstance(matrix, Fp4Matrix):
        if scheme == MXFP4:
            return {"weight_packed": matrix.codes, "weight_scale": matrix.scales}
        divisor = torch.tensor([1 / matrix.global_scale])
        return {
            "weight_packed": matrix.codes,
            "weight_scale": matrix.scales.view(FLOAT8),
            "weight_global_scale": divisor,
        }
    tensors = {"weight_scale": matrix.scales.to(scheme.scale_dtype)}
    if scheme.is_float:
        return tensors | {"weight": matrix.codes}
    if not scheme.symmetric:
        tensors["weight_zero_point"] = words.pack(matrix.zeros.T, matrix.bits).T
    return tensors | {
        "weight_packed": words.pack(matrix.codes, matrix.bits),
        "weight_shape": torch.tensor(matrix.shape),
    }


def _layout(scheme: Scheme) -> str:
    if scheme.is_fp4:
        return f"{scheme.number_type}-pack-quantized"
    return "float-quantized" if scheme.is_float else "pack-quantized"


def config_group(scheme: Scheme, targets: Sequence[str]) -> dict[str, Any]:
    weights = {
        "num_bits": scheme.bits,
        "type": "float" if scheme.is_float else "int",
        "symmetric": scheme.symmetric,
        "strategy": "group" if scheme.group_size else "channel",
        "group_size": scheme.group_size,
        "dynamic": False,
    }
    if scheme.is_fp4:
        weights |= _NVFP4_SETTINGS if scheme == NVFP4 else _MXFP4_SETTINGS
    return {
        "targets": list(targets),
        "format": _layout(scheme),
        "weights": weights,
        "input_activations": None,
        "output_activations": None,
    }


def config(scheme: Scheme | None) -> dict[str, Any]:
    """None is for weights that stay as they are."""
    return {
        "quant_method": "compressed-tensors",
        "format": _layout(scheme) if scheme else "dense",
        "quantization_status": "compressed" if scheme else "frozen",
        "config_groups": {"group_0": config_group(scheme, ["Linear"])} if scheme else {},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
    }


WRITER = Writer(_tensors, config, lambda modules: {"ignore": [rf"re:{re.escape(name)}\b" for name in modules]})
