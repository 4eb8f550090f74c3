"""The engine's settings. Flags, config files and `LLM`'s keywords all follow from `EngineConfig`'s fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated, Any, Self

from specserve.checkpoint.sources import PinnedFiles
from specserve.config import vllm_settings
from specserve.config.checks import choice, integer, mapping, refuse_unknown, text
from specserve.config.lora import MAX_LORA_RANK, MAX_LORAS, AdapterSource, adapter_sources
from specserve.config.setting import (
    Setting,
    check_settings,
    checked_later,
    declared,
    integer_in,
    number_in,
    one_of,
    switch,
    switch_names,
)
from specserve.config.speculation import DrafterSource, SpeculationConfig, resolve_speculation
from specserve.config.spelling import respell
from specserve.errors import ConfigError

MAX_THREADS = 1024
MAX_RANKS = 64
MIN_KV_BUDGET = 32

_QUANTIZATIONS = (
    *("awq", "gptq", "compressed-tensors", "modelopt", "mxfp4", "rtn", "int8", "fp8"),
    *("awq_marlin", "auto_awq", "gptq_marlin", "auto_gptq"),  # vLLM's names for its kernels
    *("modelopt_fp4", "modelopt_mixed", "gpt_oss_mxfp4"),
)

_dtype = one_of(
    "auto", "bfloat16", "float16", "float32", "half", "float", aliases={"half": "float16", "float": "float32"}
)
_kv_cache_dtype = one_of("auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2", aliases={"fp8": "fp8_e4m3"})


def _max_model_len(name: str, value: object) -> int | None:
    return None if str(value).lower() in ("auto", "-1") else integer(name, value, 2, 2**24)


def _block_size(name: str, value: object) -> int:
    return int(choice(name, value, ("8", "16", "32")))


def _cpu_isa(name: str, value: object) -> str:
    return text(name, value).lower()


def _kv_compression(name: str, value: object) -> str:
    return choice(name, value or "none", ("snapkv", "h2o", "recent", "none"))


def _hf_overrides(name: str, value: object) -> dict[str, Any]:
    overrides = mapping(name, value, keeps_nulls=True)
    for key, entry in overrides.items():
        if key in ("quantization_config", "compression_config"):
            raise ConfigError(f"{name} cannot set {key}; it describes what the files hold")
        if key in ("rope_scaling", "rope_parameters"):
            overrides[key] = mapping(f"{key} in {name}", entry)
    return overrides


@dataclass
class EngineConfig:
    """A limit that is None is chosen to fit the others, the model and the machine."""

    model: Annotated[str, Setting(text)]
    revision: Annotated[
        str | None, Setting(text, "NAME", "The branch, tag or commit of the model on the Hugging Face Hub.")
    ] = None
    dtype: Annotated[
        str,
        Setting(
            _dtype,
            "TYPE",
            "The data type of the weights and the KV cache: bfloat16, float16 or float32. With auto, it is the "
            "checkpoint's.",
        ),
    ] = "auto"
    max_model_len: Annotated[
        int | None,
        Setting(
            _max_model_len,
            "N",
            "The maximum number of tokens in a prompt and its output together. Default: the model's context length, "
            "or as many as the KV cache holds.",
        ),
    ] = None
    max_num_seqs: Annotated[
        int | None,
        Setting(
            integer_in(1, 2**14),
            "N",
            "The maximum number of concurrent sequences (n=4 counts as four). It is capped by "
            "--max-num-batched-tokens and by the number of KV blocks. Default: 64 on a CPU, 256 on a GPU.",
        ),
    ] = None
    max_num_batched_tokens: Annotated[
        int | None,
        Setting(
            integer_in(1, 2**20),
            "N",
            "The maximum number of tokens in one step, draft tokens included. Default: 256 on a CPU, 2048 on a GPU.",
        ),
    ] = None
    block_size: Annotated[int, Setting(_block_size, "N", "The number of tokens in a KV cache block: 8, 16 or 32.")] = 16
    kv_cache_memory_bytes: Annotated[
        int | None,
        Setting(
            integer_in(1, 2**50),
            "SIZE",
            "The memory for the KV caches of the model and its drafter, such as 2G. Default: up to 4G on a CPU; on a "
            "GPU, what --gpu-memory-utilization leaves.",
        ),
    ] = None
    enable_prefix_caching: Annotated[
        bool, switch("Reuse the KV cache of earlier requests that start with the same tokens.")
    ] = True
    spec_method: Annotated[
        str | None,
        Setting(
            checked_later,
            "METHOD",
            "The method of speculative decoding: auto, none, ngram, suffix, self, draft_model, eagle3, dflash or mtp. "
            "Default: auto, which uses n-gram lookup and the model's MTP layer or a known drafter.",
        ),
    ] = None
    spec_model: Annotated[
        str | None,
        Setting(
            checked_later,
            "MODEL",
            "A small draft model with the same tokenizer, a draft head or a Gemma 4 assistant. "
            "Default: the model's own MTP layer, or one that is known for its family.",
        ),
    ] = None
    spec_tokens: Annotated[
        int | None,
        Setting(
            checked_later,
            "N",
            "Always draft this many tokens per step. By default the number adapts to the acceptance rate and the load.",
        ),
    ] = None
    speculative_config: Annotated[
        dict[str, Any],
        Setting(
            mapping,
            "JSON",
            "Speculative decoding settings in vLLM's format. Here, num_speculative_tokens is an upper limit.",
            short="-sc",
        ),
    ] = field(default_factory=dict)
    generation_config: Annotated[
        str,
        Setting(
            one_of("auto", "vllm"),
            "SOURCE",
            "With auto, the default sampling parameters come from the model's generation_config.json. With vllm, the "
            "model's defaults are ignored. With a folder, they come from the generation_config.json in it.",
        ),
    ] = "auto"
    override_generation_config: Annotated[
        dict[str, Any], Setting(mapping, "JSON", "Default sampling parameters that override the model's.")
    ] = field(default_factory=dict)
    seed: Annotated[
        int | None,
        Setting(integer_in(-(2**63), 2**64 - 1), "N", "The random seed for requests that do not set their own."),
    ] = None
    threads: Annotated[
        int | None,
        Setting(
            integer_in(1, MAX_THREADS),
            "N",
            "The number of threads for the CPU kernels. Default: the number of usable physical cores.",
        ),
    ] = None
    cpu_isa: Annotated[
        str | None,
        Setting(
            _cpu_isa,
            "NAME",
            "The instruction set of the CPU kernels: avx512_bf16, avx512_vnni, avx512, avx2, neon_dotprod or portable. "
            "Default: the fastest that the CPU supports.",
        ),
    ] = None
    quantization: Annotated[
        str | None,
        Setting(
            one_of(*_QUANTIZATIONS, "none", aliases={"none": None}),
            "METHOD",
            "For a quantized checkpoint, the method that it must have. For any other, rtn, int8 or fp8 quantizes the "
            "weights while they are loaded.",
            short="-q",
        ),
    ] = None
    quantize_activations: Annotated[
        bool, switch("Quantize the activations that are multiplied with quantized weights, where that is faster.")
    ] = True
    kv_cache_dtype: Annotated[
        str,
        Setting(
            _kv_cache_dtype,
            "TYPE",
            "The data type of the KV cache: auto, bfloat16, float16, fp8 (the same as fp8_e4m3) or fp8_e5m2.",
        ),
    ] = "auto"
    device: Annotated[
        str,
        Setting(
            one_of("auto", "cpu", "cuda"),
            "NAME",
            "The device to run on: cpu or cuda. With auto, a GPU is used if there is one.",
        ),
    ] = "auto"
    gpu_memory_utilization: Annotated[
        float,
        Setting(
            number_in(0.001, 1),
            "SHARE",
            "The fraction of the GPU's memory to use for weights, buffers and the KV cache together.",
        ),
    ] = 0.9
    enforce_eager: Annotated[bool, switch("Do not use CUDA graphs. The output stays the same.")] = False
    async_scheduling: Annotated[
        bool, switch("On a GPU, schedule the next step while this one runs. The output stays the same.")
    ] = True
    load_format: Annotated[
        str,
        Setting(
            one_of("auto", "dummy", "safetensors", "pt"),
            "NAME",
            "With auto, the checkpoint's weights are loaded. With dummy, random weights are made from config.json "
            "alone, for benchmarks.",
        ),
    ] = "auto"
    spec_drafter: Annotated[str | None, Setting(text, "MODULE:CLASS", "The Python class of a custom drafter.")] = None
    tokenizer: Annotated[
        str | None, Setting(text, "NAME", "The hub id or folder of a tokenizer to use instead of the model's.")
    ] = None
    chat_template: Annotated[
        str | None, Setting(text, "FILE", "A Jinja chat template, or the path of one, to use instead of the model's.")
    ] = None
    hf_overrides: Annotated[
        dict[str, Any], Setting(_hf_overrides, "JSON", "Values that replace those in the model's config.json.")
    ] = field(default_factory=dict)
    download_dir: Annotated[
        str | None,
        Setting(
            text, "DIR", "The folder for models that are downloaded from the hub. Default: the Hugging Face cache."
        ),
    ] = None
    max_parallel_loading_workers: Annotated[
        int, Setting(integer_in(1, MAX_THREADS), "N", "The number of checkpoint shards that are read at the same time.")
    ] = 1
    scheduling_policy: Annotated[
        str | None,
        Setting(
            one_of("fair", "priority", "fcfs"),
            "NAME",
            "The order in which requests are served: fair (short requests first), priority, or fcfs (first come, "
            "first served). Default: fair in a server, fcfs elsewhere.",
        ),
    ] = None
    high_priority_slots: Annotated[
        int | None,
        Setting(
            integer_in(0, 2**14),
            "N",
            "With the priority policy, the number of concurrent sequences that are reserved for requests with a "
            "priority below 0. Default: an eighth of --max-num-seqs.",
        ),
    ] = None
    enable_chunked_prefill: Annotated[
        bool, switch("Split the prefill of a long prompt over several steps, so that other requests keep decoding.")
    ] = True
    swap_space: Annotated[
        float, Setting(number_in(0, 2**20), "GIB", "The host memory, in GiB, for the KV cache of preempted requests.")
    ] = 0.0
    tensor_parallel_size: Annotated[
        int,
        Setting(
            integer_in(1, MAX_RANKS),
            "N",
            "The number of GPUs, or of processes on a CPU, over which the model is split.",
            short="-tp",
        ),
    ] = 1
    kv_compression: Annotated[
        str | None,
        Setting(
            _kv_compression,
            "METHOD",
            "Keep only --kv-budget tokens of each sequence in the KV cache, chosen by snapkv, h2o or recent. This "
            "changes the output.",
        ),
    ] = None
    kv_budget: Annotated[
        int | None,
        Setting(
            integer_in(MIN_KV_BUDGET, 2**24), "TOKENS", "The number of tokens per sequence that --kv-compression keeps."
        ),
    ] = None
    enable_lora: Annotated[
        bool | None, switch("Serve LoRA adapters beside the model. Turning it off also drops those of a config file.")
    ] = None
    lora_modules: Annotated[
        dict[str, AdapterSource] | None,
        Setting(
            adapter_sources,
            "NAME=PATH",
            "A PEFT folder or hub id, and the model name by which requests ask for it. It implies --enable-lora.",
            repeatable=True,
        ),
    ] = None
    max_loras: Annotated[
        int | None,
        Setting(
            integer_in(1, MAX_LORAS),
            "N",
            "The number of adapters that are held in memory. Default: those in --lora-modules, or else 8.",
        ),
    ] = None
    max_lora_rank: Annotated[
        int | None,
        Setting(
            integer_in(1, MAX_LORA_RANK),
            "N",
            "The highest rank that an adapter may have. Default: 16, or the highest in --lora-modules.",
        ),
    ] = None
    # No setting: the gate fills it in, and it goes wherever this model is loaded.
    pinned_files: PinnedFiles | None = field(default=None, repr=False, compare=False)
    speculation: SpeculationConfig = field(init=False)

    @classmethod
    def setting_names(cls) -> list[str]:
        return list(declared(cls))

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> Self:
        settings = respell(settings, switch_names(cls))
        refuse_unknown("setting", settings, [*cls.setting_names(), *vllm_settings.NAMES, *vllm_settings.OF_A_SERVER])
        if settings.get("model") is None:
            raise ConfigError("no model given: name a hub id or a folder")
        return cls(**vllm_settings.translate(settings))

    def settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.setting_names()}

    def for_large_batches(self) -> Self:
        """There a draft model hardly runs, so one that nobody named is not worth loading."""
        is_found = self.speculation.method == "auto" and self.speculation.model is None
        return replace(self, spec_method="ngram") if is_found else self

    def with_drafter(self, source: DrafterSource) -> Self:
        """The other settings of speculation stay, such as the drafter's quantization."""
        named = ("method", "model", "revision")
        others = {key: value for key, value in self.speculative_config.items() if key not in named}
        return replace(self, spec_method=source.method, spec_model=source.model, speculative_config=others)

    @property
    def has_lora(self) -> bool:
        return bool(self.enable_lora or self.lora_modules)

    @property
    def has_dummy_weights(self) -> bool:
        return self.load_format == "dummy"

    def __post_init__(self) -> None:
        check_settings(self)
        if self.high_priority_slots and self.scheduling_policy != "priority":
            raise ConfigError("high_priority_slots needs the scheduling_policy priority")
        if self.enable_lora is False:
            self.lora_modules = None
        self._resolve_compression()
        self.speculation = resolve_speculation(
            self.speculative_config, self.spec_method, self.spec_model, self.spec_tokens
        )

    def _resolve_compression(self) -> None:
        if self.kv_compression is None and self.kv_budget:
            raise ConfigError("kv_budget needs a kv_compression: snapkv, h2o or recent")
        if self.kv_compression == "none":
            self.kv_compression = self.kv_budget = None
        if self.kv_compression and not self.kv_budget:
            raise ConfigError("kv_compression needs a kv_budget, in tokens")
