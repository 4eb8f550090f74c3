"""All the tokens that a quantization reads, and what each part of them is for."""

import hashlib
import logging
from dataclasses import dataclass
from pathlib import Path

import torch

from specserve import sample_text
from specserve.checkpoint.workspace import Workspace
from specserve.errors import ConfigError
from specserve.files.samples import SourceKind, source_kind
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.calibration import read_calibration
from specserve.quantization.own_text import write_calibration, write_more
from specserve.quantization.recipe import Recipe
from specserve_quant.methods.solver import METHODS

logger = logging.getLogger(__name__)

_HELD_OUT_LENGTH = 256
_NO_TOKENS = torch.empty(0, 0, dtype=torch.long)
_VALIDATION_SHARE = 3  # one window in so many
_SPREAD_TOKENS = 1 << 18  # of a file or a data set, over which the validation windows are spread
_MORE_TEXT, _MOST_MORE_TOKENS = 5, 1 << 17  # that high effort adds: times the calibration text, and at most


@dataclass(frozen=True)
class Texts:
    """Each is [windows, positions]."""

    source: str | None
    calibration: torch.Tensor
    extended: torch.Tensor  # the same, and then what high effort adds
    validation: torch.Tensor  # from the same source, but not calibrated on; max_kl is measured on it
    held_out: torch.Tensor  # bundled, and only reported on


def held_out_tokens(checkpoint: Checkpoint) -> torch.Tensor:
    texts = [checkpoint.tokenizer.encode(text, add_special_tokens=True) for text in sample_text.read().held_out]
    texts = [[token for token in text if token < checkpoint.num_tokens] for text in texts]
    length = min(_HELD_OUT_LENGTH, checkpoint.model_config.rope.max_positions, *map(len, texts))
    return torch.tensor([text[:length] for text in texts])


def digest(tokens: torch.Tensor) -> str:
    return hashlib.sha256(tokens.numpy().astype("<i4").tobytes()).hexdigest()


class TextSource:
    def __init__(self, recipe: Recipe, checkpoint: Checkpoint) -> None:
        """Reads the user's text now, so that a fault in it is found before anything is written."""
        assert recipe.num_samples and recipe.seq_len
        self._recipe, self._checkpoint, self._length = recipe, checkpoint, recipe.seq_len
        set_aside = max(1, recipe.num_samples // (_VALIDATION_SHARE - 1)) if recipe.max_kl else 0
        self._windows = recipe.num_samples + set_aside
        self._is_needed = METHODS[recipe.method].is_calibrated or recipe.calibrates_kv or recipe.has_target
        self._tokens, self._source = _NO_TOKENS, None
        self._is_traffic = False
        if source := recipe.calibration:
            # Traffic comes in a random order already, and its other end is kept for the gate.
            is_traffic = source_kind(source) is SourceKind.TRAFFIC
            spare = _SPREAD_TOKENS // self._length if set_aside and not is_traffic else 0
            given = read_calibration(source, checkpoint, self._windows, self._length, spare)
            if self._is_needed:
                self._tokens, self._source, self._is_traffic = self._checked(given), source, is_traffic
            else:
                logger.info("The method %s takes no calibration", recipe.method)

    @property
    def identity(self) -> str:
        """A server may still be writing to a traffic folder, so a resumed run keeps the tokens that it began with."""
        return str(Path(str(self._source)).expanduser().resolve()) if self._is_traffic else digest(self._tokens)

    def texts(self, workspace: Workspace) -> Texts:
        recipe, (tokens, source) = self._recipe, self._kept_text(workspace)
        calibration, validation = self._split(tokens)
        extended = calibration
        if recipe.effort == "high":
            if "more-text" not in workspace:
                windows = max(1, min(_MORE_TEXT * len(calibration), _MOST_MORE_TOKENS // calibration.shape[1]))
                more = write_more(self._checkpoint, calibration, windows, recipe.seed + 1, recipe.device)
                workspace.save("more-text", {"tokens": more})
            extended = torch.cat([calibration, workspace.load("more-text")[0]["tokens"]])
        return Texts(source, calibration, extended, validation, held_out_tokens(self._checkpoint))

    def _split(self, tokens: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Validation takes windows that are far from those that calibrate. Within one article, the KL is far lower."""
        if not self._recipe.max_kl:
            return tokens, tokens[:0]
        used = min(len(tokens), self._windows)
        count = max(1, used // _VALIDATION_SHARE)
        calibration, rest = tokens[: used - count], tokens[used - count :]
        return calibration, rest.flip(0)[:: len(rest) // count][:count]

    def _kept_text(self, workspace: Workspace) -> tuple[torch.Tensor, str | None]:
        recipe, tokens, source = self._recipe, self._tokens, self._source
        if not self._is_needed or (source and not self._is_traffic):
            return tokens, source
        if "text" not in workspace:
            if source is None:
                tokens, source = write_calibration(
                    self._checkpoint, self._windows, self._length, recipe.seed, recipe.device
                )
            workspace.save("text", {"tokens": self._checked(tokens)}, source)
        saved, source = workspace.load("text")
        return saved["tokens"], source

    def _checked(self, tokens: torch.Tensor) -> torch.Tensor:
        if self._recipe.max_kl and len(tokens) < 2:
            raise ConfigError(
                f"max_kl needs at least two sequences of {self._length} calibration tokens, to set one aside; "
                "give more text, or a lower seq_len"
            )
        return tokens
