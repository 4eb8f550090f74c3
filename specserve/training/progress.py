"""How far a training has come, as it is saved after each piece of work and shown on a terminal."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, TaskProgressColumn, TextColumn
from rich.progress import Progress as Bars

from specserve.checkpoint.workspace import Workspace
from specserve.training.budget import Spent
from specserve.training.settings import duration_text

_ENTRY = "progress"


@dataclass
class Progress:
    spent: Spent = field(default_factory=Spent)
    started_from: str = ""  # what `--from` has come to
    memory: int = 0  # for the trainer; a resumed run must train the same tensors
    next_prompt: int = 0
    next_shard: int = 0
    shards: list[int] = field(default_factory=list)  # of this round's replies
    shard_bytes: int = 0
    is_generating: bool = True
    generated_tokens: int = 0
    trained_tokens: int = 0
    num_steps: int = 0
    replies_seen: int = 0  # in this round, over all its epochs
    curve: list[dict[str, Any]] = field(default_factory=list)  # of the held-out acceptance

    @classmethod
    def read(cls, workspace: Workspace) -> Self | None:
        if _ENTRY not in workspace:
            return None
        saved = workspace.load(_ENTRY)[1]
        return cls(**saved | {"spent": Spent(**saved["spent"])})

    def save(self, workspace: Workspace) -> None:
        workspace.save(_ENTRY, {}, asdict(self))


class Display:
    def __init__(self, bars: Bars, seconds: float) -> None:
        self._bars, self._seconds, self._task = bars, seconds, bars.add_task("Starting", total=seconds, left="")

    def show(self, doing: str, spent: Spent) -> None:
        left = f"{duration_text(max(0.0, self._seconds - spent.total))} left"
        self._bars.update(self._task, description=doing, completed=spent.total, left=left)

    def say(self, line: str, spent: Spent) -> None:
        """It stays, and also shows where the output is no terminal."""
        if not self._bars.disable:
            self._bars.console.print(
                f"[{duration_text(spent.total)}] {line}", markup=False, highlight=False, soft_wrap=True
            )


@contextmanager
def displaying(seconds: float, is_shown: bool) -> Iterator[Display]:
    columns = TextColumn("{task.description}"), BarColumn(), TaskProgressColumn(), TextColumn("{task.fields[left]}")
    with Bars(
        *columns, console=Console(stderr=True), transient=True, disable=not is_shown, refresh_per_second=1
    ) as bars:
        yield Display(bars, seconds)


def acceptance_text(acceptance: list[float]) -> str:
    return ", ".join(f"{share:.1%}" for share in acceptance)
