"""Whether a model may serve: only on a PASS for exactly its weights and settings, or on an explicit override."""

import logging
import shlex
from dataclasses import dataclass
from pathlib import Path

from specserve.config import EngineConfig
from specserve.engine.model_plan import ModelPlan
from specserve.errors import GateError
from specserve.quantization.record import RECORD_FILE as QUANTIZATION_RECORD
from specserve_eval.fingerprint import differences, identify
from specserve_eval.record import Run, read_runs, record_path
from specserve_eval.results import ModelIdentity, Verdict

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Admission:
    folder: Path  # that was checked
    plan: str | None  # the id of the plan that passed; None if the gate was overridden


def admit(config: EngineConfig, record: str | None, override_reason: str | None) -> Admission:
    plan, path = ModelPlan.for_target(config), record_path(config.model, record)
    try:
        run = _passing_run(path, identify(config, plan))
    except GateError as refusal:
        if override_reason is None:
            command = shlex.join(_eval_command(config, plan, record))
            raise GateError(
                f"the gate refuses to serve {config.model}: {refusal}\n"
                f'Run `{command}`, or serve without evidence by --override-gate "REASON"'
            ) from refusal
        logger.warning("The gate is overridden, for the reason %r. It would refuse: %s", override_reason, refusal)
        return Admission(plan.checkpoint.folder, None)
    if override_reason is not None:
        logger.info("The override %r is not needed", override_reason)
    return Admission(plan.checkpoint.folder, run["plan"]["id"])


def _passing_run(path: Path, identity: ModelIdentity) -> Run:
    """Of the finished runs on this fingerprint, the latest decides."""
    finished = [run for run in read_runs(path) if run["verdict"]]
    if not finished:
        raise GateError(f"there is no finished gate run in {path}" if path.exists() else f"there is no record {path}")
    matching = [run for run in finished if run["candidate"]["parts"] == identity.parts]
    if not matching:
        nearest = min((differences(run["candidate"]["parts"], identity.parts) for run in finished[::-1]), key=len)
        raise GateError(f"{path} has no verdict on these weights and settings: {'; '.join(nearest)}")
    *earlier, latest = matching
    if latest["verdict"] != Verdict.PASS:
        raise GateError(f"its latest verdict is {_summary(latest)}. {' '.join(map(str, latest['reasons']))}")
    logger.info("Gate: %s", _summary(latest))
    for run in earlier:
        if run["verdict"] != Verdict.PASS:
            logger.warning("An earlier plan gave %s", _summary(run))
    if (backend := latest["candidate"]["backend"]) != identity.backend:
        logger.warning("The PASS was made on another backend (%s, not %s); it holds here", backend, identity.backend)
    return latest


def _summary(run: Run) -> str:
    plan = run["plan"]
    return (
        f"{run['verdict']} on {', '.join(plan['tasks'])} at a margin of {plan['margin']:g} points, "
        f"against {run['baseline']['model']} ({run['time']})"
    )


def _eval_command(config: EngineConfig, plan: ModelPlan, record: str | None) -> list[str]:
    command = ["specserve", "eval", config.model]
    if not plan.checkpoint.format:
        command += ["--baseline", config.model, *(["--baseline-revision", config.revision] if config.revision else [])]
    elif not (plan.checkpoint.folder / QUANTIZATION_RECORD).exists():
        command += ["--baseline", "ORIGINAL_MODEL"]
    for name in ("revision", "dtype", "quantization", "kv_cache_dtype"):
        if (value := getattr(config, name)) not in (None, "auto"):
            command += [f"--{name.replace('_', '-')}", value]
    command += [] if config.quantize_activations else ["--no-quantize-activations"]
    return command + (["--record", record] if record else [])
