"""An LLM inference server built around exact speculative decoding.

The names exported here are the Python interface; the modules behind them are internal.
"""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from specserve.errors import CheckpointError, ConfigError, GateError, QuantizationError, RequestError, TrainingError
from specserve.offline.lora_request import LoRARequest
from specserve.offline.metrics import Counter, Gauge, Histogram, Metric, Vector
from specserve.offline.prompts import TextPrompt, TokensPrompt
from specserve.outputs import CompletionOutput, Logprob, RequestOutput
from specserve.quantization.record import QuantizeResult
from specserve.sampling_params import SamplingParams
from specserve.speculation.drafter import Draft, Drafter
from specserve.structured_outputs import StructuredOutputsParams
from specserve.training.result import TrainDraftResult
from specserve_eval.results import Comparison, GateResult, Verdict

if TYPE_CHECKING:
    from specserve.llm import LLM
    from specserve.offline.engine_args import EngineArgs, FlexibleArgumentParser
    from specserve.quantization.run import quantize
    from specserve.training.run import train_draft
    from specserve_eval.comparison import compare
    from specserve_eval.gate import evaluate

__version__ = version("specserve")
__all__ = [
    "LLM",
    "CheckpointError",
    "Comparison",
    "CompletionOutput",
    "ConfigError",
    "Counter",
    "Draft",
    "Drafter",
    "EngineArgs",
    "FlexibleArgumentParser",
    "GateError",
    "GateResult",
    "Gauge",
    "Histogram",
    "LoRARequest",
    "Logprob",
    "Metric",
    "QuantizationError",
    "QuantizeResult",
    "RequestError",
    "RequestOutput",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "TrainDraftResult",
    "TrainingError",
    "Vector",
    "Verdict",
    "compare",
    "evaluate",
    "quantize",
    "train_draft",
]
# These load on demand, because torch takes seconds to import, and only some scripts need argparse.
_ON_DEMAND = {
    "LLM": "specserve.llm",
    "EngineArgs": "specserve.offline.engine_args",
    "FlexibleArgumentParser": "specserve.offline.engine_args",
    "compare": "specserve_eval.comparison",
    "evaluate": "specserve_eval.gate",
    "quantize": "specserve.quantization.run",
    "train_draft": "specserve.training.run",
}


def __getattr__(name: str) -> Any:
    if name in _ON_DEMAND:
        return getattr(import_module(_ON_DEMAND[name]), name)
    raise AttributeError(f"module 'specserve' has no attribute {name!r}")
