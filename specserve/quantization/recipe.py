"""The settings of a quantization. Flags, recipe files and Python's keywords all follow from `Recipe`'s fields."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Annotated, Any, Self

from specserve.config.checks import choice, integer, refuse_unknown, text
from specserve.config.files import read_config
from specserve.config.setting import Setting, check_settings, declared, integer_in, number_in, one_of, switch
from specserve.errors import ConfigError

FOUR_BIT_METHODS = ("auto", "awq", "gptq", "rtn")
FP4_METHODS = ("nvfp4", "mxfp4")
METHODS = (*FOUR_BIT_METHODS, *FP4_METHODS, "int8", "fp8", "none")
_HIGH_EFFORT_METHODS = ("auto", "awq", "gptq", *FP4_METHODS)
FORMATS = ("awq", "gptq", "compressed-tensors")
PER_OUTPUT = -1  # as a group size
MAX_CALIBRATION_TOKENS = 1 << 22


def _format(name: str, value: object) -> str:
    return choice(name, str(value).replace("_", "-"), FORMATS)


def _group_size(name: str, value: object) -> int:
    size = integer(name, value, PER_OUTPUT, 2**20)
    if size != PER_OUTPUT and (size == 0 or size % 16):
        raise ConfigError(f"{name} must be -1 or a multiple of 16, got {size}")
    return size


@dataclass
class Recipe:
    """A setting that is None is chosen to fit the model and the device."""

    method: Annotated[
        str,
        Setting(
            one_of(*METHODS),
            "NAME",
            "The quantization method. auto, awq, gptq and rtn write 4-bit integers; nvfp4 and mxfp4 write 4-bit "
            "floats; int8 and fp8 write 8-bit weights; none only calibrates the KV cache.",
        ),
    ] = "auto"
    format: Annotated[
        str | None,
        Setting(
            _format, "NAME", "The checkpoint format: awq, gptq or compressed-tensors. Default: one that vLLM can load."
        ),
    ] = None
    group_size: Annotated[
        int | None,
        Setting(
            _group_size,
            "G",
            "The number of input channels that share a scale; -1 gives one scale per output channel. Default: for 4 "
            "bits, a size that divides the model's widths; for 8 bits, -1.",
        ),
    ] = None
    symmetric: Annotated[
        bool | None, switch("Quantize without zero points. Default: on for 8 bits and for --format gptq.")
    ] = None
    kv_cache_dtype: Annotated[
        str,
        Setting(
            one_of("auto", "fp8", "fp8_e4m3", aliases={"fp8_e4m3": "fp8"}),
            "TYPE",
            "With fp8, also calibrate the scales of an FP8 KV cache.",
        ),
    ] = "auto"
    calibration: Annotated[
        str | None,
        Setting(
            text,
            "SOURCE",
            "The calibration data: a text file, a JSON Lines file, a hub data set or a folder of recorded traffic. "
            "By default the model generates its own text.",
        ),
    ] = None
    num_samples: Annotated[
        int | None,
        Setting(integer_in(1, 2**16), "N", "The number of calibration sequences. Default: 32 on a CPU, 128 on a GPU."),
    ] = None
    seq_len: Annotated[
        int | None,
        Setting(
            integer_in(2, 2**16),
            "L",
            "The number of tokens in each calibration sequence. Default: 512 on a CPU, 1024 on a GPU.",
        ),
    ] = None
    damping: Annotated[
        float | None,
        Setting(
            number_in(0, 1),
            "X",
            "The damping that is added to the Hessians. Default: chosen from the number of calibration tokens.",
        ),
    ] = None
    seed: Annotated[
        int, Setting(integer_in(0, 2**32), "N", "The random seed for the calibration text that the model generates.")
    ] = 0
    device: Annotated[
        str,
        Setting(
            one_of("auto", "cpu", "cuda"),
            "NAME",
            "The device to quantize on: cpu or cuda. With auto, a GPU is used if there is one.",
        ),
    ] = "auto"
    effort: Annotated[
        str,
        Setting(
            one_of("normal", "high"),
            "LEVEL",
            "normal or high. High effort takes several times as long, and loses less at the same size.",
        ),
    ] = "normal"
    max_kl: Annotated[
        float | None,
        Setting(
            number_in(1e-9, 100),
            "X",
            "Give 8 bits to as few matrices as it takes to keep the KL from the original within X nats a token. "
            "The KL is measured on calibration text that is set aside.",
        ),
    ] = None
    max_size: Annotated[
        int | None,
        Setting(
            integer_in(1, 2**50),
            "BYTES",
            "Give 8 bits to the most sensitive matrices, as far as the weights' files stay within this size, "
            "such as 5G or 126M.",
        ),
    ] = None
    threads: Annotated[
        int | None,
        Setting(integer_in(1, 1024), "N", "The number of CPU threads. Default: the number of usable physical cores."),
    ] = None

    @classmethod
    def read(cls, file: str | None, settings: Mapping[str, Any]) -> Self:
        """`settings` beat those in the file, which may also be the name of a bundled recipe."""
        stored = {} if file is None else read_config(text("recipe", file), "recipe", "configs/recipes")
        names = list(declared(cls))
        refuse_unknown("setting in the recipe", stored, names)
        refuse_unknown("setting", settings, names)
        return cls(
            **{name: value for given in (stored, settings) for name, value in given.items() if value is not None}
        )

    @property
    def calibrates_kv(self) -> bool:
        return self.kv_cache_dtype == "fp8"

    @property
    def has_target(self) -> bool:
        return self.max_kl is not None or self.max_size is not None

    def decisive_settings(self) -> dict[str, Any]:
        """Those that shape the result. Later ones are left out at their defaults, so older runs still resume."""
        unused = {"effort": "normal", "max_kl": None, "max_size": None, "threads": self.threads}
        return {name: value for name, value in asdict(self).items() if (name, value) not in unused.items()}

    def __post_init__(self) -> None:
        check_settings(self)
        if self.method == "none" and not self.calibrates_kv:
            raise ConfigError("the method none leaves the weights as they are, so it needs kv_cache_dtype fp8")
        self.format = self._resolve_format()
        self.symmetric = self._resolve_symmetric()
        if self.group_size not in (None, PER_OUTPUT) and self.method in ("fp8", "none"):
            raise ConfigError(f"the method {self.method} has no groups; leave group_size out")
        if self.effort == "high" and self.method not in _HIGH_EFFORT_METHODS:
            raise ConfigError(f"effort high needs one of the methods {', '.join(_HIGH_EFFORT_METHODS)}")
        if self.has_target and self.method not in FOUR_BIT_METHODS:
            raise ConfigError(f"max_kl and max_size need one of the methods {', '.join(FOUR_BIT_METHODS)}")

    def _resolve_format(self) -> str:
        if self.format is None:
            is_plain_awq = self.method == "awq" and not self.calibrates_kv and not self.has_target
            return "awq" if is_plain_awq else "compressed-tensors"
        if self.format != "compressed-tensors" and self.has_target:
            raise ConfigError(f"the format {self.format} cannot mix 4 and 8 bits; use compressed-tensors")
        if self.format != "compressed-tensors" and self.calibrates_kv:
            raise ConfigError(f"the format {self.format} cannot hold KV scales; use compressed-tensors")
        if self.format != "compressed-tensors" and self.method not in FOUR_BIT_METHODS:
            raise ConfigError(f"the method {self.method} needs the format compressed-tensors")
        return self.format

    def _resolve_symmetric(self) -> bool:
        if self.symmetric is None:
            # vLLM reads GPTQ's format only without zero points.
            return self.method not in FOUR_BIT_METHODS or self.format == "gptq"
        if self.symmetric and self.format == "awq":
            raise ConfigError("the format awq always has zero points, so it cannot be symmetric")
        if not self.symmetric and self.method in ("fp8", *FP4_METHODS):
            raise ConfigError(f"the method {self.method} is always symmetric")
        return self.symmetric
