"""What a trained drafter records about its training, and how it is found in its model's folder."""

import hashlib
import logging
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch

from specserve.checkpoint.folder import read_json
from specserve.checkpoint.tensors import TensorReader
from specserve.errors import CheckpointError

logger = logging.getLogger(__name__)

RECORD_FILE = "specserve_drafter.json"
RECORD_VERSION = 1
_SAMPLES_PER_ROLE, _SAMPLED_BYTES = 4, 1 << 16


def sampled_digest(tensors: TensorReader) -> str:
    """Tells fine-tunes and quantized copies apart, without the minutes that hashing all weights would take."""
    by_role, digest = defaultdict[str, list[str]](list), hashlib.sha256()
    for name in sorted(tensors):  # a merged LoRA may have changed only one kind of matrix
        by_role[re.sub(r"\d+", "", name)].append(name)
    for names in by_role.values():
        for name in names[:: math.ceil(len(names) / _SAMPLES_PER_ROLE)]:
            digest.update(name.encode())
            digest.update(tensors.view(name).reshape(-1).view(torch.uint8)[:_SAMPLED_BYTES].numpy().tobytes())
    return digest.hexdigest()


def read_record(folder: Path) -> dict[str, Any] | None:
    """None for a drafter that was trained elsewhere."""
    if not (path := folder / RECORD_FILE).exists():
        return None
    match record := read_json(path):
        case {"version": int(version)} if version > RECORD_VERSION:
            raise CheckpointError(f"{path} has version {version}, and this release reads up to {RECORD_VERSION}")
        case {"target": {"model": str(), "sampled_sha256": str()}, "is_default": bool()}:
            return record
    raise CheckpointError(f"{path} is damaged: it must have `target` and `is_default`")


def trained_drafters(model_folder: Path) -> list[Path]:
    """The finished ones in the folders just below it, the newest first."""
    folders = [path.parent for path in model_folder.glob(f"*/{RECORD_FILE}") if (path.parent / "config.json").exists()]
    return sorted(folders, key=_created, reverse=True)


def warn_if_for_another_model(folder: Path, target: TensorReader) -> None:
    record = read_record(folder)
    if record and record["target"]["sampled_sha256"] != sampled_digest(target):
        logger.warning(
            "%s was trained for other weights (%s), so it may guess less well; train-draft --from adapts it",
            *(folder, record["target"]["model"]),
        )


def _created(folder: Path) -> tuple[str, str]:
    """By the record, since copying a folder changes its files' times."""
    try:
        return str(read_json(folder / RECORD_FILE).get("created")), folder.name
    except CheckpointError:  # it is reported when its turn comes
        return "", folder.name
