"""How far a variant's predictions are from those of the original in FP32.

    python -m specserve_eval.quality VARIANT ORIGINAL TEXT [SETTINGS]

TEXT is plain text or JSON Lines, and its first 16 x 512 tokens are scored. Without SETTINGS the variant's weights
are dequantized and run in transformers; with them, a JSON object of engine settings, it runs in the engine.
"""

import json
import math
import sys
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from specserve.checkpoint.folder import locate
from specserve.config.engine import EngineConfig
from specserve.engine.logits import next_token_logits
from specserve.files.records import JSON_SUFFIXES
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.calibration import read_calibration
from specserve.startup.start import start_engine
from specserve_kernels.quantized import QuantizedMatrix

_WINDOWS, _LENGTH = 16, 512

Logits = Callable[[torch.Tensor], torch.Tensor]  # of one window of tokens


@dataclass(frozen=True)
class Quality:
    kl: float  # mean, in nats a token
    perplexity: float
    same_top_token: float


def compare_weights(variant: str, original: str, windows: torch.Tensor) -> Quality:
    checkpoint, model = Checkpoint(variant), _in_transformers(original)
    for name, parameter in model.named_parameters():
        if checkpoint.format and name.endswith(("_proj.weight", "lm_head.weight")):
            matrix = checkpoint.format.matrix(checkpoint.tensors, name.removesuffix(".weight"), *parameter.shape)
            parameter.data = matrix.dequantize() if isinstance(matrix, QuantizedMatrix) else matrix.float()
        else:
            parameter.data = checkpoint.tensors.view(name).float()
    return _compare(lambda tokens: model(tokens[None]).logits[0], original, windows)


def compare_served(variant: str, original: str, windows: torch.Tensor, **settings: Any) -> Quality:
    limits = {"max_model_len": windows.shape[1], "spec_method": "none"}
    engine = start_engine(EngineConfig.from_settings({"model": variant, **settings, **limits}))

    def logits(tokens: torch.Tensor) -> torch.Tensor:
        return torch.cat([rows.clone() for rows in next_token_logits(engine, tokens.tolist())])

    return _compare(logits, original, windows)


def _in_transformers(name: str) -> Any:
    return AutoModelForCausalLM.from_pretrained(locate(name), dtype=torch.float32)


@torch.no_grad()
def _compare(logits: Logits, original: str, windows: torch.Tensor) -> Quality:
    reference, totals = _in_transformers(original), torch.zeros(3, dtype=torch.float64)
    for tokens in windows:
        actual, wanted = logits(tokens).log_softmax(dim=1), reference(tokens[None]).logits[0].log_softmax(dim=1)
        divergence = (wanted.exp() * (wanted - actual)).sum(dim=1).mean()
        same = (actual.argmax(dim=1) == wanted.argmax(dim=1)).float().mean()
        totals += torch.stack([divergence, torch.nn.functional.nll_loss(actual[:-1], tokens[1:]), same])
    kl, loss, same_top_token = (totals / len(windows)).tolist()
    return Quality(kl, math.exp(loss), same_top_token)


def _main(variant: str, original: str, text: str, settings: str | None = None) -> None:
    checkpoint = Checkpoint(original)
    if Path(text).suffix.lower() in JSON_SUFFIXES:
        windows = read_calibration(text, checkpoint, _WINDOWS, _LENGTH)
    else:
        tokens = checkpoint.tokenizer.encode(Path(text).read_text(encoding="utf-8-sig"), add_special_tokens=True)
        windows = torch.tensor(tokens[: min(_WINDOWS, len(tokens) // _LENGTH) * _LENGTH]).view(-1, _LENGTH)
    if settings is None:
        print(json.dumps(asdict(compare_weights(variant, original, windows))))
    else:
        print(json.dumps(asdict(compare_served(variant, original, windows, **json.loads(settings)))))


if __name__ == "__main__":
    _main(*sys.argv[1:])
