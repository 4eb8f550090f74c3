"""A task, taken item by item, so that two models can be paired on any part of it."""

import random
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from lm_eval.api.instance import Instance

from specserve.errors import ConfigError, GateError
from specserve_eval.fingerprint import digest
from specserve_eval.settings import TaskSpec

# With so few different answers, each expected several times, a generated one can be right by chance.
_FEW_ANSWERS, _SEVERAL_TIMES = 10, 5


@contextmanager
def blaming(task: str) -> Iterator[None]:
    """A task's definition is code, and its data anything, so it may raise anything."""
    try:
        yield
    except (ConfigError, GateError):
        raise
    except Exception as error:
        raise GateError(f"cannot use the task {task}: {type(error).__name__}: {error}") from error


@dataclass(frozen=True)
class Outcome:
    """One model on one item."""

    score: int | None  # 1 or 0; None where the task is not right or wrong
    metrics: dict[str, Any]
    prompt: str
    answer: str | None  # None where scoring shows only that the model would not write the expected one
    expected: str
    result: str | None = None  # without labels: what two replies must share in order to count as the same
    is_cut_off: bool = False  # by max_tokens
    is_unanswered: bool = False  # cut off, and more tokens might have changed how it counts


def unanswered_percent(outcomes: Sequence[Outcome]) -> float:
    return 100 * sum(outcome.is_unanswered for outcome in outcomes) / len(outcomes)


class Task(ABC):
    metric: str
    digest: str  # of all that decides its scores
    content_digest: str  # the same, but for max_tokens
    usual_max_tokens: int | None = None  # unless its spec says otherwise; None if it generates nothing
    items_per_prefix = 1
    source = "name"  # or "file", or "traffic"
    num_refused = 0  # requests of recorded traffic that the model cannot take
    filter = "none"
    is_generated = True
    has_choices = False
    is_right_or_wrong = True
    is_unlabelled = False  # then an item is lost if its result differs from the baseline's
    needs_parsers = False  # whether the server's parsers of tools and reasoning shape its replies

    def __init__(self, name: str, spec: TaskSpec, is_chat: bool, item_digests: list[str]) -> None:
        self.name, self.spec, self.is_chat, self.item_digests = name, spec, is_chat, item_digests
        self.data_digest = digest(item_digests)
        # The order follows from the data alone, so no change of model or margin draws a luckier sample.
        self.order = list(range(len(item_digests)))
        random.Random(self.data_digest).shuffle(self.order)

    @property
    def is_judged(self) -> bool:
        return self.is_right_or_wrong or self.is_unlabelled

    def companions(self, index: int) -> range:
        """The items that share its long prefix, itself among them. Asked together, they compute that only once."""
        first = index - index % self.items_per_prefix
        return range(first, first + self.items_per_prefix)

    def difference(self, baseline: Outcome, candidate: Outcome) -> int:
        """1 if the item is gained, -1 if it is lost, and else 0."""
        if self.is_unlabelled:
            return 0 if candidate.result == baseline.result else -1
        return (candidate.score or 0) - (baseline.score or 0)

    @abstractmethod
    def chance(self, indexes: Sequence[int]) -> float:
        """The accuracy of guessing."""

    @abstractmethod
    def requests(self, index: int, render_chat: Callable[..., str] | None) -> list[Instance]: ...

    @abstractmethod
    def outcome(self, index: int, answered: list[Instance]) -> Outcome: ...

    @abstractmethod
    def aggregate(self, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
        """Every metric of the task, as lm-eval reports it. None stands for a value that is not finite."""


def chance_of_guessing(answers: Sequence[str]) -> float:
    """For generated answers."""
    different = len({answer.casefold() for answer in answers})
    return 1 / different if 2 <= different <= min(_FEW_ANSWERS, len(answers) / _SEVERAL_TIMES) else 0.0
