"""Chooses the drafter with weights: the one that is named, or else the best that can be had.

A drafter that nobody asked for may neither stop the start nor hold it up, and the next choice takes its place.
"""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from functools import partial
from itertools import chain
from pathlib import Path
from typing import TypeVar

from specserve.checkpoint.drafter_record import read_record, trained_drafters, warn_if_for_another_model
from specserve.checkpoint.folder import locate, read_config_json
from specserve.checkpoint.tensors import TensorReader
from specserve.config.engine import EngineConfig
from specserve.errors import CheckpointError, ConfigError
from specserve.models.heads.assistant import read_assistant_config
from specserve.models.heads.config import ADAPTED_MTP, ASSISTANT, KINDS, head_kind, read_head_config
from specserve.models.heads.mtp import announced_mtp, stored_mtp
from specserve.startup.drafter_plans import DrafterPlan, DraftModelPlan, SelfPlan
from specserve.startup.head_plans import AssistantPlan, HeadPlan, MtpPlan
from specserve.startup.known_drafters import known_drafters
from specserve.startup.memory import MemoryBudget
from specserve.startup.model_plan import ModelPlan

logger = logging.getLogger(__name__)

T = TypeVar("T")

# How long the start waits for the hub: for one drafter's config and tokenizer, and for all downloads together.
ANSWER_SECONDS, DOWNLOAD_SECONDS = 15, 120
_AMPLE_CONTEXT = 32768


def plan_named_drafter(config: EngineConfig, target: ModelPlan) -> DrafterPlan | None:
    speculation = config.speculation
    if speculation.method == "self":
        return SelfPlan(config, target)
    if speculation.method == "mtp" and speculation.model in (None, config.model):
        return MtpPlan(config, target)
    if speculation.model is None:
        return None
    return _plan_from_files(speculation.model, speculation.model, speculation.revision, config, target)


def _plan_from_files(
    name: str, source: str, revision: str | None, config: EngineConfig, target: ModelPlan
) -> DrafterPlan:
    """`source` is the hub id or the folder, and `name` is for the log."""
    folder = locate(source, revision, weights=False, download_dir=config.download_dir)
    plan = _plan_of_kind(head_kind(read_config_json(folder)), folder, name, source, revision, config, target)
    plan.source = name
    if not config.has_dummy_weights:
        warn_if_for_another_model(folder, target.checkpoint.tensors)
    return plan


def _plan_of_kind(
    kind: str | None,
    folder: Path,
    name: str,
    source: str,
    revision: str | None,
    config: EngineConfig,
    target: ModelPlan,
) -> DrafterPlan:
    method = config.speculation.method
    if method in KINDS and kind not in (None, method):
        raise ConfigError(f"spec_method is {method}, but {name} is a head of the kind {kind}")
    kind = kind or (method if method in KINDS else None)
    if method == "mtp" and kind not in (ASSISTANT, ADAPTED_MTP):
        raise ConfigError(f"spec_method is mtp, but {name} is neither the target, an MTP layer nor a Gemma 4 assistant")
    if kind is None:
        return DraftModelPlan(name, source, revision, config, target)

    with_weights = partial(
        locate, source, revision, weights=not config.has_dummy_weights, download_dir=config.download_dir
    )
    if kind == ADAPTED_MTP:
        return MtpPlan(config, target, with_weights())
    if kind != ASSISTANT:
        head = read_head_config(folder, kind, target.checkpoint.model_config)
        return HeadPlan(name, with_weights(), head, config, target)
    if target.ranks > 1:
        raise ConfigError(
            "an assistant reads all of the target's KV heads, which tensor_parallel_size spreads over the ranks; "
            "use an EAGLE-3 head instead"
        )
    assistant = read_assistant_config(folder, target.checkpoint.model_config)
    return AssistantPlan(name, with_weights(), assistant, config, target)


class DrafterChoice:
    def __init__(
        self, config: EngineConfig, target: ModelPlan, budget: MemoryBudget, is_optional: bool = False
    ) -> None:
        """`budget` is that of the target alone. If a named drafter `is_optional`, it too is skipped when it fails."""
        self._config, self._target, self._budget = config, target, budget
        self._failures: list[str] = []
        self._hub_seconds_left: float = DOWNLOAD_SECONDS
        self._is_optional = is_optional
        named = self._named_plan()
        self._is_automatic = named is None and config.speculation.method == "auto"
        self._others = self._usable_plans() if self._is_automatic else iter(())
        self.plan = named or next(self._others, None)

    def load(self, attempt: Callable[[DrafterPlan | None], T]) -> T:
        """Goes on to the next choice, and at last to none, for as long as `attempt` fails."""
        while self.plan and (self._is_automatic or self._is_optional):
            try:
                return attempt(self.plan)
            except Exception as error:  # someone else's files, which may be broken in any way
                self._note_failure(self.plan.label, error)
            self.plan = next(self._others, None)
        return attempt(self.plan)

    def plans(self) -> Iterator[DrafterPlan]:
        """The choice, and those that would follow it."""
        return chain([self.plan], self._others) if self.plan else iter(())

    def report_failures(self) -> None:
        if self._failures:
            logger.warning("%s", ". ".join(self._failures))

    def report(self) -> None:
        """At most one line."""
        sentences = self._failures
        if self._is_automatic and self.plan is None:
            sentences = ["Drafting by lookup alone", *sentences, self._advice()]
        if sentences:
            logger.log(logging.WARNING if self._failures else logging.INFO, "%s", ". ".join(sentences))

    def _named_plan(self) -> DrafterPlan | None:
        try:
            return plan_named_drafter(self._config, self._target)
        except (ConfigError, CheckpointError) as error:
            if not self._is_optional:
                raise
            self._note_failure(self._config.speculation.model or self._config.speculation.method, error)
            return None

    def _advice(self) -> str:
        checkpoint = self._target.checkpoint
        head = "run `specserve train-draft`, or set --spec-model to an EAGLE-3 or DFlash head for this model"
        if announced_mtp(checkpoint) and not stored_mtp(checkpoint):
            return f"To decode faster, serve a checkpoint that has kept the MTP layer that this one lacks, or {head}"
        if checkpoint.model_config.recurrent_layers:  # so do its small siblings, and such a model cannot draft
            return f"To decode faster, {head}"
        advice = f"To decode faster, {head} or to a small model with its tokenizer"
        is_quantized = checkpoint.format or self._config.quantization
        return advice if is_quantized else f"{advice}, or try --spec-method self"

    def _note_failure(self, drafter: str, error: Exception) -> None:
        reason = str(error).partition("\n")[0].rstrip(".") or repr(error)
        self._failures.append(f"Cannot draft with {drafter}: {reason}")

    def _usable_plans(self) -> Iterator[DrafterPlan]:
        context = self._budget.estimate().max_model_len
        for name, make_plan in self._candidates():
            try:
                plan = make_plan()
                shorter = self._budget.with_drafter(plan).estimate().max_model_len
                if shorter < _least_context(plan, context):
                    raise ConfigError(
                        f"it would cut the context to {shorter} tokens; to allow that, ask for it by name"
                    )
            except Exception as error:  # as in `load`
                self._note_failure(name, error)
            else:
                yield plan

    def _candidates(self) -> Iterator[tuple[str, Callable[[], DrafterPlan]]]:
        if not self._config.has_dummy_weights:
            for folder in trained_drafters(self._target.checkpoint.folder):
                yield str(folder), partial(self._plan_trained, folder)
        if stored_mtp(self._target.checkpoint):
            yield MtpPlan.label, partial(MtpPlan, self._config, self._target)
        if not self._config.has_dummy_weights:
            for name in known_drafters(self._target.checkpoint):
                yield name, partial(self._plan_known, name)

    def _plan_trained(self, folder: Path) -> DrafterPlan:
        if (record := read_record(folder)) and not record["is_default"]:
            raise ConfigError("it gave no speed-up when it was trained; to use it anyway, ask for it by name")
        plan = _plan_from_files(str(folder), str(folder), None, self._config, self._target)
        plan.ships_with_target = True
        return plan

    def _plan_known(self, name: str) -> DrafterPlan:
        config, target = self._config, self._target
        if folder := _downloaded(name, config.download_dir):
            return _plan_from_files(name, str(folder), None, config, target)
        self._wait_for_hub(partial(locate, name, weights=False, download_dir=config.download_dir), ANSWER_SECONDS)
        return self._wait_for_hub(partial(_plan_from_files, name, name, None, config, target), DOWNLOAD_SECONDS)

    def _wait_for_hub(self, download: Callable[[], T], seconds: float) -> T:
        """A download that takes too long goes on in the background, so that a later start finds its files."""
        if self._hub_seconds_left <= 0:
            raise CheckpointError("the hub is too slow")
        seconds, started, result = min(seconds, self._hub_seconds_left), time.monotonic(), Future[T]()

        def run() -> None:
            try:
                result.set_result(download())
            except Exception as error:
                result.set_exception(error)

        thread = threading.Thread(target=run, daemon=True)
        thread.start()
        thread.join(seconds)
        if not result.done():
            self._hub_seconds_left = 0
            raise CheckpointError(f"it has not arrived after {seconds:.0f} s; a later start will use it if it does")
        self._hub_seconds_left -= time.monotonic() - started
        return result.result()


def _least_context(plan: DrafterPlan, without_it: int) -> int:
    """Where memory bounds the context, any drafter shortens it. Only the target's own is worth that, within limits."""
    return min(without_it // 2, _AMPLE_CONTEXT) if plan.ships_with_target else without_it


def _downloaded(name: str, download_dir: str | None) -> Path | None:
    """Its folder in the hub's cache, if all its weights are there. They are the last files to be fetched."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json", cache_dir=download_dir)
        return TensorReader(Path(config).parent).folder if isinstance(config, str) else None
    except ValueError:  # weights are missing, or the name is no hub id
        return None
