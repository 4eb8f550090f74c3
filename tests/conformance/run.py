"""Finds what a folder holds, at any depth, and runs the check for each kind."""

import json
import shutil
import tempfile
from functools import partial
from pathlib import Path
from typing import NamedTuple

from specserve import CheckpointError, ConfigError
from specserve.models.heads.config import head_kind
from specserve.tokenizer.files import VOCABULARY_FILES
from tests.conformance.conversations import check_conversations
from tests.conformance.models import check_config, check_head, check_tensor_names
from tests.conformance.replies import check_calls
from tests.conformance.start import check_start
from tests.conformance.templates import check_template, load_template
from tests.conformance.tokenizers import check_tokenizer


class Result(NamedTuple):
    status: str  # ok, refused or FAIL
    kind: str
    name: str
    detail: str


def check_folder(root):
    for kind, path, check in _checks(root):
        name = str(path.relative_to(root))
        try:
            yield Result("ok", kind, name, check())
        except (CheckpointError, ConfigError) as refusal:
            # A model may be of a kind that is not supported. Any other file has to work.
            is_allowed = kind in ("config", "start") and "support" in str(refusal)
            yield Result("refused" if is_allowed else "FAIL", kind, name, str(refusal).replace(f"{root}/", ""))
        except Exception as error:
            yield Result("FAIL", kind, name, f"{type(error).__name__}: {error}")


def _checks(root):
    for path in sorted([root, *root.rglob("*")]):
        if ".tar" in path.suffixes:
            yield "tokenizer", path, partial(_check_archive, path)
        if path.suffix == ".jinja":
            yield "template", path, partial(check_template, path)
            yield "conversation", path, partial(_with_template, check_conversations, path)
            yield "tool calls", path, partial(_with_template, check_calls, path)
        if any((path / name).exists() for name in VOCABULARY_FILES):
            yield "tokenizer", path, partial(check_tokenizer, path)
        if not (path / "config.json").exists():
            continue
        if head_kind(json.loads((path / "config.json").read_bytes())):
            yield "head", path, partial(check_head, path, root)
            continue
        yield "config", path, partial(check_config, path)
        yield "start", path, partial(check_start, path)
        if (path / "model.safetensors.index.json").exists():
            yield "tensor names", path, partial(check_tensor_names, path)


def _with_template(check, path):
    return check(load_template(path)[0])


def _check_archive(path):
    with tempfile.TemporaryDirectory() as folder:
        shutil.unpack_archive(path, folder, filter="data")
        return check_tokenizer(Path(folder))
