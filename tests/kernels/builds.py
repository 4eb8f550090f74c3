"""Further builds of the kernels, for instruction sets that this processor lacks."""

import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def build_kernels(name, *definitions):
    """Builds in build/NAME, which is kept, so that only the first run is slow."""
    folder = ROOT / "build" / name
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    configure = ["-S", ROOT / "kernels", "-B", folder, "-G", "Ninja", *(f"-D{entry}" for entry in definitions)]
    for arguments in (configure, ["--build", folder]):
        result = subprocess.run(["cmake", *arguments], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
    return folder
