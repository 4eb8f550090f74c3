"""A little text of many kinds, for calibration and for quick checks of accuracy."""

from functools import cache
from importlib import resources
from typing import NamedTuple

import yaml


class SampleText(NamedTuple):
    requests: list[str]  # for a model to answer
    openings: list[str]  # for a model to continue
    passages: list[str]  # to calibrate on, where it can do neither
    held_out: list[str]  # never calibrated on


@cache
def read() -> SampleText:
    return SampleText(**yaml.safe_load((resources.files(__name__) / "texts.yaml").read_bytes()))
