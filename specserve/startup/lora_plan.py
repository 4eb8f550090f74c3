"""Which adapters an engine holds beside its model, and how much room it keeps for them."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch

from specserve.checkpoint.peft import LoraUpdate, PeftAdapter, bare_name, find_adapter
from specserve.checkpoint.peft_config import saved_template
from specserve.config.engine import EngineConfig
from specserve.config.limits import size_text
from specserve.config.lora import DEFAULT_LORA_RANK, DEFAULT_LORAS, MAX_LORA_RANK, PinnedAdapter
from specserve.engine.engine import Engine
from specserve.errors import CheckpointError, ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.lora import LoraLimits
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_kernels.lora_ops import slot_bytes

logger = logging.getLogger(__name__)

_ADVICE = "give the adapter itself as the model, which merges it"


@dataclass(frozen=True)
class LoraPlan:
    limits: LoraLimits
    modules: Mapping[str, tuple[int, int]]  # that an adapter may change, each with its outputs and inputs
    foreign: tuple[str, ...]  # the prefixes of modules that are not run
    dtype: torch.dtype
    adapters: Mapping[str, PinnedAdapter]  # by their names; these are loaded at the start

    @classmethod
    def of(cls, config: EngineConfig, checkpoint: Checkpoint, dtype: torch.dtype) -> Self:
        """Reads and checks the configured adapters, one at a time."""
        naming, modules = checkpoint.naming, {}
        for number, layer in enumerate(checkpoint.model_config.layers):
            for name in layer.adaptable:
                holder, outputs, _ = naming.holder(layer, name)
                modules[bare_name(naming(f"model.layers.{number}.{holder}"))] = outputs, layer.matrix(name).inputs
        foreign = tuple(map(bare_name, naming.foreign))
        loosest = cls(LoraLimits(0, config.max_lora_rank or MAX_LORA_RANK), modules, foreign, dtype, {})
        adapters, rank = {}, DEFAULT_LORA_RANK
        for name, source in (config.lora_modules or {}).items():
            adapter = find_adapter(source, config.download_dir)
            adapters[name] = adapter.pinned
            rank = max([rank, *(len(update.down) for update in loosest.updates_of(adapter).values())])
        slots = max(config.max_loras or 0, len(adapters)) or DEFAULT_LORAS
        return cls(LoraLimits(slots, config.max_lora_rank or rank), modules, foreign, dtype, adapters)

    @property
    def nbytes(self) -> int:
        """An upper bound for one rank, which holds one factor of each matrix whole."""
        max_rank, shapes = self.limits.max_rank, self.modules.values()
        return self.limits.slots * sum(slot_bytes(inputs, outputs, max_rank, self.dtype) for outputs, inputs in shapes)

    def load_configured(self, engine: Engine) -> None:
        for name, pinned in self.adapters.items():
            self.load(engine, name, find_adapter(pinned))
            _warn_of_other_template(name, pinned.folder, engine.tokenizer)
        sizes = size_text(self.nbytes), *self.limits, ", ".join(self.adapters) or "none"
        logger.info("LoRA: %s for %d adapters up to the rank %d; loaded: %s", *sizes)

    def load(self, engine: Engine, name: str, adapter: PeftAdapter) -> None:
        engine.load_lora(name, adapter.digest, self.updates_of(adapter))

    def updates_of(self, adapter: PeftAdapter) -> dict[str, LoraUpdate]:
        """Raises for an adapter that does not fit into a slot."""
        folder = adapter.folder
        if whole := [name for name in adapter.replacements if not name.startswith(self.foreign)]:
            raise CheckpointError(
                f"{folder} replaces {whole[0]}, as PEFT's options modules_to_save, bias and save_embedding_layers do, "
                f"and so cannot share a batch with other adapters; {_ADVICE}"
            )
        updates = {name: one for name, one in adapter.updates.items() if not name.startswith(self.foreign)}
        if not updates:
            raise CheckpointError(f"{folder} changes nothing of the text model")
        for name, update in updates.items():
            if name not in self.modules:
                raise CheckpointError(
                    f"{folder} has {name} among its target_modules, which this model lacks or cannot adapt for each "
                    f"request; if it is the right base model, {_ADVICE}"
                )
            if update.shape != self.modules[name]:
                raise CheckpointError(
                    f"{name} has the shape {list(update.shape)} in {folder} and {list(self.modules[name])} in the "
                    "model; the adapter is for another model"
                )
            if len(update.down) > self.limits.max_rank:
                raise ConfigError(
                    f"{folder} has the rank {len(update.down)}, and max_lora_rank is {self.limits.max_rank}"
                )
        return updates


def _warn_of_other_template(name: str, folder: Path, tokenizer: Tokenizer) -> None:
    own = saved_template(folder)
    if own and own.strip() != tokenizer.template_for(has_tools=False).strip():
        logger.warning(
            "The adapter %s was saved with another chat template, which its requests do not get. To use that one, "
            "pass it as --chat-template, or %s",
            *(name, _ADVICE),
        )
