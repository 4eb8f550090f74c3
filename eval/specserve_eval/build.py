"""Identifies the code that computes a model's responses. A version number does not: a source install can change."""

import hashlib
from collections.abc import Iterable
from functools import cache
from importlib.metadata import version
from pathlib import Path

import specserve
import specserve_eval
import specserve_kernels
import specserve_quant
from specserve.checkpoint.digests import file_digest
from specserve_kernels.cpu.library import library_path

_LIBRARIES = ("lm_eval", "numpy", "tokenizers", "torch", "transformers")


def code_files() -> list[Path]:
    packages = (specserve, specserve_eval, specserve_kernels, specserve_quant)
    folders = [Path(str(package.__file__)).parent for package in packages]
    # The bundled texts count too: an FP8 cache is calibrated on them.
    sources = [path for folder in folders for pattern in ("*.py", "texts.yaml") for path in folder.rglob(pattern)]
    return [*sorted(sources), *sorted(library_path().parent.glob("libspecserve_*.so"))]


def digest_of_code(files: Iterable[Path]) -> str:
    parts = [*map(file_digest, files), *map(version, _LIBRARIES)]
    return hashlib.sha256(" ".join(parts).encode()).hexdigest()


@cache
def build_digest() -> str:
    return digest_of_code(code_files())
