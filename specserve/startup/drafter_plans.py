"""The drafter with weights: how it will be held in memory, and how it is joined to the target.

It cannot change the output, so it runs as cheaply as still guesses well.
"""

import logging
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch

from specserve.checkpoint.dummy import RandomTensors
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.sources import Overrides
from specserve.checkpoint.tensors import TensorReader
from specserve.config.engine import EngineConfig
from specserve.config.limits import Limits, size_text
from specserve.errors import ConfigError
from specserve.kernel_checks.suites import ModelShapes
from specserve.models.checkpoint import Checkpoint
from specserve.models.heads.config import HeadConfig
from specserve.models.heads.weights import HeadLoader
from specserve.models.loaded import LoadedModel
from specserve.models.precision import Precision
from specserve.runner.dflash import DFlashRunner
from specserve.runner.eagle3 import Eagle3Runner
from specserve.runner.model_runner import ModelRunner, activation_bytes
from specserve.runner.target_runner import TargetRunner
from specserve.speculation.block_drafter import BlockDrafter
from specserve.speculation.costs import StepCost
from specserve.speculation.model_drafter import ModelDrafter
from specserve.speculation.short_vocab import ShortVocab
from specserve.speculation.tree_drafter import SelfDrafter, TreeDrafter
from specserve.startup.model_plan import ModelPlan, scheme_at_load
from specserve_kernels.persistent_batch import Capacity

logger = logging.getLogger(__name__)

_INT8 = Scheme(8, 256)
_SCHEMES = {None: _INT8, "int8": _INT8, "rtn": Scheme(4, 64, symmetric=False), "none": None}


class Runners(NamedTuple):
    target: TargetRunner
    drafter: ModelRunner | None = None


# Gives the loaded models their buffers and KV memory.
MakeRunners = Callable[[Limits, Capacity], Runners]


def target_alone(target: LoadedModel, limits: Limits, capacity: Capacity) -> Runners:
    return Runners(TargetRunner(target, limits, capacity))


def _beside(target: LoadedModel, model: LoadedModel, shares_kv: bool, limits: Limits, capacity: Capacity) -> Runners:
    runner = TargetRunner(target, limits, capacity)
    return Runners(
        runner, ModelRunner(model, limits, runner.state, pool=runner.model_runner.pool if shares_kv else None)
    )


class DrafterPlan(ABC):
    label: str  # for the log
    block_size = 0  # of tokens that one of its passes always takes for a request
    head_shapes: ModelShapes | None = None  # if it is a draft head

    @abstractmethod
    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int: ...

    @abstractmethod
    def kv_bytes_per_token(self) -> int: ...

    @abstractmethod
    def load(self, target: LoadedModel) -> MakeRunners: ...

    @abstractmethod
    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter: ...


def _precision(config: EngineConfig, target: ModelPlan) -> Precision:
    scheme = _SCHEMES[config.speculation.quantization]
    is_wide = scheme is None and target.precision.dtype == torch.float32
    return Precision(torch.float32 if is_wide else torch.bfloat16, scheme, scheme and _INT8)


def _refuse_recurrent_drafter(checkpoint: Checkpoint) -> None:
    """A drafter may fall behind and catch up from any cached block, and it has no snapshots to do that from."""
    if checkpoint.model_config.recurrent_layers:
        raise ConfigError(
            f"{checkpoint.name} has recurrent layers, and so cannot be a draft model; "
            "leave spec_model and spec_method out to draft with the target's MTP layer"
        )


class DraftModelPlan(DrafterPlan):
    def __init__(self, name: str, source: str, revision: str | None, config: EngineConfig, target: ModelPlan) -> None:
        def vet(checkpoint: Checkpoint) -> None:
            checkpoint.check_can_draft_for(target.checkpoint)
            _refuse_recurrent_drafter(checkpoint)

        overrides = Overrides(download_dir=config.download_dir)
        self.label, checkpoint = name, Checkpoint(source, revision, config.has_dummy_weights, vet, overrides)
        model_config, precision = checkpoint.model_config, _precision(config, target)
        head = model_config.vocab_size * model_config.hidden_size
        self._short_vocab = ShortVocab.of(
            target.checkpoint.num_tokens,
            target.checkpoint.tokenizer.added_tokens,
            head / (head + model_config.layer_parameters),
        )
        precision = replace(precision, short_vocab=self._short_vocab.tokens if self._short_vocab else ())
        kv_dtype = torch.float8_e4m3fn if target.kv_dtype.itemsize == 1 else precision.dtype
        self._model = ModelPlan(checkpoint, precision, kv_dtype, is_drafter=True)

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        return self._model.fixed_bytes(max_num_tokens, 3 * max_num_logits // 2)

    def kv_bytes_per_token(self) -> int:
        return self._model.kv_bytes_per_token()

    def load(self, target: LoadedModel) -> MakeRunners:
        return partial(_beside, target, self._model.load(target.backend), False)

    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter:
        short_vocab = self._short_vocab if runner.model.decoder.short_head else None
        return TreeDrafter("draft_model", number, runner, cost, limits, short_vocab)


class SelfPlan(DrafterPlan):
    label = "its own 4-bit copy"

    def __init__(self, config: EngineConfig, target: ModelPlan) -> None:
        if target.checkpoint.format or config.quantization:
            raise ConfigError(f"spec_method self drafts for an unquantized model, and this is {target}")
        _refuse_recurrent_drafter(target.checkpoint)
        precision = Precision(target.precision.dtype, scheme_at_load("rtn", target.checkpoint), _INT8)
        self._model = replace(target, precision=precision, is_drafter=True, ranks=1, windows=None)
        self._shares_kv = target.ranks == 1  # one rank holds only some of the target's heads

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        return self._model.fixed_bytes(max_num_tokens, max_num_logits // 2)

    def kv_bytes_per_token(self) -> int:
        return 0 if self._shares_kv else self._model.kv_bytes_per_token()

    def load(self, target: LoadedModel) -> MakeRunners:
        if not self._shares_kv:
            return partial(_beside, target, self._model.load(target.backend), False)
        decoder = self._model.checkpoint.load_weights(target.backend, self._model.precision)
        return partial(_beside, target, replace(target, decoder=decoder, is_drafter=True), True)

    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter:
        return (SelfDrafter if self._shares_kv else TreeDrafter)("self", number, runner, cost, limits)


class HeadPlan(DrafterPlan):
    def __init__(self, name: str, folder: Path, head: HeadConfig, config: EngineConfig, target: ModelPlan) -> None:
        self.label, self._head, self._precision = f"the {head.kind} head {name}", head, _precision(config, target)
        self._is_dummy = config.has_dummy_weights
        self._aux_width = len(head.aux_layers) * target.checkpoint.model_config.hidden_size
        self._folder = folder
        self._target, self.block_size = target, head.block_size
        self.head_shapes = ModelShapes(head.model_config, self._precision, self._precision.dtype)
        self._tensors = None if self._is_dummy else TensorReader(self._folder)

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        model_config = self._head.model_config
        weights = (
            model_config.layer_parameters
            + (model_config.vocab_size + self._head.draft_vocab_size + self._aux_width) * model_config.hidden_size
        )
        buffers = (
            activation_bytes(model_config, max_num_tokens, 2 * max_num_logits // 2)
            + 8 * max_num_tokens * self._aux_width
        )
        return weights * (1 if self._precision.layers else self._precision.dtype.itemsize) + buffers

    def kv_bytes_per_token(self) -> int:
        model_config = self._head.model_config
        feature = 4 * model_config.hidden_size  # as a CPU holds it
        return feature + sum(spec.bytes_per_token for spec in model_config.cache_specs(self._precision.dtype))

    def load(self, target: LoadedModel) -> MakeRunners:
        tensors = self._tensors or RandomTensors(self._folder, target.backend.device)
        lender = target
        if target.tp_group.size > 1:  # what it borrows of embedding and head must be whole
            lender = replace(
                target, decoder=self._target.checkpoint.loader(target.backend, self._target.precision).load_ends()
            )
        head = HeadLoader(tensors, self._head, lender, self._precision).load_head()
        logger.info("Weights of %s, with those that it shares: %s", self.label, size_text(head.model.decoder.nbytes))

        def make_runners(limits: Limits, capacity: Capacity) -> Runners:
            runner = TargetRunner(target, limits, capacity, head.fusion)
            assert runner.model_runner.hidden_states
            kind = Eagle3Runner if head.config.kind == "eagle3" else DFlashRunner
            return Runners(runner, kind(head, limits, runner.state, runner.model_runner.hidden_states))

        return make_runners

    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter:
        if isinstance(runner, DFlashRunner):
            return BlockDrafter("dflash", number, runner, cost, limits)
        return TreeDrafter("eagle3", number, runner, cost, limits)
