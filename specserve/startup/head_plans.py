"""The plans of the drafters that read the target's hidden states: draft heads, MTP layers and assistants.

With tensor parallelism, the first rank holds all of one.
"""

import logging
from abc import abstractmethod
from dataclasses import replace
from pathlib import Path

from specserve.checkpoint.dummy import RandomTensors
from specserve.checkpoint.tensors import TensorReader
from specserve.config.engine import EngineConfig
from specserve.config.limits import Limits, size_text
from specserve.errors import ConfigError
from specserve.kernel_checks.suites import ModelShapes
from specserve.models.config import ModelConfig
from specserve.models.heads.assistant import AssistantConfig, AssistantLoader
from specserve.models.heads.config import HeadConfig
from specserve.models.heads.mtp import LoadedMtp, MtpLoader, announced_mtp, mtp_config, stored_mtp
from specserve.models.heads.weights import DFlashHead, HeadLoader
from specserve.models.loaded import LoadedModel
from specserve.models.precision import Precision
from specserve.runner.assistant import AssistantRunner
from specserve.runner.chained_head import ChainedHeadRunner
from specserve.runner.dflash import DFlashRunner
from specserve.runner.model_runner import ModelRunner, activation_bytes
from specserve.runner.target_runner import Handover
from specserve.speculation.block_drafter import BlockDrafter
from specserve.speculation.costs import StepCost
from specserve.speculation.model_drafter import ModelDrafter
from specserve.speculation.tree_drafter import SharedKvDrafter, TreeDrafter
from specserve.startup.drafter_plans import (
    DrafterPlan,
    MakeRunners,
    Runners,
    drafter_precision,
    short_vocab_for,
    target_with_hidden_states,
)
from specserve.startup.model_plan import ModelPlan
from specserve_kernels.persistent_batch import Capacity

logger = logging.getLogger(__name__)


class _HiddenStatePlan(DrafterPlan):
    def __init__(self, model_config: ModelConfig, hidden_width: int, config: EngineConfig, target: ModelPlan) -> None:
        """`hidden_width` is that of the row that it keeps for each of the target's tokens."""
        self._model_config, self._hidden_width, self._target = model_config, hidden_width, target
        self._precision = drafter_precision(config, target)
        self._bytes_per_weight = 1 if self._precision.layers else self._precision.dtype.itemsize

    def kv_bytes_per_token(self, on_gpu: bool = False) -> int:
        dtype = self._precision.dtype
        hidden = self._hidden_width * (dtype.itemsize if on_gpu else 4)  # a CPU holds all activations in FP32
        return hidden + sum(spec.bytes_per_token for spec in self._model_config.cache_specs(dtype))

    def _lender(self, target: LoadedModel) -> LoadedModel:
        """The target with its whole embedding and head, which under tensor parallelism are loaded once more."""
        if target.tp_group.size == 1:
            return target
        return replace(target, decoder=self._target.checkpoint.loader(target.backend, self._precision).load_ends())

    def _log_weights(self, model: LoadedModel) -> None:
        logger.info("Weights of %s, with those that it shares: %s", self.label, size_text(model.decoder.nbytes))


class HeadPlan(_HiddenStatePlan):
    def __init__(self, name: str, folder: Path, head: HeadConfig, config: EngineConfig, target: ModelPlan) -> None:
        super().__init__(head.model_config, head.model_config.hidden_size, config, target)
        self.label, self.block_size = f"the {head.kind} head {name}", head.block_size
        self.head_shapes = ModelShapes(head.model_config, self._precision, self._precision.dtype)
        self.head, self.folder = head, folder
        self._tensors = None if config.has_dummy_weights else TensorReader(folder)

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        config = self._model_config
        aux_width = len(self.head.aux_layers) * self._target.checkpoint.model_config.hidden_size
        tables = (config.vocab_size + self.head.draft_vocab_size + aux_width) * config.hidden_size
        buffers = activation_bytes(config, max_num_tokens, max_num_logits) + 8 * max_num_tokens * aux_width
        return (config.layer_parameters + tables) * self._bytes_per_weight + buffers

    def load(self, target: LoadedModel) -> MakeRunners:
        tensors = self._tensors or RandomTensors(self.folder, target.backend.device)
        head = HeadLoader(tensors, self.head, self._lender(target), self._precision).load_head()
        self._log_weights(head.model)

        def make_runners(limits: Limits, capacity: Capacity, handover: Handover | None) -> Runners:
            runner = target_with_hidden_states(target, head.fusion, limits, capacity, handover).target
            if isinstance(head, DFlashHead):
                return Runners(runner, DFlashRunner(head, limits, runner.model_runner))
            return Runners(runner, ChainedHeadRunner(head, limits, runner.model_runner))

        return make_runners

    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter:
        if isinstance(runner, DFlashRunner):
            return BlockDrafter("dflash", number, runner, cost, limits)
        return TreeDrafter("eagle3", number, runner, cost, limits)


class _MtpPlanBase(_HiddenStatePlan):
    ships_with_target = True

    def __init__(
        self, model_config: ModelConfig, config: EngineConfig, target: ModelPlan, may_be_short: bool = True
    ) -> None:
        super().__init__(model_config, target.checkpoint.model_config.hidden_size, config, target)
        self._short_vocab = short_vocab_for(model_config, target.checkpoint) if may_be_short else None
        self._short_tokens = self._short_vocab.tokens if self._short_vocab else []

    def fixed_bytes(self, max_num_tokens: int, max_num_logits: int) -> int:
        config = self._model_config
        projection_and_short_head = (2 * self._hidden_width + len(self._short_tokens)) * config.hidden_size
        weights = config.layer_parameters + projection_and_short_head + self._further_parameters()
        inputs = 4 * max_num_tokens * 5 * self._hidden_width  # both halves, the two joined, and rows that are moved
        return (
            weights * self._bytes_per_weight
            + activation_bytes(config, max_num_tokens, 3 * max_num_logits // 2)
            + inputs
        )

    def load(self, target: LoadedModel) -> MakeRunners:
        mtp = self._load(target, replace(self._precision, short_vocab=self._short_tokens))
        self._log_weights(mtp.model)

        def make_runners(limits: Limits, capacity: Capacity, handover: Handover | None) -> Runners:
            runner = target_with_hidden_states(target, mtp.fusion, limits, capacity, handover).target
            return Runners(runner, self._runner(mtp, limits, runner.model_runner))

        return make_runners

    @abstractmethod
    def _further_parameters(self) -> int: ...

    @abstractmethod
    def _load(self, target: LoadedModel, precision: Precision) -> LoadedMtp: ...

    @abstractmethod
    def _runner(self, mtp: LoadedMtp, limits: Limits, target: ModelRunner) -> ModelRunner: ...


class MtpPlan(_MtpPlanBase):
    label = "its MTP layer"

    def __init__(self, config: EngineConfig, target: ModelPlan, adapted: Path | None = None) -> None:
        """`adapted` is the folder of a trained copy of the layer."""
        checkpoint, self.adapted = target.checkpoint, None
        if adapted:
            self.label, self.adapted = f"the MTP layer {adapted}", TensorReader(adapted)
        if (names := announced_mtp(checkpoint) if adapted else stored_mtp(checkpoint)) is None:
            if adapted:
                raise ConfigError(f"{adapted} holds an MTP layer, and {checkpoint.name} is no model that has one")
            why = "lacks the tensors of its MTP layer" if announced_mtp(checkpoint) else "has no MTP layer"
            raise ConfigError(f"spec_method is mtp, but {checkpoint.name} {why}; leave the method out")
        super().__init__(mtp_config(checkpoint), config, target)
        self.names = names

    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter:
        return TreeDrafter("mtp", number, runner, cost, limits, self._short_vocab)

    def _further_parameters(self) -> int:
        return self._model_config.vocab_parameters if self._target.ranks > 1 else 0

    def _load(self, target: LoadedModel, precision: Precision) -> LoadedMtp:
        loader = MtpLoader(self._target.checkpoint, target.backend, precision, self.adapted)
        return loader.load_mtp(self.names, self._lender(target))

    def _runner(self, mtp: LoadedMtp, limits: Limits, target: ModelRunner) -> ModelRunner:
        return ChainedHeadRunner(mtp, limits, target)


class AssistantPlan(_MtpPlanBase):
    def __init__(
        self, name: str, folder: Path, assistant: AssistantConfig, config: EngineConfig, target: ModelPlan
    ) -> None:
        super().__init__(assistant.model_config, config, target, may_be_short=not assistant.num_clusters)
        self.label, self._assistant, self._folder = f"the assistant {name}", assistant, folder
        self._tensors = None if config.has_dummy_weights else TensorReader(folder)

    def drafter(self, number: int, runner: ModelRunner, cost: StepCost, limits: Limits) -> ModelDrafter:
        return SharedKvDrafter("mtp", number, runner, cost, limits, self._short_vocab)

    def _further_parameters(self) -> int:
        """Its head and its output projection."""
        return (self._model_config.vocab_size + self._hidden_width) * self._model_config.hidden_size

    def _load(self, target: LoadedModel, precision: Precision) -> LoadedMtp:
        tensors = self._tensors or RandomTensors(self._folder, target.backend.device)
        return AssistantLoader(tensors, self._assistant, target, precision).load_assistant()

    def _runner(self, mtp: LoadedMtp, limits: Limits, target: ModelRunner) -> ModelRunner:
        return AssistantRunner(mtp, self._assistant.kv_sources, limits, target)
