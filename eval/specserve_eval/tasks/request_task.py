"""A task whose items are requests to the server: chats with their tools and response formats, or plain prompts."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from lm_eval.api.instance import Instance

from specserve.errors import ConfigError, RequestError
from specserve_eval.fingerprint import digest
from specserve_eval.front_end import FrontEnd
from specserve_eval.replies import Reply
from specserve_eval.results import SAME_RESULT
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import structured
from specserve_eval.tasks.matching import is_match, last_number, plain
from specserve_eval.tasks.task import Outcome, Task, chance_of_guessing

logger = logging.getLogger(__name__)

SERVED = "served"  # the type of its requests, whose arguments are a body and max_tokens
DEFAULT_MAX_TOKENS = 512
_LIMITS = ("max_completion_tokens", "max_tokens")
_SHAPING_FIELDS = ("tools", "response_format", "structured_outputs")


@dataclass(frozen=True)
class RequestItem:
    place: str  # the words that locate it, for an error
    body: dict[str, Any]
    match: str | None = None  # None without a label
    answers: tuple[str, ...] = ()  # any of them is right; JSON and tool calls are in their canonical form


class RequestTask(Task):
    def __init__(self, name: str, items: Sequence[RequestItem], spec: TaskSpec) -> None:
        if spec.num_fewshot or spec.metric or spec.filter:
            raise ConfigError(f"the task {name} takes no num_fewshot, metric or filter; put examples in its messages")
        self._items, self._max_tokens = items, spec.max_tokens or DEFAULT_MAX_TOKENS
        # A request that differs from another only in its limit is a repeat.
        digests = [digest([_without_limit(item.body), item.match, item.answers]) for item in items]
        super().__init__(name, spec, any("messages" in item.body for item in items), digests)
        self.is_unlabelled = items[0].match is None
        self.is_right_or_wrong = not self.is_unlabelled
        self.needs_parsers = any(
            key in _SHAPING_FIELDS or key.startswith("guided_") for item in items for key in item.body
        )
        matches = {item.match or SAME_RESULT for item in items}
        self.metric = matches.pop() if len(matches) == 1 else "match"
        self.usual_max_tokens = DEFAULT_MAX_TOKENS
        own_limits = [[item.body.get(key) for key in _LIMITS] for item in items]
        self.content_digest = digest([self.data_digest, spec.match, own_limits])
        self.digest = digest([self.content_digest, self._max_tokens])

    def check(self, front_end: FrontEnd, wanted: int | None) -> None:
        """Tries as many items as are wanted. Traffic that the model cannot take is left out: nobody can mend it."""
        taken: list[int] = []
        refusals = []
        for index in self.order:
            if len(taken) == wanted:
                break
            try:
                front_end.exchange(*self._arguments(index))
                taken.append(index)
            except RequestError as error:
                refusals.append(f"{self._items[index].place}: {error}")
                if self.source != "traffic":
                    raise ConfigError(refusals[0]) from error
        self.num_refused = len(refusals)
        if len(refusals) > len(taken):  # the rest would be no fair sample
            raise ConfigError(f"this model cannot take most requests of {self.name}, such as {refusals[0]}")
        if refusals:
            logger.warning(
                "Leaving out %d requests that this model cannot take, such as %s", len(refusals), refusals[0]
            )
        self.order = taken + self.order[len(taken) + len(refusals) :]

    def chance(self, indexes: Sequence[int]) -> float:
        return chance_of_guessing([str(self._items[index].answers) for index in indexes])

    def requests(self, index: int, render_chat: Callable[..., str] | None) -> list[Instance]:
        return [Instance(SERVED, {}, self._arguments(index), 0, (self.name, index, 1))]

    def outcome(self, index: int, answered: list[Instance]) -> Outcome:
        item, reply = self._items[index], answered[0].resps[0]
        prompt = str(item.body["messages"][-1].get("content") if "messages" in item.body else item.body["prompt"])
        shown = "\n".join(filter(None, [reply.text, structured.canonical_calls(reply.calls)]))
        if item.match is None:
            # If it was the request's own limit, this is the reply that its client gets.
            is_as_served = bool(shown) and self._own_limit(item) <= self._max_tokens
            is_unanswered = reply.is_cut_off and not is_as_served
            return Outcome(None, {}, prompt, shown, "", self._result(reply), reply.is_cut_off, is_unanswered)
        score, expected = int(_is_right(item.match, reply, item.answers)), " | ".join(item.answers) or "no call"
        is_unanswered = reply.is_cut_off and not score
        return Outcome(score, {self.metric: score}, prompt, shown, expected, None, reply.is_cut_off, is_unanswered)

    def aggregate(self, outcomes: Sequence[Outcome]) -> dict[str, float | None]:
        return {} if self.is_unlabelled else {self.metric: fmean(outcome.score or 0 for outcome in outcomes)}

    def _own_limit(self, item: RequestItem) -> float:
        given = (item.body[key] for key in _LIMITS if item.body.get(key) is not None)
        limit = next(given, float("inf"))
        if isinstance(limit, bool) or not isinstance(limit, int | float) or limit < 1:
            raise RequestError("max_tokens must be a number of at least 1", "max_tokens")
        return limit

    def _arguments(self, index: int) -> tuple[dict[str, Any], int]:
        item = self._items[index]
        return _without_limit(item.body), int(min(self._own_limit(item), self._max_tokens))

    def _result(self, reply: Reply) -> str:
        """Its tool calls, or else its JSON, or else its answer. Empty if it has none."""
        match = self.spec.match
        if reply.calls:
            return f"calls: {structured.canonical_calls(reply.calls)}"
        if match == "tool_call" or not reply.text.strip():
            return ""
        if match == "last_number" and (number := last_number(plain(reply.text))) is not None:
            return f"number: {number.normalize()}"
        found = structured.json_in(reply.text, searches_prose=match == "json")
        return f"json: {found}" if found else f"text: {plain(reply.text)}"


def _without_limit(body: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in body.items() if key not in _LIMITS}


def _is_right(match: str, reply: Reply, answers: Sequence[str]) -> bool:
    if match == "tool_call":
        # A reply that was cut off has not shown that it calls nothing.
        return structured.canonical_calls(reply.calls) in answers and (bool(reply.calls) or not reply.is_cut_off)
    if match == "json":
        return structured.json_in(reply.text, searches_prose=True) in answers
    return is_match(match, reply.text, answers)
