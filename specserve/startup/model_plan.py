"""How a model will be held in memory, decided before its weights are read."""

import copy
import logging
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from specserve import sample_text
from specserve.checkpoint.scheme import Scheme, fitting_group_size
from specserve.checkpoint.sources import Overrides
from specserve.config.engine import EngineConfig
from specserve.config.limits import Windows
from specserve.distributed.tp_group import TPGroup
from specserve.errors import ConfigError
from specserve.files.records import read_text
from specserve.kernel_checks.suites import ModelShapes
from specserve.models.checkpoint import Checkpoint
from specserve.models.loaded import LoadedModel
from specserve.models.precision import Precision
from specserve.runner.kv_layout import paged_windows
from specserve.runner.model_runner import activation_bytes
from specserve.startup.fp8_cache import Fp8Cache
from specserve.startup.lora_plan import LoraPlan
from specserve_kernels.ops import Backend
from specserve_kernels.quantized import FLOAT8

logger = logging.getLogger(__name__)

# In nats a token: about what plain rounding to 4 bits costs a small model, and far more than a healthy cache does.
MAX_FP8_CACHE_KL = 0.25
_KV_TYPES = {"fp8_e4m3": torch.float8_e4m3fn, "fp8_e5m2": torch.float8_e5m2}


def scheme_at_load(quantization: str | None, checkpoint: Checkpoint) -> Scheme | None:
    if quantization is None or (checkpoint.format and quantization in checkpoint.format.names):
        return None
    if checkpoint.format:
        raise ConfigError(
            f"quantization is {quantization}, but {checkpoint.name} is quantized as {checkpoint.format.names[0]}; "
            "leave the setting out"
        )
    if quantization == "rtn":
        return Scheme(
            4, fitting_group_size(checkpoint.model_config.input_widths) or 32, False, scale_dtype=checkpoint.dtype()
        )
    if quantization in ("int8", "fp8"):
        return Scheme(8, is_float=quantization == "fp8", scale_dtype=checkpoint.dtype())
    raise ConfigError(
        f"quantization is {quantization}, but {checkpoint.name} is not quantized; run specserve quantize first, "
        "or choose rtn, int8 or fp8, which quantize at load"
    )


def check_parallel_size(ranks: int, checkpoint: Checkpoint) -> None:
    if ranks not in (sizes := checkpoint.model_config.parallel_sizes):
        listed = ", ".join(map(str, sizes))
        raise ConfigError(f"tensor_parallel_size {ranks} does not divide {checkpoint.name}; these do: {listed}")


def check_target(config: EngineConfig, checkpoint: Checkpoint) -> None:
    check_parallel_size(config.tensor_parallel_size, checkpoint)
    if config.kv_compression and checkpoint.model_config.recurrent_layers:
        raise ConfigError(f"kv_compression does not work with the recurrent layers of {checkpoint.name}; leave it out")


def _overrides(config: EngineConfig) -> Overrides:
    template = config.chat_template
    if pinned := config.pinned_files:
        return Overrides(config.hf_overrides, config.tokenizer, pinned.chat_templates, config.download_dir, pinned)
    if template is not None and "{" not in template:  # as in vLLM, it is a template or the file that holds one
        template = read_text(Path(template).expanduser())
        if "{" not in template:
            raise ConfigError(f"{config.chat_template} holds no Jinja template")
    return Overrides(config.hf_overrides, config.tokenizer, template, config.download_dir)


@dataclass(frozen=True)
class ModelPlan:
    checkpoint: Checkpoint
    precision: Precision
    kv_dtype: torch.dtype
    is_drafter: bool = False
    loading_workers: int = 1
    ranks: int = 1
    windows: Windows | None = None
    lora: LoraPlan | None = None

    @classmethod
    def for_target(cls, config: EngineConfig) -> Self:
        vet = partial(check_target, config)
        checkpoint = Checkpoint(config.model, config.revision, config.has_dummy_weights, vet, _overrides(config))
        return cls.for_checkpoint(checkpoint, config)

    @classmethod
    def for_checkpoint(cls, checkpoint: Checkpoint, config: EngineConfig) -> Self:
        checkpoint = copy.copy(checkpoint)
        checkpoint.model_config = checkpoint.model_config.for_context(config.max_model_len)
        dtype, ranks = checkpoint.dtype(config.dtype), config.tensor_parallel_size
        scheme = scheme_at_load(config.quantization, checkpoint)
        cache = config.kv_cache_dtype
        if cache == "auto" and checkpoint.format and checkpoint.format.wants_fp8_cache:
            cache = "fp8_e4m3"
        kv_dtype = dtype if cache == "auto" else _KV_TYPES.get(cache) or getattr(torch, cache)
        precision = Precision(dtype, scheme, round_activations=config.quantize_activations)
        windows = paged_windows(checkpoint.model_config, ranks)
        if windows and config.kv_budget and config.kv_budget < windows.tokens:
            windows = None  # compression then bounds the sliding layers more tightly than their window does
        lora = LoraPlan.of(config, checkpoint, dtype) if config.has_lora else None
        return cls(checkpoint, precision, kv_dtype, False, config.max_parallel_loading_workers, ranks, windows, lora)

    def __str__(self) -> str:
        layout, scheme = self.checkpoint.format, self.precision.layers
        rounded = scheme and scheme.number_type
        weights = layout.names[0] if layout else rounded or self.precision.dtype
        return f"{self.checkpoint.name} with {weights} weights and {self.kv_dtype} KV".replace(" torch.", " ")

    @property
    def shapes(self) -> ModelShapes:
        checkpoint = self.checkpoint
        return ModelShapes(checkpoint.model_config, self.precision, self.kv_dtype, checkpoint.format, self.ranks)

    @property
    def rounds_activations(self) -> bool:
        """Whether on a CPU activations may become integers, which they do where they meet integer or FP4 weights."""
        scheme = self.precision.layers
        has_integers = not scheme.is_float if scheme else any(not kind.is_floating_point for kind in self._stored())
        return self.precision.round_activations and has_integers

    @property
    def narrows_activations(self) -> bool:
        """Whether on a GPU with FP8 arithmetic activations may become FP8, to meet such weights."""
        scheme = self.precision.layers
        has_fp8 = scheme.is_float if scheme else FLOAT8 in self._stored(".weight")  # NVFP4's scales are FP8 too
        return self.precision.round_activations and has_fp8

    def _stored(self, suffix: str = "") -> Iterator[torch.dtype]:
        tensors = self.checkpoint.tensors
        return (tensors.dtype(name) for name in (tensors if self.checkpoint.format else ()) if name.endswith(suffix))

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        """On one rank. Shares and what is gathered of them take about twice the buffers."""
        buffers = activation_bytes(
            self.checkpoint.model_config, max_num_tokens, min(max_num_tokens, max_num_logits) * min(2, self.ranks)
        )
        adapters = self.lora.nbytes if self.lora else 0
        return self.checkpoint.weight_bytes(self.precision) // self.ranks + adapters + buffers * min(2, self.ranks)

    def kv_bytes_per_token(self) -> int:
        """In one KV cache group, on one rank."""
        specs = self.checkpoint.model_config.cache_specs(self.kv_dtype, self.ranks)
        return sum(spec.bytes_per_token for spec in specs if not (self.windows and spec.window))

    def state_bytes(self, backend: Backend, max_draft_tokens: int) -> int:
        """Of one request in all recurrent layers, on one rank."""
        model_config = self.checkpoint.model_config
        if not (spec := model_config.state_spec(self.ranks)):
            return 0
        layer_bytes = backend.recurrent_ops.layer_bytes(spec, self.precision.dtype, max_draft_tokens)
        return len(model_config.recurrent_layers) * layer_bytes

    def load(self, backend: Backend, tp_group: TPGroup | None = None) -> LoadedModel:
        return self.calibrated(self.load_weights(backend, tp_group))

    def load_weights(self, backend: Backend, tp_group: TPGroup | None = None) -> LoadedModel:
        """It only reads and packs. The model may run once it is `calibrated`."""
        tp_group = tp_group or TPGroup()
        lora = self.lora.limits if self.lora else None
        weights = self.checkpoint.load_weights(backend, self.precision, self.loading_workers, tp_group, lora)
        tp_group.rendezvous()
        return LoadedModel(
            self.checkpoint.model_config, weights, backend, self.kv_dtype, None, self.is_drafter, tp_group, self.windows
        )

    def calibrated(self, model: LoadedModel) -> LoadedModel:
        return replace(model, kv_scales=self._fp8_scales(model)) if self.kv_dtype.itemsize == 1 else model

    def _fp8_scales(self, model: LoadedModel) -> list[torch.Tensor]:
        checkpoint = self.checkpoint
        text = checkpoint.tokenizer.encode(sample_text.read().held_out[0], add_special_tokens=True)
        tokens = [token for token in text if token < checkpoint.num_tokens]
        scales, divergence = Fp8Cache(model, tokens).calibrate()
        logger.info("FP8 KV of %s: KL %.4f from an exact cache, on a sample text", checkpoint.name, divergence)
        if not (self.is_drafter or checkpoint.is_dummy or divergence <= MAX_FP8_CACHE_KL):
            raise ConfigError(
                f"an FP8 KV cache would spoil {checkpoint.name}: its KL from an exact cache is {divergence:.2f} "
                f"on a sample text, and the limit is {MAX_FP8_CACHE_KL}; set kv_cache_dtype to bfloat16"
            )
        return scales
