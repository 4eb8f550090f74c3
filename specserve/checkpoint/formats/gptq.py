"""GPTQ's layout: codes packed along the inputs, zero points along the outputs. Version 1 stores those less one."""

import re
from typing import Any

import torch

from specserve.checkpoint.formats import words
from specserve.checkpoint.formats.base import (
    WORDS,
    Format,
    Settings,
    Writer,
    group_size,
    read_order,
    read_scales,
    setting,
)
from specserve.checkpoint.formats.modules import ModuleList, pattern
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.tensors import TensorReader
from specserve_kernels.quantized import QuantizedMatrix

_ONE_IN_EACH_CODE = {4: 0x11111111, 8: 0x01010101}


def _scheme(settings: Settings) -> Scheme:
    size = group_size("group_size", settings.get("group_size", -1))
    return Scheme(setting(settings, "bits", [4, 8]), size, symmetric=bool(settings.get("sym")))


class Gptq(Format):
    names = ("gptq", "gptq_marlin", "auto_gptq")

    def __init__(self, settings: Settings) -> None:
        self._is_v1 = setting(settings, "checkpoint_format format", ["gptq", "gptq_v2"], "gptq") == "gptq"
        setting(settings, "is_marlin_format", [False], False)
        setting(settings, "pack_dtype", ["int32"], "int32")
        # That tool subtracts from the whole word, so that a zero point of 0 borrows from its neighbour.
        self._borrows = "gptqmodel" in str((settings.get("meta") or {}).get("quantizer")).lower()
        self._needs_g_idx = bool(settings.get("desc_act")) and not settings.get("static_groups")
        self._scheme = _scheme(settings)
        self._overrides = [
            (pattern("dynamic", match.removeprefix("+:")), _scheme({**settings, **changes}))
            for match, changes in (settings.get("dynamic") or {}).items()
            if not match.startswith("-:")
        ]
        skipped = [f"re:{match[2:]}" for match in settings.get("dynamic") or {} if match.startswith("-:")]
        self._skipped = ModuleList("dynamic", skipped, also=[] if settings.get("lm_head") else ["lm_head"])

    def stated_scheme(self, layer: str) -> Scheme:
        return next((scheme for match, scheme in self._overrides if match.match(layer)), self._scheme)

    def is_shuffled(self, layer: str) -> bool:
        return self._needs_g_idx

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> QuantizedMatrix:
        scheme = self.stated_scheme(layer)
        bits, group = scheme.bits, scheme.group_size or inputs
        groups = -(-inputs // group)
        packed = tensors.read(f"{layer}.qweight", words.words_for(inputs, bits), outputs, types=WORDS)
        stored = tensors.read(f"{layer}.qzeros", groups, words.words_for(outputs, bits), types=WORDS)
        if self._is_v1 and self._borrows:
            stored = stored + _ONE_IN_EACH_CODE[bits]
        zeros = words.unpack(stored, bits, outputs).T
        if self._is_v1 and not self._borrows:
            zeros = (zeros + 1) & scheme.largest_code
        if scheme.symmetric and ((zeros.int() - (1 << (bits - 1))).abs() == 1).all():
            raise tensors.fault(
                f"{layer}.qzeros", "is off by one throughout: checkpoint_format names the wrong version"
            )
        if self._needs_g_idx and groups > 1:
            tensors.view(f"{layer}.g_idx")
        order = read_order(tensors, f"{layer}.g_idx", inputs, group)
        scales = read_scales(tensors, f"{layer}.scales", groups, outputs).T
        return QuantizedMatrix(words.unpack(packed.T, bits, inputs), scales, zeros, bits, group, order)


def _tensors(matrix: QuantizedMatrix, scheme: Scheme) -> dict[str, torch.Tensor]:
    assert matrix.zeros.min() >= 1, "readers of version 1 disagree about a zero point of 0"
    return {
        "qweight": words.pack(matrix.codes, matrix.bits).T,
        "qzeros": words.pack(matrix.zeros.T - 1, matrix.bits),
        "scales": matrix.scales.T.half(),
        "g_idx": torch.arange(matrix.shape[1], dtype=torch.int32) // matrix.group_size,
    }


def _config(scheme: Scheme) -> dict[str, Any]:
    return {
        "quant_method": "gptq",
        "checkpoint_format": "gptq",
        "bits": scheme.bits,
        "group_size": scheme.group_size or -1,
        "sym": scheme.symmetric,
        # Groups are fixed before the inputs are ordered, so nothing of that order shows in the tensors.
        "desc_act": False,
    }


WRITER = Writer(_tensors, _config, lambda modules: {"dynamic": {rf"-:{re.escape(name)}\b": {} for name in modules}})
