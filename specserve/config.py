"""The engine's settings. Flags, config files and `LLM`'s keywords all arrive here, and are checked here."""

import difflib
import json
import os
import re
import reprlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from typing import Any, Self

from specserve.errors import ConfigError

MAX_DRAFT_TOKENS = 64
DEFAULT_DRAFT_CAP = 32
DEFAULT_CORPUS_TOKENS = 1 << 18
MAX_THREADS = 1024

_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_KV_CACHE_DTYPES = ("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2")
_QUANTIZATIONS = (
    *("awq", "gptq", "compressed-tensors", "rtn", "int8", "fp8"),
    *("awq_marlin", "auto_awq", "gptq_marlin", "auto_gptq"),  # vLLM's names for its kernels
)
_SPEC_METHODS = ("auto", "none", "ngram", "suffix", "draft_model", "self", "eagle3", "dflash")
_METHODS_WITH_A_MODEL = ("draft_model", "eagle3", "dflash")
_SPECULATIVE_KEYS = (
    *("method", "model", "revision", "quantization", "num_speculative_tokens"),
    *("prompt_lookup_min", "prompt_lookup_max", "suffix_decoding_corpus_tokens"),
)
# As in vLLM: lower case counts in thousands, upper case in 1024s.
_SUFFIXES = {"": 1, "k": 10**3, "m": 10**6, "g": 10**9, "t": 10**12, "K": 2**10, "M": 2**20, "G": 2**30, "T": 2**40}


def integer(name: str, value: object, low: int, high: int) -> int:
    parsed = value
    if isinstance(value, str) and (match := re.fullmatch(r"(-?\d{1,20}(?:\.\d{1,9})?)([kmgtKMGT]?)", value.strip())):
        exact = Decimal(match[1]) * _SUFFIXES[match[2]]
        parsed = int(exact) if match[2] or exact == int(exact) else None
    if isinstance(parsed, bool) or not isinstance(parsed, int) or not low <= parsed <= high:
        raise ConfigError(f"{name} must be an integer from {low} to {high}, got {reprlib.repr(value)}")
    return parsed


def number(name: str, value: Any, low: float, high: float) -> float:
    try:
        if not isinstance(value, bool) and low <= (parsed := float(value)) <= high:
            return parsed
    except (TypeError, ValueError, OverflowError):
        pass
    raise ConfigError(f"{name} must be a number from {low:g} to {high:g}, got {reprlib.repr(value)}")


def text(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise ConfigError(f"{name} must be a non-empty string, got {reprlib.repr(value)}")
    return str(value)


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise ConfigError(f"{name} must be true or false, got {reprlib.repr(value)}")
    return value


def refuse_unknown(what: str, given: Iterable[object], known: Collection[str], listed: str = "") -> None:
    """`listed` says where to find the known names, if they are too many to show."""
    for name in given:
        if name not in known:
            close = difflib.get_close_matches(str(name), known, n=1)
            hint = f"did you mean {close[0]}?" if close else listed or f"supported: {', '.join(known)}"
            raise ConfigError(f"unsupported {what} {reprlib.repr(name)}; {hint}")


def optional_integer(name: str, value: object, low: int, high: int) -> int | None:
    return None if value is None else integer(name, value, low, high)


def choice(name: str, value: object, choices: Collection[str]) -> str:
    chosen = str(value).strip().lower().removeprefix("torch.")
    refuse_unknown(name, [chosen], choices)
    return chosen


def _mapping(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{name} is not valid JSON: {error}") from error
    if value is not None and not isinstance(value, Mapping):
        raise ConfigError(f"{name} must be a JSON object, got {reprlib.repr(value)}")
    return {key: entry for key, entry in (value or {}).items() if entry is not None}


@dataclass(frozen=True)
class SpeculationConfig:
    method: str
    lookup: bool
    model: str | None
    revision: str | None
    quantization: str | None  # of that model
    max_tokens: int
    pinned: bool  # always draft `max_tokens`, whether or not it pays
    lookup_min: int | None
    lookup_max: int | None
    corpus_tokens: int  # of earlier requests, for lookup


@dataclass
class EngineConfig:
    """A limit that is None is chosen to fit the others, the model and the machine."""

    model: str
    revision: str | None = None
    dtype: str = "auto"
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    block_size: int = 16
    kv_cache_memory_bytes: int | None = None
    enable_prefix_caching: bool = True
    spec_method: str | None = None
    spec_model: str | None = None
    spec_tokens: int | None = None
    speculative_config: dict[str, Any] = field(default_factory=dict)
    generation_config: str = "auto"
    override_generation_config: dict[str, Any] = field(default_factory=dict)
    seed: int | None = None
    threads: int | None = None
    cpu_isa: str | None = None
    quantization: str | None = None
    quantize_activations: bool = True
    kv_cache_dtype: str = "auto"
    device: str = "auto"
    gpu_memory_utilization: float = 0.9
    enforce_eager: bool = False
    load_format: str = "auto"
    spec_drafter: str | None = None
    speculation: SpeculationConfig = field(init=False)

    @classmethod
    def setting_names(cls) -> list[str]:
        return [setting.name for setting in fields(cls) if setting.init]

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        refuse_unknown("setting", settings, cls.setting_names())
        if settings.get("model") is None:
            raise ConfigError("no model given: name a hub id or a folder")
        return cls(**{name: value for name, value in settings.items() if value is not None})

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.setting_names()}

    def for_large_batches(self) -> Self:
        """There a draft model hardly runs, so one that nobody named is not worth loading."""
        is_found = self.speculation.method == "auto" and self.speculation.model is None
        return replace(self, spec_method="ngram") if is_found else self

    @property
    def has_dummy_weights(self) -> bool:
        return self.load_format == "dummy"

    def __post_init__(self) -> None:
        self.model = text("model", self.model)
        self.revision = None if self.revision is None else text("revision", self.revision)
        dtype = choice("dtype", self.dtype, ("auto", "bfloat16", "float16", "float32", *_DTYPE_ALIASES))
        self.dtype = _DTYPE_ALIASES.get(dtype, dtype)
        if str(self.max_model_len).lower() in ("auto", "-1"):
            self.max_model_len = None
        self.max_model_len = optional_integer("max_model_len", self.max_model_len, 2, 2**24)
        self.max_num_seqs = optional_integer("max_num_seqs", self.max_num_seqs, 1, 2**14)
        self.max_num_batched_tokens = optional_integer("max_num_batched_tokens", self.max_num_batched_tokens, 1, 2**20)
        self.block_size = int(choice("block_size", self.block_size, ("8", "16", "32")))
        self.kv_cache_memory_bytes = optional_integer("kv_cache_memory_bytes", self.kv_cache_memory_bytes, 1, 2**50)
        boolean("enable_prefix_caching", self.enable_prefix_caching)
        if self.quantization is not None:
            quantization = choice("quantization", self.quantization, (*_QUANTIZATIONS, "none"))
            self.quantization = None if quantization == "none" else quantization
        boolean("quantize_activations", self.quantize_activations)
        kv_cache_dtype = choice("kv_cache_dtype", self.kv_cache_dtype, _KV_CACHE_DTYPES)
        self.kv_cache_dtype = "fp8_e4m3" if kv_cache_dtype == "fp8" else kv_cache_dtype
        self.speculative_config = _mapping("speculative_config", self.speculative_config)
        self.generation_config = choice("generation_config", self.generation_config, ("auto", "vllm"))
        self.override_generation_config = _mapping("override_generation_config", self.override_generation_config)
        self.seed = optional_integer("seed", self.seed, -(2**63), 2**64 - 1)
        self.threads = optional_integer("threads", self.threads, 1, MAX_THREADS)
        self.cpu_isa = None if self.cpu_isa is None else text("cpu_isa", self.cpu_isa).lower()
        self.device = choice("device", self.device, ("auto", "cpu", "cuda"))
        self.gpu_memory_utilization = number("gpu_memory_utilization", self.gpu_memory_utilization, 0.001, 1)
        boolean("enforce_eager", self.enforce_eager)
        self.load_format = choice("load_format", self.load_format, ("auto", "dummy"))
        self.spec_drafter = None if self.spec_drafter is None else text("spec_drafter", self.spec_drafter)
        self.speculation = self._resolve_speculation()

    def _resolve_speculation(self) -> SpeculationConfig:
        """The shorthand settings beat their counterparts in `speculative_config`."""
        given = self.speculative_config
        refuse_unknown("speculative_config key", given, _SPECULATIVE_KEYS)
        method = choice("spec_method", self.spec_method or given.get("method", "auto"), _SPEC_METHODS)
        model = self.spec_model or given.get("model")
        if model in ("ngram", "[ngram]"):  # vLLM's older way to ask for lookup
            model, method = None, "ngram" if method == "auto" else method
        if method in _METHODS_WITH_A_MODEL and model is None:
            raise ConfigError(f"spec_method {method} needs a spec_model")
        if method == "self" and model is not None:
            raise ConfigError("spec_method self makes its own copy; to draft with spec_model, leave the method out")

        pinned = optional_integer("spec_tokens", self.spec_tokens, 0, MAX_DRAFT_TOKENS)
        cap = optional_integer("num_speculative_tokens", given.get("num_speculative_tokens"), 0, MAX_DRAFT_TOKENS)
        if pinned is not None and cap is not None and pinned > cap:
            raise ConfigError(f"spec_tokens ({pinned}) exceeds the cap num_speculative_tokens ({cap})")
        max_tokens = next(count for count in (pinned, cap, DEFAULT_DRAFT_CAP) if count is not None)
        if max_tokens == 0:
            method = "none"

        lookup_max = optional_integer("prompt_lookup_max", given.get("prompt_lookup_max"), 1, 64)
        corpus, quantization = (
            given.get("suffix_decoding_corpus_tokens", DEFAULT_CORPUS_TOKENS),
            given.get("quantization"),
        )
        return SpeculationConfig(
            method=method,
            lookup=method in ("auto", "ngram", "suffix", "self"),
            model=text("spec_model", model)
            if model is not None and method in ("auto", *_METHODS_WITH_A_MODEL)
            else None,
            revision=text("the drafter's revision", given["revision"]) if "revision" in given else None,
            quantization=None
            if quantization is None
            else choice("drafter quantization", quantization, ("int8", "rtn", "none")),
            max_tokens=max_tokens,
            pinned=pinned is not None,
            lookup_min=optional_integer("prompt_lookup_min", given.get("prompt_lookup_min"), 1, lookup_max or 64),
            lookup_max=lookup_max,
            corpus_tokens=integer("suffix_decoding_corpus_tokens", corpus, 0, 1 << 24),
        )
