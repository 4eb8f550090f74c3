"""The settings of a quantization. Flags, recipe files and Python's keywords all arrive here, and are checked here."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, Self

from specserve.config.checks import boolean, choice, integer, number, optional_integer, refuse_unknown, text
from specserve.config.files import read_config
from specserve.errors import ConfigError

FOUR_BIT_METHODS = ("auto", "awq", "gptq", "rtn")
METHODS = (*FOUR_BIT_METHODS, "int8", "fp8", "none")
FORMATS = ("awq", "gptq", "compressed-tensors")
PER_OUTPUT = -1  # as a group size
MAX_CALIBRATION_TOKENS = 1 << 22


@dataclass
class Recipe:
    """A setting that is None is chosen to fit the model and the device."""

    method: str = "auto"
    format: str | None = None
    group_size: int | None = None
    symmetric: bool | None = None
    kv_cache_dtype: str = "auto"
    calibration: str | None = None
    num_samples: int | None = None
    seq_len: int | None = None
    damping: float | None = None
    seed: int = 0
    device: str = "auto"

    @classmethod
    def read(cls, file: str | None, settings: Mapping[str, Any]) -> Self:
        """`settings` beat those in the file, which may also be the name of a bundled recipe."""
        stored = {} if file is None else read_config(text("recipe", file), "recipe", "configs/recipes")
        names = [setting.name for setting in fields(cls)]
        refuse_unknown("setting in the recipe", stored, names)
        refuse_unknown("setting", settings, names)
        return cls(
            **{name: value for given in (stored, settings) for name, value in given.items() if value is not None}
        )

    @property
    def calibrates_kv(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    def __post_init__(self) -> None:
        self.method = choice("method", self.method, METHODS)
        cache = choice("kv_cache_dtype", self.kv_cache_dtype, ("auto", "fp8", "fp8_e4m3"))
        self.kv_cache_dtype = cache.removesuffix("_e4m3")
        if self.method == "none" and not self.calibrates_kv:
            raise ConfigError("the method none leaves the weights as they are, so it needs kv_cache_dtype fp8")
        self.format = self._format()
        self.symmetric = self._symmetric()
        self.group_size = optional_integer("group_size", self.group_size, PER_OUTPUT, 2**20)
        if self.group_size not in (None, PER_OUTPUT):
            if not self.group_size or self.group_size % 16:
                raise ConfigError(f"group_size must be -1 or a multiple of 16, got {self.group_size}")
            if self.method in ("fp8", "none"):
                raise ConfigError(f"the method {self.method} has no groups; leave group_size out")
        self.calibration = None if self.calibration is None else text("calibration", self.calibration)
        self.num_samples = optional_integer("num_samples", self.num_samples, 1, 2**16)
        self.seq_len = optional_integer("seq_len", self.seq_len, 2, 2**16)
        self.damping = None if self.damping is None else number("damping", self.damping, 0, 1)
        self.seed = integer("seed", self.seed, 0, 2**32)
        self.device = choice("device", self.device, ("auto", "cpu", "cuda"))

    def _format(self) -> str:
        if self.format is None:
            return "awq" if self.method == "awq" and not self.calibrates_kv else "compressed-tensors"
        chosen = choice("format", str(self.format).replace("_", "-"), FORMATS)
        if chosen != "compressed-tensors" and self.calibrates_kv:
            raise ConfigError(f"the format {chosen} cannot hold KV scales; use compressed-tensors")
        if chosen != "compressed-tensors" and self.method not in FOUR_BIT_METHODS:
            raise ConfigError(f"the method {self.method} needs the format compressed-tensors")
        return chosen

    def _symmetric(self) -> bool:
        if self.symmetric is None:
            # vLLM reads GPTQ's format only without zero points.
            return self.method not in FOUR_BIT_METHODS or self.format == "gptq"
        if boolean("symmetric", self.symmetric) and self.format == "awq":
            raise ConfigError("the format awq always has zero points, so it cannot be symmetric")
        if not self.symmetric and self.method == "fp8":
            raise ConfigError("the method fp8 is always symmetric")
        return self.symmetric
