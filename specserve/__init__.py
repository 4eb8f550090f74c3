"""An LLM inference server built around exact speculative decoding.

The names exported here are the Python interface; the modules behind them are internal.
"""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from specserve.errors import ConfigError, RequestError
from specserve.outputs import CompletionOutput, Logprob, RequestOutput
from specserve.sampling_params import SamplingParams
from specserve_quant.errors import CheckpointError

if TYPE_CHECKING:
    from specserve.llm import LLM

__version__ = version("specserve")
__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
]


def __getattr__(name: str) -> Any:
    if name == "LLM":  # on demand, because torch takes seconds to import
        from specserve.llm import LLM

        return LLM
    raise AttributeError(f"module 'specserve' has no attribute {name!r}")
