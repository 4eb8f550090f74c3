"""Finds a checkpoint's folder, on disk or on the hub, and reads its JSON files."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from specserve.errors import CheckpointError

PROCESSOR_FILES = ("processor_config.json", "chat_template.json")
TEMPLATE_FILE, TEMPLATE_FOLDER = "chat_template.jinja", "additional_chat_templates"
_TEMPLATE_FOLDER_FILES = f"{TEMPLATE_FOLDER}/*.jinja"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model*", "tekken.json", "tiktoken.model", "*.tiktoken", "vocab.json")
# Patterns of every file from which transformers reads a tokenizer or a chat template.
TOKENIZER_FILES = (
    *("tokenizer*.json", *_VOCABULARY_FILES, "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *(TEMPLATE_FILE, _TEMPLATE_FOLDER_FILES, *PROCESSOR_FILES),
)
ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", ("adapter_model.safetensors", "adapter_model.bin")
_GGUF = "a GGUF file, which is llama.cpp's format; give the folder or hub id of the model that it was made from"
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken"]
# Most repositories hold the weights several times over. The first form that is there is taken.
_MODEL_WEIGHTS = ("model*.safetensors", "pytorch_model*.bin")
_WEIGHT_FILES = (*_MODEL_WEIGHTS, "*.safetensors")
# Where a quantization or a training keeps its progress, within its output folder.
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
            raise CheckpointError(
                f"{model} holds an unfinished quantization or training; run the same command again to resume it"
            )
        vet(folder)
        return folder
    if ".gguf" in folder.name.lower():
        raise CheckpointError(f"{model} is {_GGUF}")
    if folder.exists() or model.startswith((".", "/", "~")):
        raise CheckpointError(f"{model} is not a folder; give a folder with config.json in it, or a hub id")

    folder = _download(model, revision, _SMALL_FILES, download_dir)
    _download(model, revision, [_TEMPLATE_FOLDER_FILES], download_dir)
    if weights and is_adapter(folder) and (folder / "config.json").exists():
        _download_first(model, revision, _MODEL_WEIGHTS, download_dir)  # only they tell whether it is a merged model
    vet(folder)
    if not weights:
        return folder
    folder = _download_first(model, revision, ADAPTER_WEIGHTS if is_adapter(folder) else _WEIGHT_FILES, download_dir)
    # An index may also list a file that fits no pattern, such as mtp.safetensors beside model-00001.safetensors.
    if missing := [name for name in indexed_files(folder) if not (folder / name).exists()]:
        folder = _download(model, revision, missing, download_dir)
    return folder


def is_adapter(folder: Path) -> bool:
    """Trainers save a config.json or a pytorch_model.bin beside an adapter. With both, it is the merged model."""
    has_model = (folder / "config.json").exists() and _has_any(folder, ("*.index.json", *_MODEL_WEIGHTS))
    return (folder / ADAPTER_CONFIG).exists() and not has_model


def has_tokenizer(folder: Path) -> bool:
    return _has_any(folder, _VOCABULARY_FILES)


def adapters_below(folder: Path) -> str:
    """For an error's end. Trainers save their checkpoints in subfolders, and PEFT an adapter that has a name."""
    names = sorted((path.parent.name for path in folder.glob(f"*/{ADAPTER_CONFIG}")), key=lambda one: (len(one), one))
    return f"; give one of the adapters in it, such as {folder / names[-1]}" if names else ""


def _has_any(folder: Path, patterns: Iterable[str]) -> bool:
    return any(any(folder.glob(pattern)) for pattern in patterns)


def indexed_files(folder: Path, weights: str = "model.safetensors") -> list[str]:
    """The files that the index of these weights lists, if there is one."""
    index = folder / f"{weights}.index.json"
    return sorted(set(read_json(index).get("weight_map", {}).values())) if index.exists() else []


def _download_first(model: str, revision: str | None, patterns: Iterable[str], download_dir: str | None) -> Path:
    """The files of the first pattern that matches any."""
    for pattern in patterns:
        folder = _download(model, revision, [pattern], download_dir)
        if any(folder.glob(pattern)):
            break
    return folder


def _download(model: str, revision: str | None, patterns: list[str], download_dir: str | None) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import IncompleteSnapshotError

    # The hub's `*` also matches a slash, and subfolders hold other forms of the model.
    ignored = None if "/" in patterns[0] else "*/*"
    try:
        return Path(
            snapshot_download(
                model, revision=revision, cache_dir=download_dir, allow_patterns=patterns, ignore_patterns=ignored
            )
        )
    except IncompleteSnapshotError as error:
        # Offline, in a cache that another program filled. A file that is really needed is missed by name later.
        return Path(error.snapshot_path)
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


def read_config_json(folder: Path) -> dict[str, Any]:
    """If there is none, the error says what the folder holds instead of a model."""
    if (folder / "config.json").exists():
        return read_json(folder / "config.json")
    if is_adapter(folder):
        raise CheckpointError(f"{folder} is a PEFT adapter, and a whole model is needed here")
    if (folder / "params.json").exists():
        raise CheckpointError(
            f"{folder} has params.json and no config.json, so it is in Mistral's or Meta's own format; "
            "give the same model in transformers' format"
        )
    if any(folder.glob("*.gguf")) or "gguf" in str(folder).lower():  # a hub repository's weights are not here yet
        raise CheckpointError(f"{folder} has no config.json; its model is {_GGUF}")
    raise CheckpointError(f"{folder} has no config.json, so it is not a model's folder{adapters_below(folder)}")


def transformers_config(stated: dict[str, Any]) -> Any:
    """transformers supplies each family's defaults, and reads the old and the new spelling of rope settings."""
    from transformers import AutoConfig

    return AutoConfig.for_model(**{key: value for key, value in stated.items() if key != "quantization_config"})
