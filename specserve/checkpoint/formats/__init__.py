"""The layouts of quantized checkpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from specserve.checkpoint.folder import read_json
from specserve.checkpoint.formats import awq, compressed_tensors, fp8, gptq, modelopt, mxfp4
from specserve.checkpoint.formats.base import Format, Settings, setting
from specserve.errors import CheckpointError

WRITERS = {"awq": awq.WRITER, "gptq": gptq.WRITER, "compressed-tensors": compressed_tensors.WRITER}
_READERS: dict[str, Callable[[Settings], Format]] = {
    "awq": awq.Awq,
    "gptq": gptq.Gptq,
    "compressed-tensors": compressed_tensors.CompressedTensors,
    "fp8": fp8.Fp8,
    "modelopt": modelopt.ModelOpt,
    "mxfp4": mxfp4.Mxfp4,
}
# Older tools leave config.json alone and write one of these.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# NVIDIA's Model Optimizer may describe its quantization in this file alone.
MODELOPT_FILE = "hf_quant_config.json"


def _stated_settings(folder: Path) -> tuple[Path, Any]:
    path = folder / "config.json"
    config = read_json(path)
    text_config = config.get("text_config")
    settings = config.get("quantization_config") or config.get("compression_config")
    if not settings and isinstance(text_config, dict):
        settings = text_config.get("quantization_config")
    for name, method in SIDE_FILES.items():
        if not settings and (folder / name).exists():
            path, settings = folder / name, {"quant_method": method} | read_json(folder / name)
    return path, settings or {}


def _is_modelopt(settings: Settings, has_file: bool) -> bool:
    """Its older releases write no quant_method."""
    if "quant_method" in settings:
        return settings["quant_method"] in modelopt.NAMES
    return has_file or "quant_algo" in settings


def read_format(settings: Settings) -> Format:
    """Of a quantization_config."""
    return _READERS[setting(settings, "quant_method", _READERS)](settings)


def detect_format(folder: Path) -> Format | None:
    """None for a checkpoint that is not quantized."""
    (path, settings), modelopt_path = _stated_settings(folder), folder / MODELOPT_FILE
    has_file, source = modelopt_path.exists(), f"the quantization_config in {path}"
    try:
        if not _is_modelopt(settings, has_file):
            return read_format(settings) if settings else None
        if has_file:
            source = f"{source} with {MODELOPT_FILE}" if settings else str(modelopt_path)
        return modelopt.ModelOpt(modelopt.merge_settings(settings, read_json(modelopt_path) if has_file else {}))
    except CheckpointError as error:
        raise CheckpointError(f"cannot use {source}: {error}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"{source} is malformed: {error!r}") from error
