"""The engine's settings. Flags, config files and `LLM`'s keywords all arrive here, and are checked here."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Self

from specserve.checkpoint.sources import PinnedFiles
from specserve.config import vllm_settings
from specserve.config.checks import (
    boolean,
    choice,
    integer,
    mapping,
    number,
    optional_integer,
    optional_text,
    refuse_unknown,
    text,
)
from specserve.errors import ConfigError

MAX_DRAFT_TOKENS = 64
DEFAULT_DRAFT_CAP = 32
DEFAULT_CORPUS_TOKENS = 1 << 18
MAX_THREADS = 1024
MAX_RANKS = 64
MIN_KV_BUDGET = 32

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
    tokenizer: str | None = None
    chat_template: str | None = None
    hf_overrides: dict[str, Any] = field(default_factory=dict)
    download_dir: str | None = None
    max_parallel_loading_workers: int = 1
    scheduling_policy: str | None = None  # a server's default is fair; any other engine's is fcfs
    high_priority_slots: int | None = None
    enable_chunked_prefill: bool = True
    swap_space: float = 0.0  # GiB
    tensor_parallel_size: int = 1
    kv_compression: str | None = None
    kv_budget: int | None = None
    # No setting: the gate fills it in, and it goes wherever this model is loaded.
    pinned_files: PinnedFiles | None = field(default=None, repr=False, compare=False)
    speculation: SpeculationConfig = field(init=False)

    @classmethod
    def setting_names(cls) -> list[str]:
        return [setting.name for setting in fields(cls) if setting.init and setting.name != "pinned_files"]

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        refuse_unknown("setting", settings, [*cls.setting_names(), *vllm_settings.NAMES])
        if settings.get("model") is None:
            raise ConfigError("no model given: name a hub id or a folder")
        return cls(**vllm_settings.translate(settings))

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
        self.revision = optional_text("revision", self.revision)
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
        self.speculative_config = mapping("speculative_config", self.speculative_config)
        self.generation_config = choice("generation_config", self.generation_config, ("auto", "vllm"))
        self.override_generation_config = mapping("override_generation_config", self.override_generation_config)
        self.seed = optional_integer("seed", self.seed, -(2**63), 2**64 - 1)
        self.threads = optional_integer("threads", self.threads, 1, MAX_THREADS)
        self.cpu_isa = None if self.cpu_isa is None else text("cpu_isa", self.cpu_isa).lower()
        self.device = choice("device", self.device, ("auto", "cpu", "cuda"))
        self.gpu_memory_utilization = number("gpu_memory_utilization", self.gpu_memory_utilization, 0.001, 1)
        boolean("enforce_eager", self.enforce_eager)
        self.load_format = choice("load_format", self.load_format, ("auto", "dummy", "safetensors", "pt"))
        for name in ("spec_drafter", "tokenizer", "chat_template", "download_dir"):
            setattr(self, name, optional_text(name, getattr(self, name)))
        self.hf_overrides = mapping("hf_overrides", self.hf_overrides, keeps_nulls=True)
        for name, value in self.hf_overrides.items():
            if name in ("quantization_config", "compression_config"):
                raise ConfigError(f"hf_overrides cannot set {name}; it describes what the files hold")
            if name in ("rope_scaling", "rope_parameters"):
                self.hf_overrides[name] = mapping(f"{name} in hf_overrides", value)
        workers = self.max_parallel_loading_workers
        self.max_parallel_loading_workers = integer("max_parallel_loading_workers", workers, 1, MAX_THREADS)
        self.tensor_parallel_size = integer("tensor_parallel_size", self.tensor_parallel_size, 1, MAX_RANKS)
        self._check_scheduling()
        self._check_compression()
        self.speculation = self._resolve_speculation()

    def _check_scheduling(self) -> None:
        if self.scheduling_policy is not None:
            self.scheduling_policy = choice("scheduling_policy", self.scheduling_policy, ("fair", "priority", "fcfs"))
        self.high_priority_slots = optional_integer("high_priority_slots", self.high_priority_slots, 0, 2**14)
        if self.high_priority_slots and self.scheduling_policy != "priority":
            raise ConfigError("high_priority_slots needs the scheduling_policy priority")
        boolean("enable_chunked_prefill", self.enable_chunked_prefill)
        self.swap_space = number("swap_space", self.swap_space, 0, 2**20)

    def _check_compression(self) -> None:
        self.kv_budget = optional_integer("kv_budget", self.kv_budget, MIN_KV_BUDGET, 2**24)
        if self.kv_compression is None and self.kv_budget:
            raise ConfigError("kv_budget needs a kv_compression: snapkv, h2o or recent")
        method = choice("kv_compression", self.kv_compression or "none", ("snapkv", "h2o", "recent", "none"))
        self.kv_compression, self.kv_budget = (None, None) if method == "none" else (method, self.kv_budget)
        if self.kv_compression and not self.kv_budget:
            raise ConfigError("kv_compression needs a kv_budget, in tokens")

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
