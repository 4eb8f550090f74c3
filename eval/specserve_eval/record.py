"""The gate record: every plan that was tried on a variant, with its result."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any
from urllib.parse import quote

from specserve.errors import GateError
from specserve.process.cache import cache_folder
from specserve_eval.fingerprint import differences, have_same_weights
from specserve_eval.results import EarlierVerdict, GateResult, ModelIdentity, Verdict

RECORD_FILE = "specserve_gate.json"
RECORD_VERSION = 1
MAX_BYTES = 16 << 20
_NOT_RECORDED = ("record", "lost_items", "earlier")

Run = dict[str, Any]


def record_path(model: str, given: str | os.PathLike[str] | None) -> Path:
    """In the model's folder. That of a hub id belongs to the hub's cache, so its record goes to ours."""
    if given is not None:
        path = Path(given).expanduser()
        return path / RECORD_FILE if path.is_dir() else path
    folder = Path(model).expanduser()
    return folder / RECORD_FILE if folder.is_dir() else cache_folder() / "records" / f"{quote(model, safe='')}.json"


def read_runs(path: Path) -> list[Run]:
    """Oldest first; none if there is no record. The verdict of a run that never finished is None."""
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
        if len(content) > MAX_BYTES:
            raise ValueError(f"it is larger than {MAX_BYTES} bytes")
        match json.loads(content):
            case {"version": stated} if stated != RECORD_VERSION:
                raise ValueError(f"it has version {stated!r}; this release reads version {RECORD_VERSION}")
            case {"version": _, "runs": list(runs)} if all(map(_is_run, runs)):
                return runs
        raise ValueError("it is not laid out as one")
    except FileNotFoundError:
        return []
    except (OSError, ValueError, RecursionError) as error:
        raise GateError(f"cannot read {path} as a gate record: {error}") from error


def _is_run(run: Any) -> bool:
    match run:
        case {
            "time": str(),
            "verdict": None | Verdict.PASS | Verdict.FAIL | Verdict.INCONCLUSIVE,
            "reasons": list(),
            "plan": {
                "id": str(),
                "margin": int() | float(),
                "tasks": dict(),
                "context": int(),
                "long_document_tokens": int(),
            },
            "candidate": {"parts": dict(), "backend": str()},
            "baseline": {"model": str(), "parts": dict()},
            "flags": list(),
        }:
            return True
    return False


def summary(run: Run) -> str:
    plan = run["plan"]
    return (
        f"{run['verdict'] or 'No verdict'} on {', '.join(plan['tasks'])} at a margin of {plan['margin']:g} points, "
        f"against {run['baseline']['model']} on {run['candidate']['backend']} ({run['time']})"
    )


def earlier_verdicts(path: Path, result: GateResult) -> list[EarlierVerdict]:
    """All other runs on these weights, with any settings. Whoever tries plan after plan will find one that passes."""
    now, found = result.candidate, []
    for run in read_runs(path):
        then = run["candidate"]
        is_this_run = run["plan"]["id"] == result.plan["id"] and (then["backend"] == now.backend or not run["verdict"])
        if have_same_weights(then["parts"], now.parts) and not is_this_run:
            text = "; ".join([summary(run), *differences(then["parts"], now.parts)])
            found.append(EarlierVerdict(run["time"], run["verdict"] and Verdict(run["verdict"]), text))
    return found


def check_writable(path: Path) -> None:
    with _editing(path):
        pass


def note_start(
    path: Path, flags: list[str], plan: dict[str, Any], candidate: ModelIdentity, baseline: ModelIdentity
) -> None:
    """A plan that is given up halfway was tried too."""
    with _editing(path) as runs:
        if all(run["plan"]["id"] != plan["id"] for run in runs):
            models = {"candidate": asdict(candidate), "baseline": asdict(baseline)}
            runs.append(_stamp(flags) | {"verdict": None, "reasons": [], **models, "plan": plan})


def note_result(path: Path, flags: list[str], result: GateResult) -> None:
    """It takes the place of its own start and of a repeat, but never of another verdict."""

    def is_superseded(run: Run) -> bool:
        is_repeat = (run["verdict"], run["candidate"]["backend"]) == (result.verdict, result.candidate.backend)
        return bool(run["plan"]["id"] == result.plan["id"] and (is_repeat or run["verdict"] is None))

    with _editing(path) as runs:
        runs[:] = [run for run in runs if not is_superseded(run)]
        runs.append(
            _stamp(flags) | {name: value for name, value in asdict(result).items() if name not in _NOT_RECORDED}
        )


def _stamp(flags: list[str]) -> Run:
    made_with = {package: version(package) for package in ("specserve", "lm_eval")}
    return {"time": datetime.now(UTC).isoformat(timespec="seconds"), "made_with": made_with, "flags": flags}


@contextmanager
def _editing(path: Path) -> Iterator[list[Run]]:
    """Runs on one variant may overlap, and a reader never meets half a file."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            fcntl.flock(folder, fcntl.LOCK_EX)
            runs = read_runs(path)
            yield runs
            staged = path.with_name(f".{path.name}.new")
            with staged.open("w") as file:
                json.dump({"version": RECORD_VERSION, "runs": runs}, file, indent=2)
                file.flush()
                os.fsync(file.fileno())
            if runs:
                staged.replace(path)
            else:
                staged.unlink()
        finally:
            os.close(folder)
    except OSError as error:
        raise GateError(f"cannot write the gate record {path} ({error}); choose a place with --record") from error
