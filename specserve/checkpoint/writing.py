"""Writes a checkpoint's files."""

import json
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from specserve.checkpoint.folder import TEMPLATE_FILE, TEMPLATE_FOLDER, TOKENIZER_FILES, read_json
from specserve.checkpoint.sources import TokenizerSource
from specserve.checkpoint.workspace import save_tensors

# A shard is in memory whole while it is written.
SHARD_BYTES = 1_500_000_000
_COMPANIONS = ("generation_config.json", "*processor_config.json", "LICENSE*", "NOTICE*")


def write_json(path: Path, content: Any) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def write_weights(folder: Path, tensors: Iterable[tuple[str, torch.Tensor]]) -> int:
    """Returns the bytes of the tensors."""
    shards: list[list[str]] = []
    held: dict[str, torch.Tensor] = {}
    total = held_bytes = 0

    def flush() -> None:
        save_tensors(folder / f"{len(shards)}.shard", held, {"format": "pt"})
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        if held and held_bytes + tensor.nbytes > SHARD_BYTES:
            flush()
            held_bytes = 0
        held[name] = tensor
        held_bytes += tensor.nbytes
        total += tensor.nbytes
    flush()

    files: dict[str, str] = {}
    for index, names in enumerate(shards):
        file = f"model-{index + 1:05}-of-{len(shards):05}.safetensors" if len(shards) > 1 else "model.safetensors"
        (folder / f"{index}.shard").rename(folder / file)
        files |= dict.fromkeys(names, file)
    if len(shards) > 1:
        write_json(folder / "model.safetensors.index.json", {"metadata": {"total_size": total}, "weight_map": files})
    return total


def copy_companions(source: Path, tokenizer: Path, folder: Path, further: Iterable[str] = ()) -> None:
    """The tokenizer in its folder, and the source's defaults, licence and files of any further patterns."""
    for origin, patterns in ((source, (*_COMPANIONS, *further)), (tokenizer, TOKENIZER_FILES)):
        for path in {path for pattern in patterns for path in origin.glob(pattern) if path.is_file()}:
            copy = folder / path.relative_to(origin)
            copy.parent.mkdir(exist_ok=True)
            shutil.copyfile(path, copy)


def write_settings(
    source: Path, tokenizer: TokenizerSource, folder: Path, quantization: dict[str, Any], unties_head: bool
) -> None:
    """The source's companions, and its config with `quantization` added."""
    copy_companions(source, tokenizer.folder, folder)
    if isinstance(tokenizer.chat_template, str):  # an adapter's, which replaces all of its base model's
        shutil.rmtree(folder / TEMPLATE_FOLDER, ignore_errors=True)
        (folder / TEMPLATE_FILE).write_text(tokenizer.chat_template, encoding="utf-8")
    config = read_json(source / "config.json")
    if unties_head:  # vLLM skips the head of a model that calls itself tied
        for table in (config, config.get("text_config")):
            if table:
                table["tie_word_embeddings"] = False
    # transformers 4 does not know the newer spellings, and silently runs with a rope_theta of 10,000.
    if rope := dict(config.get("rope_parameters") or {}):
        if "rope_theta" in rope:
            config["rope_theta"] = rope.pop("rope_theta")
        if rope.get("rope_type", "default") != "default":
            config.setdefault("rope_scaling", rope)
    if "dtype" in config:
        config.setdefault("torch_dtype", config["dtype"])
    write_json(folder / "config.json", config | {"quantization_config": quantization})
    if quantization["quant_method"] == "gptq":
        write_json(folder / "quantize_config.json", quantization)
