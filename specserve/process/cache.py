"""The folder in which the gate's responses and the findings of the kernels' self-tests are kept."""

import os
from pathlib import Path


def cache_folder() -> Path:
    shared = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache")
    return Path(os.environ.get("SPECSERVE_CACHE") or shared / "specserve").expanduser()
