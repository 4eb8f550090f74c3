"""Whether a model may serve: only on a PASS for exactly its weights and settings, or on an explicit override."""

import json
import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

from specserve.checkpoint.sources import ChatTemplates
from specserve.config.engine import EngineConfig
from specserve.errors import GateError
from specserve.quantization.record import RECORD_FILE as QUANTIZATION_RECORD
from specserve.server.settings import ChatSettings
from specserve.startup.model_plan import ModelPlan
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_eval.fingerprint import differences, identify, pin, with_adapter, with_templates, without_ranks
from specserve_eval.policy import Policy
from specserve_eval.record import Run, read_runs, record_path, summary
from specserve_eval.results import ModelIdentity, Verdict

logger = logging.getLogger(__name__)

_FLAGS_BESIDE_A_GATE = ("--baseline", "--baseline-revision", "--data-dir")


@dataclass(frozen=True)
class Admission:
    config: EngineConfig  # pinned to the files that were checked
    plan: str | None  # the id of the plan that passed; None if the gate was overridden
    identity: ModelIdentity


def admit(
    config: EngineConfig,
    record: str | None,
    override_reason: str | None,
    chat: ChatSettings | None = None,
    gate: str | None = None,
) -> Admission:
    """With `gate`, the PASS must come from a plan that is at least as strict as that file or preset.

    Each LoRA adapter needs a PASS of its own, beside that of the model.
    """
    plan, path, chat = ModelPlan.for_target(config), record_path(config.model, record), chat or ChatSettings()
    identity, tokenizer = identify(config, plan, chat), plan.checkpoint.tokenizer
    templates, context = tokenizer.templates, config.max_model_len or plan.checkpoint.model_config.rope.max_positions
    policy = None if gate is None else Policy(gate, plan.checkpoint, chat, context)
    passed: list[Run] = []
    for adapter in (None, *(config.lora_modules or ())):
        own, runs = with_adapter(identity, plan, adapter), []
        try:
            runs = _evidence(read_runs(path), own)
            if adapter is None:
                templates = _judged_templates(runs, identity, tokenizer)
                own = identity = with_templates(identity, templates)
            run = _passing_run(runs, own, path)
            if policy:
                run = _passing_run(_strict_enough(runs, own, policy), own, path)
            _check_parsers(run, chat)
        except GateError as refusal:
            if override_reason is None:
                verdicts = [run["verdict"] for run in runs if run["candidate"]["parts"] == own.parts]
                has_failed = verdicts and verdicts[-1] != Verdict.PASS
                advice = "Change the variant, or give the gate more items, and run" if has_failed else "Run"
                command = _eval_command(config, plan, adapter, record, runs, gate) + _chat_flags(chat)
                raise GateError(
                    f"the gate refuses to serve {own.model}: {refusal}\n"
                    f"{advice} `{shlex.join(command)}`, "
                    'or serve without evidence by --override-gate "REASON"'
                ) from refusal
            logger.warning("The gate is overridden, for the reason %r. It would refuse: %s", override_reason, refusal)
            return Admission(pin(config, plan, templates), None, identity)
        _tell(run, runs, own, context)
        passed.append(run)
    if override_reason is not None:
        logger.info("The override %r is not needed", override_reason)
    return Admission(pin(config, plan, templates), passed[0]["plan"]["id"], identity)


def _judged_templates(runs: list[Run], identity: ModelIdentity, tokenizer: Tokenizer) -> ChatTemplates | None:
    """The first release found neither a processor's template nor a hub model's additional ones.

    Its verdicts hold for the model without them, so that is what is served.
    """
    judged = [run["candidate"]["parts"] for run in runs]
    if identity.parts in judged or tokenizer.source.chat_template is not None:
        return tokenizer.templates
    own = tokenizer.own_templates
    fewer = own.get("default") if isinstance(own, dict) else own
    if with_templates(identity, fewer).parts not in judged:
        return tokenizer.templates
    logger.warning("The gate has not seen all chat templates of this model. Run `specserve eval` again to serve them")
    return fewer


def _is_against_itself(run: Run) -> bool:
    return bool(run["candidate"]["parts"] == run["baseline"]["parts"])


def _evidence(runs: list[Run], identity: ModelIdentity) -> list[Run]:
    """The finished runs with this adapter, or with none.

    An original may be judged against itself, but not one that has another baseline.
    """
    adapter = identity.parts.get("adapter")
    finished = [run for run in runs if run["verdict"] and run["candidate"]["parts"].get("adapter") == adapter]
    is_variant = any(
        not _is_against_itself(run) and run["baseline"]["parts"].get("weights") != identity.parts["weights"]
        for run in finished
    )
    return [run for run in finished if not (is_variant and _is_against_itself(run))]


def _passing_run(runs: list[Run], identity: ModelIdentity, path: Path) -> Run:
    """Of the runs on this fingerprint, the latest must have passed, and so must the latest on this backend."""
    if not runs:
        which = " with this adapter's weights" if "adapter" in identity.parts else ""
        raise GateError(
            f"there is no finished gate run{which} in {path}" if path.exists() else f"there is no record {path}"
        )
    matching = [run for run in runs if run["candidate"]["parts"] == identity.parts]
    if not matching:
        nearest = min((differences(run["candidate"]["parts"], identity.parts) for run in runs[::-1]), key=len)
        raise GateError(f"{path} has no verdict on these weights and settings: {'; '.join(nearest)}")
    here = [run for run in matching if run["candidate"]["backend"] == identity.backend]
    if not here:  # so that a change of the number of ranks does not get past a FAIL on these kernels
        here = [
            run for run in matching if without_ranks(run["candidate"]["backend"]) == without_ranks(identity.backend)
        ]
    for run in (matching[-1], *here[-1:]):
        if run["verdict"] != Verdict.PASS:
            raise GateError(f"its latest verdict is {summary(run)}. {' '.join(map(str, run['reasons']))}")
    return (here or matching)[-1]


def _strict_enough(runs: list[Run], identity: ModelIdentity, policy: Policy) -> list[Run]:
    matching = [run for run in runs if run["candidate"]["parts"] == identity.parts]
    if strict := [run for run in matching if not policy.shortfalls(run)]:
        return strict
    reasons = "; ".join(policy.shortfalls(matching[-1]))
    raise GateError(f"no plan was as strict as the gate {policy.name}. Of the latest, {reasons}")


def _check_parsers(passed: Run, chat: ChatSettings) -> None:
    """A plan names them only if it has tools or response formats, whose replies they shape."""
    for name, judged in passed["plan"].get("parsers", {}).items():
        if (now := getattr(chat, name)) != judged:
            raise GateError(f"{name} was {judged or 'unset'} for its tasks, and is now {now or 'unset'}")


def _tell(passed: Run, runs: list[Run], identity: ModelIdentity, context: int) -> None:
    logger.info("Gate: %s", summary(passed))
    for run in runs:
        if run["candidate"]["parts"] == identity.parts and run["verdict"] != Verdict.PASS:
            logger.warning("An earlier plan gave %s", summary(run))
    if (backend := passed["candidate"]["backend"]) != identity.backend:
        logger.warning("The PASS was made on another backend (%s, not %s); it holds here", backend, identity.backend)
    if _is_against_itself(passed):
        logger.warning("The model was its own baseline, so the PASS shows only that it has not changed since")
    if passed["plan"]["long_document_tokens"] == passed["plan"]["context"] < context:
        logger.warning("The gate saw no text over %d tokens, and this serves %d", passed["plan"]["context"], context)


def _chat_flags(chat: ChatSettings) -> list[str]:
    given = {f"--{name.replace('_', '-')}": value for name, value in vars(chat).items() if value}
    return [
        word
        for flag, value in given.items()
        for word in (flag, value if isinstance(value, str) else json.dumps(value, default=str))
    ]


def _eval_command(
    config: EngineConfig, plan: ModelPlan, adapter: str | None, record: str | None, runs: list[Run], gate: str | None
) -> list[str]:
    """With the demanded gate or else the latest run's, and that run's baseline, so that the advice loosens nothing."""
    command = ["specserve", "eval", config.model, *(["--gate", gate] if gate else [])]
    if runs:
        words = [*map(str, runs[-1]["flags"])]
        pairs = zip(words[0::2], words[1::2], strict=False)
        command += [word for pair in pairs if not gate or pair[0] in _FLAGS_BESIDE_A_GATE for word in pair]
    elif not (adapter or plan.checkpoint.is_adapter or (plan.checkpoint.folder / QUANTIZATION_RECORD).exists()):
        command += ["--baseline", "ORIGINAL_MODEL"]
    if adapter and plan.lora:
        command += ["--lora-modules", f"{adapter}={plan.lora.adapters[adapter].folder}"]
    for name in (
        "revision",
        "dtype",
        "quantization",
        "kv_cache_dtype",
        "tokenizer",
        "chat_template",
        "kv_compression",
        "kv_budget",
    ):
        if (value := getattr(config, name)) not in (None, "auto"):
            command += [f"--{name.replace('_', '-')}", str(value)]
    command += ["--max-model-len", str(config.max_model_len)] if plan.checkpoint.model_config.rope.is_longer else []
    command += ["--hf-overrides", json.dumps(config.hf_overrides)] if config.hf_overrides else []
    command += ["--tensor-parallel-size", str(plan.ranks)] if plan.ranks > 1 else []
    command += [] if config.quantize_activations else ["--no-quantize-activations"]
    return command + (["--record", record] if record else [])
