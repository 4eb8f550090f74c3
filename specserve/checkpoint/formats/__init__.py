"""The layouts of quantized checkpoints."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from specserve.checkpoint.folder import read_json
from specserve.checkpoint.formats import awq, compressed_tensors, fp8, gptq, mxfp4
from specserve.checkpoint.formats.base import Format, Settings, setting
from specserve.errors import CheckpointError

WRITERS = {"awq": awq.WRITER, "gptq": gptq.WRITER, "compressed-tensors": compressed_tensors.WRITER}
_READERS: dict[str, Callable[[Settings], Format]] = {
    "awq": awq.Awq,
    "gptq": gptq.Gptq,
    "compressed-tensors": compressed_tensors.CompressedTensors,
    "fp8": fp8.Fp8,
    "mxfp4": mxfp4.Mxfp4,
}
# Older tools leave config.json alone and write one of these.
SIDE_FILES = {"quantize_config.json": "gptq", "quant_config.json": "awq"}
# NVIDIA's Model Optimizer may describe its quantization in this file alone.
MODELOPT_FILE = "hf_quant_config.json"


def _refuse_modelopt(path: Path) -> None:
    stated = read_json(path).get("quantization")
    algorithm = stated.get("quant_algo") if isinstance(stated, dict) else None
    raise CheckpointError(
        f"{path} says that NVIDIA's Model Optimizer quantized this model to {algorithm}, and the format modelopt "
        f"is not supported; use a checkpoint in one of the formats {', '.join(_READERS)}, or quantize the 16-bit model"
    )


def detect_format(folder: Path) -> Format | None:
    """None for a checkpoint that is not quantized."""
    path = folder / "config.json"
    config = read_json(path)
    settings: Any = config.get("quantization_config") or config.get("compression_config")
    for name, method in SIDE_FILES.items():
        if not settings and (folder / name).exists():
            path, settings = folder / name, {"quant_method": method} | read_json(folder / name)
    names_its_format = isinstance(settings, dict) and "quant_method" in settings
    if (folder / MODELOPT_FILE).exists() and not names_its_format:
        _refuse_modelopt(folder / MODELOPT_FILE)
    if not settings:
        return None
    try:
        return _READERS[setting(settings, "quant_method", _READERS)](settings)
    except CheckpointError as error:
        raise CheckpointError(f"cannot use the quantization_config in {path}: {error}") from error
    except (AttributeError, KeyError, TypeError) as error:
        raise CheckpointError(f"the quantization_config in {path} is malformed: {error!r}") from error
