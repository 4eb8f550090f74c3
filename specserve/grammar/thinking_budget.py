"""`thinking_token_budget`: which token must come next, once a reply has reasoned for long enough.

That depends only on the tokens before it, so a drafted path gets the same answer as a committed one.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Literal, NamedTuple


@dataclass(frozen=True)
class ThinkingBudget:
    num_tokens: int
    opener: bytes
    closer: bytes
    closer_tokens: tuple[int, ...]
    is_open: bool  # whether the reply starts inside the reasoning
    reopener: bytes = b""  # what resumes the reasoning if it follows the closer at once
    precedes_grammar: bool = False  # whether the request's grammar, if it has one, leaves room for reasoning


class _State(NamedTuple):
    phase: Literal["before", "inside", "between", "after"]
    recent: bytes = b""  # what may be the start of a marker, since a model can spell one with several tokens
    num_spent: int = 0
    num_forced: int = 0


class ThinkingCounter:
    """Follows one reply."""

    def __init__(self, budget: ThinkingBudget, token_bytes: Callable[[int], bytes]) -> None:
        self._budget, self._token_bytes = budget, token_bytes
        self._state = _State("inside" if budget.is_open else "before")

    def advance(self, token: int) -> None:
        self._state = self._after(self._state, token)

    def forced(self, path: Iterable[int]) -> int | None:
        return self._forced(reduce(self._after, path, self._state))

    def _forced(self, state: _State) -> int | None:
        is_spent = state.phase == "inside" and state.num_spent >= self._budget.num_tokens
        return self._budget.closer_tokens[state.num_forced] if is_spent else None

    def _after(self, state: _State, token: int) -> _State:
        if state.phase == "after":
            return state
        budget, text = self._budget, state.recent + self._token_bytes(token)
        if state.phase == "inside":
            # A grammar may put the closer off, to complete a character.
            num_forced = state.num_forced + 1 if token == self._forced(state) else 0
            if budget.closer in text or num_forced == len(budget.closer_tokens):
                return _State("between" if budget.reopener else "after", num_spent=state.num_spent)
            return _State("inside", text[-len(budget.closer) :], state.num_spent + 1, num_forced)
        # As for the parser, an opener counts only at the start of the reply.
        opener, text = budget.opener if state.phase == "before" else budget.reopener, text.lstrip()
        if text.startswith(opener):
            return _State("inside", text[len(opener) :], state.num_spent)
        return state._replace(recent=text) if opener.startswith(text) else _State("after")
