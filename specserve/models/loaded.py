"""A model whose weights are in a backend, before it has a KV pool or buffers."""

from dataclasses import dataclass, field

import torch

from specserve.config.limits import Windows
from specserve.distributed.tp_group import TPGroup
from specserve.models.config import ModelConfig
from specserve.models.decoder import Decoder
from specserve_kernels.ops import Backend


@dataclass(frozen=True)
class LoadedModel:
    model_config: ModelConfig
    decoder: Decoder
    backend: Backend
    kv_dtype: torch.dtype
    kv_scales: list[torch.Tensor] | None = None  # for each layer of an FP8 cache: [2, KV heads]
    is_drafter: bool = False
    tp_group: TPGroup = field(default_factory=TPGroup)
    windows: Windows | None = None  # if its sliding layers form KV cache groups of their own
