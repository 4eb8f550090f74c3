"""The drafter with weights: how it will be held in memory, and how it is joined to the target.

It cannot change the output, so it runs as cheaply as still guesses well.
"""

import string
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import NamedTuple

import torch

from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.sources import Overrides
from specserve.config.engine import EngineConfig
from specserve.config.limits import Limits
from specserve.errors import ConfigError
from specserve.kernel_checks.suites import ModelShapes
from specserve.models.checkpoint import Checkpoint
from specserve.models.config import ModelConfig
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.loaded import LoadedModel
from specserve.models.precision import Precision
from specserve.runner.model_runner import ModelRunner
from specserve.runner.target_runner import Handover, TargetRunner
from specserve.speculation.costs import StepCost
from specserve.speculation.model_drafter import ModelDrafter
from specserve.speculation.short_vocab import ShortVocab
from specserve.speculation.tree_drafter import SharedKvDrafter, TreeDrafter
from specserve.startup.model_plan import ModelPlan, scheme_at_load
from specserve_kernels.persistent_batch import Capacity

_INT8 = Scheme(8, 256)
_SCHEMES = {None: _INT8, "int8": _INT8, "rtn": Scheme(4, 64, symmetric=False), "none": None}


class Runners(NamedTuple):
    target: TargetRunner
    drafter: ModelRunner | None = None


# Gives the loaded models their buffers and KV memory. With a handover, the target has its KV memory already.
MakeRunners = Callable[[Limits, Capacity, Handover | None], Runners]


def target_alone(target: LoadedModel, limits: Limits, capacity: Capacity, handover: Handover | None) -> Runners:
    return Runners(TargetRunner(target, limits, capacity, handover=handover))


def target_with_hidden_states(
    target: LoadedModel, fusion: AuxHiddenFusion, limits: Limits, capacity: Capacity, handover: Handover | None
) -> Runners:
    reads_last_output = len(target.model_config.layers) in fusion.layers
    return Runners(TargetRunner(target, limits, capacity, fusion, reads_last_output, handover=handover))


def _beside(target: LoadedModel, get_model: Callable[[], LoadedModel], shares_kv: bool) -> MakeRunners:
    def make_runners(limits: Limits, capacity: Capacity, handover: Handover | None) -> Runners:
        model, runner = get_model(), TargetRunner(target, limits, capacity, handover=handover)
        pool = runner.model_runner.pool if shares_kv else None
        return Runners(runner, ModelRunner(model, limits, runner.state, pool=pool))

    return make_runners


def _with_its_own_kv(target: LoadedModel, plan: ModelPlan) -> MakeRunners:
    """Calibrating an FP8 cache runs the model, so that waits until its runner is made."""
    return _beside(target, cache(partial(plan.calibrated, plan.load_weights(target.backend))), shares_kv=False)


class DrafterPlan(ABC):
    label: str  # for the log
    source: str | None = None  # its folder or hub id, if it has files of its own
    block_size = 0  # of tokens that one of its passes always takes for a request
    head_shapes: ModelShapes | None = None  # if it is a draft head
    ships_with_target = False  # whether the target's authors have made it, or it lies in the target's folder

    @abstractmethod
    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int: ...

    @abstractmethod
    def kv_bytes_per_token(self, on_gpu: bool = False) -> int: ...

    @abstractmethod
    def load(self, target: LoadedModel) -> MakeRunners:
        """It may only read and pack weights, since another thread may be running the target's steps."""

    @abstractmethod
    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter: ...


def load_drafter(plan: DrafterPlan | None, target: LoadedModel) -> MakeRunners:
    if plan is None:
        return partial(target_alone, target)
    with target.backend.packing_apart():
        return plan.load(target)


def drafter_precision(config: EngineConfig, target: ModelPlan) -> Precision:
    scheme = _SCHEMES[config.speculation.quantization]
    is_wide = scheme is None and target.precision.dtype == torch.float32
    return Precision(torch.float32 if is_wide else torch.bfloat16, scheme, scheme and _INT8)


def short_vocab_for(drafter: ModelConfig, target: Checkpoint) -> ShortVocab | None:
    head_share = drafter.vocab_size * drafter.hidden_size / drafter.active_parameters
    # SentencePiece numbers single characters last, and punctuation and digits are among the commonest tokens.
    characters = target.tokenizer.transformers.convert_tokens_to_ids([*string.printable, "▁"])
    return ShortVocab.of(target.num_tokens, [*target.tokenizer.added_tokens, *filter(None, characters)], head_share)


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
        self.checkpoint = checkpoint
        model_config, precision = checkpoint.model_config, drafter_precision(config, target)
        self._short_vocab = short_vocab_for(model_config, target.checkpoint)
        precision = replace(precision, short_vocab=self._short_vocab.tokens if self._short_vocab else ())
        kv_dtype = torch.float8_e4m3fn if target.kv_dtype.itemsize == 1 else precision.dtype
        self._model = ModelPlan(checkpoint, precision, kv_dtype, is_drafter=True)

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        return self._model.fixed_bytes(max_num_tokens, 3 * max_num_logits // 2)

    def kv_bytes_per_token(self, on_gpu: bool = False) -> int:
        return self._model.kv_bytes_per_token()

    def load(self, target: LoadedModel) -> MakeRunners:
        return _with_its_own_kv(target, self._model)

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
        self._model = replace(target, precision=precision, is_drafter=True, ranks=1, windows=None, lora=None)
        self._shares_kv = target.ranks == 1  # one rank holds only some of the target's heads

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        return self._model.fixed_bytes(max_num_tokens, max_num_logits // 2)

    def kv_bytes_per_token(self, on_gpu: bool = False) -> int:
        return 0 if self._shares_kv else self._model.kv_bytes_per_token()

    def load(self, target: LoadedModel) -> MakeRunners:
        if not self._shares_kv:
            return _with_its_own_kv(target, self._model)
        decoder = self._model.checkpoint.load_weights(target.backend, self._model.precision)
        return _beside(target, lambda: replace(target, decoder=decoder, is_drafter=True), shares_kv=True)

    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter:
        return (SharedKvDrafter if self._shares_kv else TreeDrafter)("self", number, runner, cost, limits)
