"""What a finished quantization leaves beside its weights, and returns."""

from dataclasses import dataclass, field
from pathlib import Path

RECORD_FILE = "specserve_quantization.json"
RECORD_VERSION = 1


@dataclass(frozen=True)
class QuantizeResult:
    path: Path
    method: str
    format: str
    size_bytes: int  # of the tensors
    original_size_bytes: int
    kl: float  # from the original, in nats a token, on a short bundled text; of the weights alone
    layer_errors: list[float]  # of each layer's output on that text, relative to the original's
    matrices_in_8_bits: list[str] = field(default_factory=list)  # that max_kl or max_size chose
    validation_kl: float | None = None  # with max_kl: on the calibration text that was set aside
