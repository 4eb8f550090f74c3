"""Decides in each step who drafts for which request, and which of their guesses are verified.

It reads no clock. Its choices follow from the costs and outcomes that it is told.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from specserve.scheduler.branches import Branch, Branches
from specserve.scheduler.scheduler import Scheduler
from specserve.scheduler.sequence import DraftRow, Work
from specserve.scheduler.sequence import Sequence as Choice
from specserve.speculation.account import STAKE, Account
from specserve.speculation.costs import Load, StepCost
from specserve.speculation.drafter import BuiltInDrafter, Draft, Drafter
from specserve.speculation.market import Market
from specserve.speculation.odds import Odds
from specserve.speculation.policy import Prices
from specserve.speculation.tree import Guess, Tree

if TYPE_CHECKING:
    from specserve_kernels.ops import Backend, Stopwatch

logger = logging.getLogger(__name__)

_MEMORY = 0.97  # of the measured gain, per step
_SLOWEST = 3  # times its estimate. A step that takes longer has stalled, through no fault of its drafts.
# Where rows are almost free, this keeps a tree from spending its cap on width.
LEAST_CHANCE = 0.04


@dataclass
class _Source:
    drafter: Drafter
    account: Account
    odds: Odds = field(default_factory=Odds)


@dataclass
class Round:
    step: list[Work]
    decoding: Load  # of the sequences that decode, without their drafts
    load: Load = field(default_factory=Load)  # of the same, with their drafts
    market: Market | None = None
    drafting: dict[str, "Stopwatch"] = field(default_factory=dict)


class Controller:
    def __init__(
        self,
        scheduler: Scheduler,
        backend: "Backend",
        drafters: Sequence[Drafter],
        cost: StepCost,
        num_tokens: int,
        max_tokens: int,
        pinned: bool,
    ) -> None:
        """Drafters are asked in order, so the cheap ones go first. `pinned` verifies `max_tokens`, pay or not."""
        self._scheduler, self._backend, self._cost = scheduler, backend, cost
        self._sources = {drafter.name: _Source(drafter, Account(STAKE * cost.floor)) for drafter in drafters}
        self._num_tokens, self._max_tokens, self._pinned = num_tokens, max_tokens, pinned
        self._plain_seconds = self._actual_seconds = cost.floor

    @property
    def drafters(self) -> list[Drafter]:
        return [source.drafter for source in self._sources.values()]

    def draft(self, step: list[Work]) -> Round:
        candidates = [work for work in step if work.is_decoding]
        context = sum(len(work.sequence.tokens) for work in candidates)
        drafted = Round(step, Load(len(candidates), context, context))
        drafted.load = drafted.decoding
        if candidates and self._sources and (market := self._open_market(step, candidates, drafted.decoding)).trees:
            drafted.market = market
            for name, source in list(self._sources.items()):
                if self._pinned or source.account.is_solvent:
                    drafted.drafting[name] = self._backend.stopwatch()
                    self._ask(source, market)
                    drafted.drafting[name].stop()
            drafted.load = self._lay_out(market, drafted.decoding)
        return drafted

    def observe(self, drafted: Round, accepted: Mapping[str, int], verify_seconds: float) -> tuple[float, float]:
        """Learns from a committed step. Returns what its tokens took, and would have taken without speculation."""
        plain = drafted.decoding
        if not plain.rows:
            # A prompt's rows are a little cheaper than a draft's, so they correct only a price that is far too high.
            prompts = Load(sum(work.count for work in drafted.step))
            if self._cost.seconds(prompts) > 1.5 * verify_seconds:
                self._cost.observe(prompts, verify_seconds)
            return 0.0, 0.0
        if plain.rows == len(drafted.step):  # otherwise it also read a prompt, and its time says little
            self._cost.observe(drafted.load, verify_seconds)
            verify_seconds = min(verify_seconds, _SLOWEST * self._cost.seconds(drafted.load))
        else:
            verify_seconds = self._cost.seconds(drafted.load)
        # As a share of the measured time, so that a machine that slows down does not look like a loss.
        plain_step = verify_seconds * self._cost.seconds(plain) / self._cost.seconds(drafted.load)
        spent = {name: stopwatch.seconds() for name, stopwatch in drafted.drafting.items()}
        invested = {}
        if market := drafted.market:
            invested = {name: stopwatch.seconds() for name, stopwatch in market.investments.items()}
            self._learn(market)

        rows = Counter(row.drafter for work in drafted.step for row in work.draft)
        row_seconds = (verify_seconds - plain_step) / max(1, rows.total())
        for name, source in self._sources.items():
            running_cost = spent.get(name, 0) - invested.get(name, 0) + rows[name] * row_seconds
            saved = accepted.get(name, 0) * plain_step / plain.rows
            source.account.settle(plain_step, saved, running_cost, invested.get(name, 0))

        actual, without = verify_seconds + sum(spent.values()), plain_step * (1 + sum(accepted.values()) / plain.rows)
        self._plain_seconds = _MEMORY * self._plain_seconds + without
        self._actual_seconds = _MEMORY * self._actual_seconds + actual - sum(invested.values())
        return actual, without

    def after_step(self) -> None:
        self._tell_own(lambda drafter: drafter.after_step())

    def retire(self, sequence: Choice) -> None:
        self._tell_own(lambda drafter: drafter.remember(sequence))

    def forget(self) -> None:
        self._tell_own(lambda drafter: drafter.forget())

    def _tell_own(self, tell: Callable[[BuiltInDrafter], None]) -> None:
        for source in self._sources.values():
            if isinstance(source.drafter, BuiltInDrafter):
                tell(source.drafter)

    def _open_market(self, step: list[Work], candidates: list[Work], plain: Load) -> Market:
        gain = max(1.0, self._plain_seconds / self._actual_seconds)
        # A draft also delays the sequences that are still reading their prompts.
        soon = plain.plus(len(step) - plain.rows, 0)
        prices = Prices(self._cost, 0.0 if self._pinned else gain * soon.rows / self._cost.seconds(soon))
        market = Market(prices, [], sum(work.count for work in step), self._scheduler.limits.max_num_batched_tokens)
        least = 0.0 if self._pinned else max(LEAST_CHANCE, prices.of_row(market.rows))
        for work in candidates if market.rows < market.max_num_tokens and least < 1 else ():
            cap = work.sequence.max_draft_tokens
            most = self._max_tokens if cap is None else min(cap, self._max_tokens)
            if work.sequence.constraint and not self._pinned:  # each guess takes a mask, whether it gets a row or not
                most = min(most, max(1, (market.max_num_tokens - market.rows) // len(candidates)))
            tree = Tree(work, most, least)
            if tree.last_position > tree.root.position:
                market.trees.append(tree)
        return market

    def _ask(self, source: _Source, market: Market) -> None:
        drafter, market.may_invest = source.drafter, source.account.may_invest
        try:
            drafter.propose([Draft(tree, market, drafter.name, source.odds, self._num_tokens) for tree in market.trees])
        except Exception:
            if isinstance(drafter, BuiltInDrafter):
                raise
            logger.exception("The drafter %s failed, and will not be asked again", drafter.name)
            del self._sources[drafter.name]

    def _lay_out(self, market: Market, load: Load) -> Load:
        winners = set(market.winners())
        with Branches(self._scheduler) as branches:

            def add(tree: Tree, guesses: list[Guess], parent: int, on: Branch) -> None:
                for guess in guesses:
                    if guess in winners and (branch := branches.follow(tree.sequence, on, guess.position)):
                        tree.work.draft.append(DraftRow(guess.token, parent, guess.position, branch, guess.drafter))
                        add(
                            tree,
                            sorted(guess.children, key=lambda child: -child.chance),
                            len(tree.work.draft) - 1,
                            branch,
                        )

            for tree in market.trees:
                add(tree, tree.first_rows(), -1, branches.trunk(tree.sequence, tree.context))
        for tree in market.trees:
            draft = tree.work.draft
            self._scheduler.trim(tree.sequence, max((row.position + 1 for row in draft), default=tree.context))
            if draft:
                load = load.plus(len(draft), tree.context, len({row.branch for row in draft}) - 1)
        return load

    def _learn(self, market: Market) -> None:
        for tree in market.trees:
            tree.settle(self._backend.resolve)
        for act in market.afterwards:
            act()
        for source in self._sources.values():
            source.odds.end_step()
