"""The settings of a training. Its flags and the keywords of `train_draft` follow from these fields."""

import re
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated

from specserve.config.checks import text
from specserve.config.setting import Setting, check_settings, integer_in
from specserve.errors import ConfigError

SHORTEST_SECONDS, LONGEST_SECONDS = 1, 30 * 86400
# Those of the engine's settings that shape the target's replies, and those that only say where it runs.
TARGET_SETTINGS = (
    *("revision", "dtype", "quantization", "quantize_activations", "kv_cache_dtype"),
    *("tokenizer", "chat_template", "hf_overrides"),
)
ENGINE_SETTINGS = (*TARGET_SETTINGS, "download_dir", "device", "threads", "cpu_isa", "gpu_memory_utilization")

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_PART = r"(\d{1,9}(?:\.\d{1,9})?)\s*(d(?:ays?)?|h(?:ours?|rs?)?|m(?:in(?:ute)?s?)?|s(?:ec(?:ond)?s?)?)\s*"


def duration(name: str, value: object) -> float:
    """In seconds. Text must name its unit, since 2 could mean hours as well as seconds."""
    seconds: float | None = None
    if isinstance(value, timedelta):
        seconds = value.total_seconds()
    elif isinstance(value, int | float) and not isinstance(value, bool):
        seconds = value
    elif isinstance(value, str) and re.fullmatch(f"(?:{_PART}){{1,4}}", value.strip().lower()):
        seconds = sum(float(count) * _UNITS[unit[0]] for count, unit in re.findall(_PART, value.lower()))
    if seconds is None or not SHORTEST_SECONDS <= seconds <= LONGEST_SECONDS:
        raise ConfigError(f"{name} must be a duration from 1s to 30d, such as 20m, 2h or 1h30m, got {value!r}")
    return float(seconds)


def duration_text(seconds: float) -> str:
    minutes = round(seconds / 60)
    return f"{seconds:.0f}s" if seconds < 120 else f"{minutes}m" if minutes < 120 else f"{minutes / 60:.1f}h"


@dataclass
class TrainingSettings:
    data: Annotated[
        str | None,
        Setting(
            text,
            "SOURCE",
            "The prompts or chats for the model to answer: a text file with one on each line, a JSON Lines file, a hub "
            "data set or a folder of recorded traffic. By default the model writes its own prompts.",
        ),
    ] = None
    time: Annotated[
        float | str | timedelta, Setting(duration, "DURATION", "How long the whole command runs, such as 20m or 2h.")
    ] = "1h"
    max_disk: Annotated[
        int | str,
        Setting(
            integer_in(1 << 16, 1 << 50),
            "SIZE",
            "The most disk space for the model's replies and hidden states. At most half of the free space is used.",
        ),
    ] = "32G"
    seed: Annotated[int, Setting(integer_in(0, 2**32), "N", "The random seed for the replies and the training.")] = 0

    def __post_init__(self) -> None:
        check_settings(self)

    @property
    def seconds(self) -> float:
        return duration("time", self.time)
