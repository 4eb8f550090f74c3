"""Drafts with a DFlash head, whose one step guesses a whole block."""

from specserve.models.heads.dflash import DFlashRunner
from specserve.scheduler.sequence import Sequence
from specserve.speculation import policy
from specserve.speculation.costs import Load
from specserve.speculation.kv_drafter import KvDrafter
from specserve.speculation.market import Market
from specserve.speculation.odds import Odds
from specserve.speculation.tree import Tree
from specserve_kernels.batch import Span


class BlockDrafter(KvDrafter):
    _runner: DFlashRunner
    _knows_paths = False

    def _draft(self, trees: list[Tree], market: Market, odds: Odds) -> bool:
        runner, config = self._runner, self._runner.config
        row_price, spans, chosen, load = market.row_price(len(trees)), [], [], Load()
        asked: list[tuple[Sequence, tuple[int, ...], range]] = []
        for tree in self._worth_a_block(trees, row_price, market, odds):
            # The head knows only whole blocks, so one is cut short only where there is no room.
            sequence, start = tree.sequence, tree.root.position
            rows = min(config.block_size, sequence.max_length - start, runner.max_num_tokens - load.rows)
            if rows > 1 and self._scheduler.reserve(sequence, start + rows):
                outputs = rows - (not config.sample_from_anchor)
                spans.append(
                    Span(
                        [tree.root.token, *[config.mask_token] * (rows - 1)],
                        start,
                        sequence.blocks,
                        outputs,
                        (),
                        sequence.evicted,
                    )
                )
                chosen.append(tree)
                load = load.plus(rows, tree.context)
                usual, least = sum(outlook := odds.outlook(sequence)) / len(outlook), max(row_price, tree.least_chance)
                for depth in range(outputs):  # the penalties cannot know the guesses before, and get the last token
                    ranks = self._ranks(usual**depth, least, market) if depth < tree.max_num_tokens else range(0)
                    asked.append((sequence, (tree.root.token,) * depth, ranks))
        if not spans:
            return False
        self._catch_up(chosen, market, slack=0)
        stopwatch = runner.backend.stopwatch()
        runner.forward(spans)
        by_place = iter(self._choose(asked))
        self._time(market, load, stopwatch)
        for tree, span in zip(chosen, spans, strict=True):
            tips = [tree.root]
            for depth in range(span.num_outputs):  # a place's guesses are the same whatever precedes it
                candidates = next(by_place)
                tips = [guess for tip in tips for guess in self._offer(tree, odds, tip, candidates, depth)]
        return True

    def _worth_a_block(self, trees: list[Tree], row_price: float, market: Market, odds: Odds) -> list[Tree]:
        for tree in trees:
            self._skip_filled_blocks(tree.sequence)
        if market.is_pinned:
            return [tree for tree in trees if not tree.first_rows()]
        rows, context = self._runner.config.block_size, sum(tree.context for tree in trees)
        step_price = market.prices.of(self._cost.seconds(Load(rows * len(trees), context, rows * context))) / len(trees)
        wanted, gains = [], []
        for tree in trees:
            price = max(tree.least_chance, row_price + market.prices.of_attention(tree.context))
            gain, tokens = policy.gain_of_a_round(odds.outlook(tree.sequence), price, 0.0)
            gain -= sum(max(0.0, rival.chance - price) for rival in tree.root.likeliest_line())
            if self._repays_catching_up(tree, market, gain > step_price, gain - step_price, tokens):
                wanted.append(tree)
                gains.append(gain)
        taken = policy.share_a_step(gains, [tree.context for tree in wanted], self._cost, market.prices, rows)
        return [wanted[index] for index in taken]
