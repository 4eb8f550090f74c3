"""Finds a checkpoint's folder, on disk or on the hub, and reads its JSON files."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from specserve_quant.errors import CheckpointError

_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Most repositories hold the weights several times over. The first form that is there is taken.
_WEIGHT_FILES = ["model*.safetensors", "pytorch_model*.bin", "*.safetensors"]
# Where a quantization keeps its progress, within its output folder.
WORK_FOLDER = ".unfinished"


def locate(
    model: str,
    revision: str | None = None,
    vet: Callable[[Path], object] = lambda folder: None,
    weights: bool = True,
    download_dir: str | None = None,
) -> Path:
    """The folder of a model given by path or hub id. `vet` sees it before any weights are downloaded."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        if (folder / WORK_FOLDER).is_dir() and not (folder / "config.json").exists():
            raise CheckpointError(f"{model} holds an unfinished quantization; run the same command again to resume it")
        vet(folder)
        return folder
    if folder.exists() or model.startswith((".", "/", "~")):
        raise CheckpointError(f"{model} is not a folder; give a folder with config.json in it, or a hub id")

    vet(folder := _download(model, revision, _SMALL_FILES, download_dir))
    for pattern in _WEIGHT_FILES if weights else ():
        folder = _download(model, revision, [pattern], download_dir)
        if any(folder.glob(pattern)):
            break
    return folder


def _download(model: str, revision: str | None, patterns: list[str], download_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                model, revision=revision, cache_dir=download_dir, allow_patterns=patterns, ignore_patterns="*/*"
            )
        )
    except Exception as error:  # those of its HTTP client have no common base with its own
        raise CheckpointError(f"{model} is neither a folder nor a model that the hub serves: {error}") from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot read {path}: {error}") from error
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} must hold a JSON object")
    return content


def transformers_config(stated: dict[str, Any]) -> Any:
    """transformers supplies each family's defaults, and reads the old and the new spelling of rope settings."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**{key: value for key, value in stated.items() if key != "quantization_config"})
