"""NVIDIA Model Optimizer's layout: FP8, NVFP4 and MXFP4, with one algorithm for the model or one for each layer."""

from typing import NamedTuple

import torch

from specserve.checkpoint.formats.base import (
    Format,
    Settings,
    fp8_scale_name,
    read_block_scales,
    read_float8,
    read_scales,
    setting,
)
from specserve.checkpoint.formats.fp4 import read_fp4, read_global_scale
from specserve.checkpoint.formats.modules import ModuleList, spellings
from specserve.checkpoint.scheme import MXFP4, NVFP4, Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve.errors import CheckpointError
from specserve_kernels.quantized import Matrix

NAMES = ("modelopt", "modelopt_fp4", "modelopt_mixed")
_MIXED = "mixed_precision"
_FP8_BLOCK = 128


class _Weights(NamedTuple):
    scheme: Scheme
    rows_each: int | None = 1  # outputs that share a scale; None is all


_FP8, _BLOCK_FP8 = Scheme(8, is_float=True), _Weights(Scheme(8, _FP8_BLOCK, is_float=True), _FP8_BLOCK)
# Those with the same weights differ only in how other runtimes round the activations.
_ALGORITHMS = {
    "fp8": _Weights(_FP8, None),
    "w8a16_fp8": _Weights(_FP8, None),
    "fp8_per_channel_per_token": _Weights(_FP8),
    "fp8_pb_wo": _BLOCK_FP8,
    "fp8_block_scales": _BLOCK_FP8,
    "nvfp4": _Weights(NVFP4),
    "w4a16_nvfp4": _Weights(NVFP4),
    "mxfp4": _Weights(MXFP4),
    "w4a8_mxfp4_fp8": _Weights(MXFP4),
}


def _weights(settings: Settings) -> _Weights:
    weights = _ALGORITHMS[setting(settings, "quant_algo", _ALGORITHMS)]
    if size := weights.scheme.group_size:
        setting(settings, "group_size", [size], size)
    for name in ("pre_quant_scale", "has_zero_point", "weight_scale_encoding"):
        setting(settings, name, [False], False)
    return weights


def _layer_weights(module: str, settings: Settings) -> _Weights:
    if module.endswith("embed_tokens"):
        raise CheckpointError(f"a quantized embedding ({module}) is not supported")
    try:
        return _weights(settings)
    except CheckpointError as error:
        raise CheckpointError(f"for {module}, {error}") from error


def _has_fp8_cache(settings: Settings) -> bool:
    """config.json has a scheme in the manner of compressed-tensors, or the algorithm's name under that key."""
    scheme = settings.get("kv_cache_scheme")
    if isinstance(scheme, dict):
        setting(scheme, "type", ["float"])
        if scheme.get("num_bits") != 8:
            raise CheckpointError(f"a kv_cache_scheme of {scheme.get('num_bits')} bits is not supported; supported: 8")
        return True
    return bool(setting(settings, "kv_cache_quant_algo kv_cache_scheme", ["fp8", "none"], "none") == "fp8")


def merge_settings(in_config: Settings, in_file: Settings) -> Settings:
    """Either file may lack what the other has, such as the KV cache's algorithm."""
    own, other = (settings.get("quantization", settings) for settings in (in_config, in_file))
    algorithms = {str(settings["quant_algo"]).upper() for settings in (own, other) if settings.get("quant_algo")}
    if len(algorithms) > 1:
        raise CheckpointError(f"the two disagree about quant_algo: {' and '.join(sorted(algorithms))}")
    return {**other, **{name: value for name, value in own.items() if value is not None}}


class ModelOpt(Format):
    names = NAMES

    def __init__(self, settings: Settings) -> None:
        self.wants_fp8_cache = _has_fp8_cache(settings)
        is_only_cache = self.wants_fp8_cache and settings.get("quant_algo") is None
        algorithm = None if is_only_cache else setting(settings, "quant_algo", [*_ALGORITHMS, _MIXED])
        self._everywhere = _weights(settings) if algorithm in _ALGORITHMS else None
        layers = (settings.get("quantized_layers") or {}) if algorithm == _MIXED else {}
        if algorithm == _MIXED and not layers:
            raise CheckpointError("quant_algo MIXED_PRECISION needs quantized_layers")
        self._by_module = {module: _layer_weights(module, own) for module, own in layers.items()}
        key = "ignore" if "ignore" in settings else "exclude_modules"
        self._skipped = ModuleList(key, settings.get(key))

    def _weights_of(self, layer: str) -> _Weights | None:
        """An entry may name a module that holds the layer, as it does for experts."""
        for module in spellings(layer):
            while module:
                if module in self._by_module:
                    return self._by_module[module]
                module = module.rpartition(".")[0]
        return self._everywhere

    def stated_scheme(self, layer: str) -> Scheme | None:
        weights = self._weights_of(layer)
        return None if weights is None else weights.scheme

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> Matrix:
        weights = self._weights_of(layer)
        if weights is None:
            return tensors.read(f"{layer}.weight", outputs, inputs)
        scheme = weights.scheme
        if scheme.is_fp4:
            global_scale = read_global_scale(tensors, f"{layer}.weight_scale_2") if scheme == NVFP4 else 1.0
            return read_fp4(tensors, layer, "weight", scheme, outputs, inputs, global_scale)
        block = weights.rows_each or outputs, scheme.group_size or inputs
        return read_float8(tensors, layer, _fp8_scales(tensors, layer, outputs, inputs, block), inputs, block[1])


def _fp8_scales(tensors: TensorReader, layer: str, outputs: int, inputs: int, block: tuple[int, int]) -> torch.Tensor:
    """[outputs, groups]"""
    name = fp8_scale_name(tensors, layer)
    rows, groups = -(-outputs // block[0]), -(-inputs // block[1])
    match tensors.view(name).ndim:
        case 1 if groups == 1:
            scales = read_scales(tensors, name, rows)
        case 4:
            scales = read_scales(tensors, name, rows, 1, groups, 1)
        case _:
            return read_block_scales(tensors, name, outputs, inputs, block)
    return scales.view(rows, groups)[torch.arange(outputs) // block[0]]
