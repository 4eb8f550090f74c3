"""What a training starts from: a drafter that exists, or a new head, which can be made only once there are replies."""

import logging
from abc import ABC, abstractmethod
from collections.abc import Sequence

import torch

from specserve.checkpoint.workspace import Workspace
from specserve.config.engine import EngineConfig
from specserve.config.speculation import DrafterSource
from specserve.models.config import ModelConfig
from specserve.models.families import parse_model_config
from specserve.models.heads.config import read_head_config
from specserve.startup.devices import make_backend
from specserve.startup.drafter_choice import DrafterChoice, plan_named_drafter
from specserve.startup.head_plans import AssistantPlan
from specserve.startup.memory import MemoryBudget
from specserve.startup.model_plan import ModelPlan
from specserve.training.machine import Machine
from specserve.training.new_head import HeadShape, aux_layers, head_settings, write_new_head
from specserve.training.replies import Reply
from specserve.training.sources import HeadSource, Source, source_of, target_ends
from specserve_kernels.reference.autograd import AutogradBackend

logger = logging.getLogger(__name__)

NEW_HEAD, OWN_MTP = "none", "mtp"  # what `--from` takes beside a folder or a hub id
_TO_HEAD = "to-head"
_USUAL_TOKENS = 1e6


class StartingPoint(ABC):
    description: str
    kind: str
    hidden_layers: list[int]
    # For dividing the time:
    model_config: ModelConfig
    rows_per_root: float
    epochs: float

    @abstractmethod
    def source(
        self, replies: Sequence[Reply], expected_tokens: float, machine: Machine
    ) -> tuple[Source, torch.Tensor | None]:
        """And for a new head, what `write_new_head` returns."""


class Existing(StartingPoint):
    def __init__(self, label: str, source: Source) -> None:
        self.description, self._source = f"Adapting {label}", source
        self.kind, self.hidden_layers, self.model_config = source.kind, source.hidden_layers, source.model_config
        self.rows_per_root, self.epochs = source.rows_per_root, source.epochs
        source.loader(source.read(), AutogradBackend(torch.device("cpu")))()  # damaged files are refused now

    def source(self, replies: Sequence[Reply], expected_tokens: float, machine: Machine) -> tuple[Source, None]:
        return self._source, None


class NewHead(StartingPoint):
    description, kind = "Training a new EAGLE-3 head", "eagle3"
    rows_per_root, epochs = Source.rows_per_root, 4.0

    def __init__(self, target: ModelPlan, workspace: Workspace) -> None:
        self._target, self._workspace = target.checkpoint, workspace
        config = self._target.model_config
        self.hidden_layers = aux_layers(config)
        usual = head_settings(self._target, HeadShape.for_budget(config, _USUAL_TOKENS), config.vocab_size)
        self.model_config = parse_model_config(usual["transformer_layer_config"], workspace.out)

    def source(self, replies: Sequence[Reply], expected_tokens: float, machine: Machine) -> tuple[Source, torch.Tensor]:
        target, workspace, folder = self._target, self._workspace, self._workspace.scratch("new-head")
        if _TO_HEAD not in workspace:
            shape = HeadShape.for_budget(target.model_config, expected_tokens)
            ends = target_ends(target, AutogradBackend(machine.device))
            to_head = write_new_head(folder, target, ends, shape, replies, machine.free_memory())
            workspace.save(_TO_HEAD, {"matrix": to_head})
        source = HeadSource(folder, read_head_config(folder, self.kind, target.model_config), target)
        return source, workspace.load(_TO_HEAD)[0]["matrix"]


def default_start(config: EngineConfig, target: ModelPlan) -> str:
    """The first drafter that the server would take and that can be trained."""
    choice = DrafterChoice(config, target, MemoryBudget(config, target, make_backend(config)))
    plan = next((plan for plan in choice.plans() if not isinstance(plan, AssistantPlan)), None)
    choice.report_failures()
    return NEW_HEAD if plan is None else plan.source or OWN_MTP


def starting_point(name: str, config: EngineConfig, target: ModelPlan, workspace: Workspace) -> StartingPoint:
    if name.lower() == NEW_HEAD:
        return NewHead(target, workspace)
    wanted = DrafterSource(None, "mtp") if name.lower() == OWN_MTP else DrafterSource(name, "auto")
    plan = plan_named_drafter(config.with_drafter(wanted), target)
    assert plan
    return Existing(plan.label, source_of(plan, target.checkpoint))
