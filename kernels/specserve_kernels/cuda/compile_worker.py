"""A process that compiles kernels into Triton's cache on disk. It needs neither torch nor a GPU.

Each line of its input is a kernel's target and specialization. It answers with a line that has the error, or null.
"""

import json
import os
import sys
from collections.abc import Callable
from importlib import import_module
from types import SimpleNamespace

import triton
from triton.backends.compiler import GPUTarget


def compile_for(target: GPUTarget) -> None:
    """Makes Triton compile for a GPU that this process does not have."""
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )


def error_of(compile_it: Callable[[], object]) -> str | None:
    try:
        compile_it()
    except Exception as error:  # the compiler raises many kinds
        return f"{type(error).__name__}: {error}"
    return None


def _compile(target: list[object], specialization: str) -> str | None:
    compile_for(GPUTarget(*target))
    module, _, name = json.loads(specialization)["name"].rpartition(".")
    return error_of(lambda: getattr(import_module(module), name).preload(specialization))


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # the compiler prints too
    for line in sys.stdin:
        print(json.dumps(_compile(*json.loads(line))), file=answers, flush=True)


if __name__ == "__main__":
    main()
