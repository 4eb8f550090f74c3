"""Drafters that grow a tree one level a step: a small model, the target's own 4-bit copy, or an EAGLE-3 head."""

from functools import partial
from itertools import islice
from typing import NamedTuple

from specserve.scheduler.branches import Branch, Branches
from specserve.scheduler.sequence import Sequence
from specserve.speculation import policy
from specserve.speculation.costs import Load
from specserve.speculation.kv_drafter import KvDrafter
from specserve.speculation.market import Market
from specserve.speculation.odds import Odds
from specserve.speculation.short_vocab import ShortVocab
from specserve.speculation.tree import Guess, Tree
from specserve_kernels.batch import Span

_MOST_UNREAD_IN_A_STEP = 16


class _Tip(NamedTuple):
    """A guess that the model may read next, in order to guess on."""

    tree: Tree
    guess: Guess
    path: tuple[int, ...] = ()  # the drafted tokens up to and with its own
    branch: Branch | None = None  # its parent's, and once it is read its own
    parent_row: int = 0  # among the outputs of the step before


class ModelDrafter(KvDrafter):
    short_vocab: ShortVocab | None = None

    def _draft(self, trees: list[Tree], market: Market, odds: Odds) -> bool:
        trees = [tree for tree in trees if tree.context <= self._runner.max_positions]
        outlooks = {tree: odds.outlook(tree.sequence) for tree in trees}
        row_price = market.row_price(len(trees))
        tips = self._first_tips(trees, outlooks, row_price, market)
        if not tips:
            return False
        self._catch_up(
            [tip.tree for tip in tips],
            market,
            min(_MOST_UNREAD_IN_A_STEP, self._runner.max_num_tokens // len(tips)) - 1,
        )
        with Branches(self._scheduler) as branches:
            tips = [
                tip._replace(branch=branches.trunk(tip.tree.sequence, tip.tree.context - self._runner.lag))
                for tip in tips
            ]
            spans = [self._unread(tip.tree.sequence, tip.tree.context, 1) for tip in tips]
            trunks = {tip.tree: tip for tip in tips}
            for tree in trunks:
                self._mark_read(tree.sequence, tree.context)
            while tips:
                children = self._guess(tips, spans, row_price, market, odds)
                row_price = market.row_price(len(children))
                tips, spans = self._place(self._worth_a_step(children, outlooks, row_price, market), branches)
                trunks.update((tip.tree, tip) for tip in tips if tip.branch and not tip.branch.parent)
        if self._runner.keeps_guesses:
            market.afterwards.append(partial(self._keep_right_guesses, list(trunks.values())))
        return True

    def _first_tips(
        self, trees: list[Tree], outlooks: dict[Tree, list[float]], row_price: float, market: Market
    ) -> list[_Tip]:
        for tree in trees:
            self._skip_filled_blocks(tree.sequence)
        if market.is_pinned:
            return [_Tip(tree, tree.root) for tree in trees if not tree.first_rows()]
        context = sum(tree.context for tree in trees)
        step_price = market.prices.of(self._cost.seconds(Load(len(trees), context, context))) / max(1, len(trees))
        tips = []
        for tree in trees:
            tip = _Tip(tree, tree.root)
            is_wanted = self._gain(tip, outlooks[tree], row_price, market) > step_price
            price = row_price + market.prices.of_attention(tree.context)
            round_ahead = policy.gain_of_a_round(outlooks[tree], price, step_price) if is_wanted else (0, 1)
            if self._repays_catching_up(tree, market, is_wanted, *round_ahead):
                tips.append(tip)
        return self._worth_a_step(tips, outlooks, row_price, market)

    def _gain(self, tip: _Tip, outlook: list[float], row_price: float, market: Market) -> float:
        rivals = [guess.chance for guess in islice(tip.guess.likeliest_line(), 3)]
        price = max(tip.tree.least_chance, row_price + market.prices.of_attention(tip.tree.context))
        return policy.gain_of_guessing(tip.guess.chance, outlook, rivals, price)

    def _worth_a_step(
        self, tips: list[_Tip], outlooks: dict[Tree, list[float]], row_price: float, market: Market
    ) -> list[_Tip]:
        tips = [tip for tip in tips if tip.guess.position < min(tip.tree.last_position, self._runner.max_positions)]
        if market.is_pinned:
            return tips if row_price < 1 else []
        gains = [self._gain(tip, outlooks[tip.tree], row_price, market) for tip in tips]
        taken = policy.share_a_step(gains, [tip.tree.context for tip in tips], self._cost, market.prices)
        return [tips[index] for index in taken[: self._runner.max_num_tokens]]

    def _place(self, tips: list[_Tip], branches: Branches) -> tuple[list[_Tip], list[Span]]:
        placed, spans = [], []
        for tip in tips:
            assert tip.branch
            position = tip.guess.position - self._runner.lag
            if branch := branches.follow(tip.tree.sequence, tip.branch, position):
                placed.append(tip._replace(branch=branch))
                copies = () if branch is tip.branch else branch.copies()
                spans.append(Span([tip.guess.token], position, branch.blocks, 1, copies, branch.evicted))
        return placed, spans

    def _guess(self, tips: list[_Tip], spans: list[Span], row_price: float, market: Market, odds: Odds) -> list[_Tip]:
        runner, load, short = self._runner, Load(), self.short_vocab
        stopwatch = runner.backend.stopwatch()
        if tips[0].path:
            runner.go_on(spans, [tip.parent_row for tip in tips])
        else:
            runner.forward(spans)
        if any(tip.tree.sequence.constraint for tip in tips):  # it may allow only rare tokens
            short = None
        if short and not short.pays([(tip.tree.sequence, tip.guess.chance) for tip in tips], self._cost, market.prices):
            short = None
        asked = [
            (tip.tree.sequence, tip.path, self._ranks(tip.guess.chance, max(row_price, tip.tree.least_chance), market))
            for tip in tips
        ]
        children = []
        for row, (tip, candidates) in enumerate(zip(tips, self._choose(asked, short is not None), strict=True)):
            # Without a confidence, the depth is all that tells guesses apart.
            kind = min(len(tip.path), 4) if runner.backend.is_async else None
            for guess in self._offer(tip.tree, odds, tip.guess, candidates, kind):
                children.append(_Tip(tip.tree, guess, (*tip.path, guess.token), tip.branch, row))
            load = load.plus(len(spans[row].tokens), tip.tree.context)
        self._time(market, load, stopwatch, 1 - short.saving if short else 1)
        return children

    def _keep_right_guesses(self, trunks: list[_Tip]) -> None:
        """It holds the KV of each tip's path in the sequence's own blocks."""
        for tree, _, path, _, _ in trunks:
            read, tokens = tree.context, tree.sequence.tokens
            for guessed in self._runner.backend.resolve(path):
                if read >= len(tokens) - 1 or guessed != tokens[read]:
                    break
                read += 1
            self._mark_read(tree.sequence, read)


class SelfDrafter(ModelDrafter):
    """It attends to the target's own KV, so it never reads a prompt. The target overwrites what it adds there."""

    def _skip_filled_blocks(self, sequence: Sequence) -> None:
        sequence.drafter_computed = len(sequence.tokens) - 1
