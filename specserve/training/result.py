"""What a finished training returns."""

from dataclasses import dataclass
from pathlib import Path

_LEAST_SPEEDUP = 1.02  # a smaller one is noise


@dataclass(frozen=True)
class TrainDraftResult:
    path: Path
    kind: str  # eagle3, dflash, mtp or draft_model
    started_from: str | None  # the drafter that was adapted
    generated_tokens: int
    trained_tokens: int  # a token counts once for each epoch
    # On held-out prompts, for each depth of a draft: the share of guesses that is accepted, given those before it.
    acceptance: list[float]
    acceptance_before: list[float]
    baseline: str  # what the server would draft with otherwise
    baseline_tokens_per_second: float
    tokens_per_second: float

    @property
    def speedup(self) -> float:
        return self.tokens_per_second / self.baseline_tokens_per_second

    @property
    def is_faster(self) -> bool:
        return self.speedup >= _LEAST_SPEEDUP
