"""An LLM inference server built around exact speculative decoding.

The names exported here are the Python interface; the modules behind them are internal.
"""

from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from specserve.errors import ConfigError, RequestError
from specserve.outputs import CompletionOutput, Logprob, RequestOutput
from specserve.quantization.record import QuantizeResult
from specserve.sampling_params import SamplingParams
from specserve_quant.errors import CheckpointError, QuantizationError

if TYPE_CHECKING:
    from specserve.llm import LLM
    from specserve.quantization.run import quantize

__version__ = version("specserve")
__all__ = [
    "LLM",
    "CheckpointError",
    "CompletionOutput",
    "ConfigError",
    "Logprob",
    "QuantizationError",
    "QuantizeResult",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "quantize",
]


def __getattr__(name: str) -> Any:
    """These two load on demand, because torch takes seconds to import."""
    if name == "quantize":
        from specserve.quantization.run import quantize

        return quantize
    if name == "LLM":
        from specserve.llm import LLM

        return LLM
    raise AttributeError(f"module 'specserve' has no attribute {name!r}")
