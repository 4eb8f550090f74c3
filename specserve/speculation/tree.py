"""One request's guesses in one step, from all drafters together."""

from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field

from specserve.scheduler.sequence import Work
from specserve.speculation.odds import Estimate, Odds
from specserve.speculation.policy import Prices

MAX_OFFERS = 512
FORCED = "grammar"  # stands for a drafter, where only one token is allowed


@dataclass(eq=False, slots=True)
class Guess:
    """A drafted token in its place."""

    token: int
    position: int
    share: float = 1.0  # its chance if its parent is right
    chance: float = 1.0  # that it and all its ancestors are right
    drafter: str = ""  # the one that was surest of it
    children: list["Guess"] = field(default_factory=list)
    path: tuple[int, ...] = ()  # the drafted tokens up to and with its own; only where the reply is constrained

    def reassess(self, share: float, parent: "Guess") -> None:
        self.share, self.chance = share, share * parent.chance
        for child in self.children:
            child.reassess(child.share, self)

    def likeliest_line(self) -> Iterator["Guess"]:
        guess = self
        while guess.children:
            guess = max(guess.children, key=lambda child: child.share)
            yield guess


class Tree:
    def __init__(self, work: Work, max_num_tokens: int, least_chance: float) -> None:
        self.work, self.sequence, self.max_num_tokens, self.least_chance = (
            work,
            work.sequence,
            max_num_tokens,
            least_chance,
        )
        tokens, known = self.sequence.tokens, self.sequence.num_known
        self.context = len(tokens)
        self.root = Guess(tokens[-1], len(tokens) - 1)
        # If the last token is a promise, a drafter on the host must guess that one too. That guess takes no row.
        self.last_known = self.root if known == len(tokens) else Guess(tokens[known - 1], known - 1)
        # The target adds a token of its own after the draft, so the last token of a reply is never drafted.
        self.last_position = min(self.root.position + max_num_tokens, self.sequence.max_length - 2)
        self.last_position = min(self.last_position, self.sequence.next_eviction - 1)
        self._offers: list[tuple[Guess, Guess, Estimate]] = []  # parents before their children
        self._add_forced(self.root)

    def offer(
        self,
        drafter: str,
        odds: Odds,
        parent: Guess,
        token: int,
        confidence: float,
        kind: Hashable = None,
        rank: int = 0,
    ) -> tuple[Guess | None, Estimate]:
        """The guess is None if it is too deep or too unlikely. The drafter is marked on it all the same."""
        twin = next((child for child in parent.children if child.token == token), None)
        others = [child for child in parent.children if child is not twin]
        is_disputed = any(child.drafter != drafter for child in others)
        is_surest = not twin or confidence > twin.share
        if twin and twin.drafter != drafter:  # two drafters rarely agree on a wrong token
            confidence = 1 - (1 - confidence) * (1 - twin.share)
        estimate = odds.estimate(self.sequence, confidence, (kind, rank, bool(twin), is_disputed), rank > 0)
        if len(self._offers) >= MAX_OFFERS or parent.position >= self.last_position:
            return None, estimate
        if twin and twin.drafter in (drafter, FORCED):
            return twin, estimate
        constraint = self.sequence.constraint
        if constraint and (token in self.sequence.end_tokens or not constraint.allows(parent.path, token)):
            return None, estimate

        guess = twin or Guess(token, parent.position + 1, 0.0, 0.0, path=(*parent.path, token) if constraint else ())
        self._offers.append((parent, guess, estimate))
        share = min(estimate.chance, 1 - sum(child.share for child in others if child.drafter == drafter))
        if not twin and share * parent.chance < self.least_chance:
            return None, estimate
        if not twin:
            parent.children.append(guess)
            self._add_forced(guess)
        if share > guess.share or not twin:
            guess.drafter = drafter if is_surest else guess.drafter
            guess.reassess(max(share, 0.0), parent)
        for child in others:
            if child.share > 1 - guess.share:
                child.reassess(1 - guess.share, parent)
        return guess, estimate

    def _add_forced(self, guess: Guess) -> None:
        while (constraint := self.sequence.constraint) and guess.position < self.last_position:
            token = constraint.forced(guess.path)
            if token is None or token in self.sequence.end_tokens:
                return
            guess.children.append(Guess(token, guess.position + 1, 1.0, guess.chance, FORCED, [], (*guess.path, token)))
            guess = guess.children[0]

    def first_rows(self) -> list[Guess]:
        """The guesses that follow the last token, the likeliest first."""
        parents = [self.root] if self.last_known is self.root else [self.root, *self.last_known.children]
        return sorted((child for parent in parents for child in parent.children), key=lambda guess: -guess.chance)

    def valued(self, prices: Prices) -> list[tuple[float, Guess]]:
        """Its best guesses in falling order, parents first, each with its chance less the price of its attention."""
        if not (self._offers or self.root.children):
            return []
        on_line, off_line = prices.of_attention(self.context), prices.of_attention(self.context, starts_branch=True)
        valued, families = [], [(1.0, self.first_rows())]
        for ceiling, siblings in families:
            for place, guess in enumerate(siblings):
                value = min(ceiling, guess.chance - (off_line if place else on_line))
                valued.append((value, guess))
                if guess.children:
                    families.append((value, sorted(guess.children, key=lambda child: -child.chance)))
        return sorted(valued, key=lambda entry: -entry[0])[: self.max_num_tokens]

    def settle(self, resolve: Callable[[list[int]], list[int]]) -> None:
        """Once the step is committed: marks every guess whose parent was right, whether or not it had a row."""
        right, tokens = {self.root, self.last_known}, self.sequence.tokens
        guessed = resolve([guess.token for _, guess, _ in self._offers])
        for (parent, guess, estimate), token in zip(self._offers, guessed, strict=True):
            if self.sequence.constraint and parent.path == tuple(tokens[self.context : parent.position + 1]):
                right.add(parent)  # forced tokens are not among the offers
            if parent in right and guess.position < len(tokens):
                estimate.learn(token == tokens[guess.position])
                if token == tokens[guess.position]:
                    right.add(guess)
