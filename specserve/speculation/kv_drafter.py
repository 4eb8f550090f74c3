"""What the drafters with weights share: a KV pool that may fall behind, and guesses from logits.

They sample with the target's own rule and noise, so the two agree often at any temperature.
"""

from abc import abstractmethod
from collections import deque
from collections.abc import Hashable, Iterable
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

from specserve.models.runner import ModelRunner
from specserve.scheduler.scheduler import Scheduler
from specserve.scheduler.sequence import Sequence
from specserve.speculation import policy
from specserve.speculation.costs import Load, StepCost
from specserve.speculation.drafter import BuiltInDrafter
from specserve.speculation.market import Market
from specserve.speculation.odds import Odds
from specserve.speculation.tree import Guess, Tree
from specserve_kernels.batch import Span
from specserve_kernels.ops import Stopwatch
from specserve_kernels.sampling import Draw

# For the first choice and each runner-up: the most that it is usually worth, and its worth if nothing is known.
_CEILINGS, _USUAL = (1.0, 0.35, 0.15), (0.7, 0.11, 0.045)
_DEMAND_MEMORY = 0.8
_USUAL_REPLY, _REPLIES_REMEMBERED = 128, 12
_IDLE_STRIDE, _IDLE_STEPS_BETWEEN_TIMINGS = 4, 200
# On catching up. The price is certain and the gain is not, and drafts make a batch's requests end at different times.
_LEAST_RETURN = 2


class Candidate(NamedTuple):
    token: int
    rank: int
    confidence: float


class KvDrafter(BuiltInDrafter):
    _knows_paths = True  # whether it has chosen a guess's ancestors when it samples that guess

    def __init__(self, name: str, runner: ModelRunner, cost: StepCost, scheduler: Scheduler, num_tokens: int) -> None:
        self.name, self._runner, self._cost, self._scheduler = name, runner, cost, scheduler
        self._num_tokens = num_tokens
        # The share of its recent steps in which a sequence had a use for this drafter.
        self._demand: WeakKeyDictionary[Sequence, float] = WeakKeyDictionary()
        self._reply_lengths = deque([_USUAL_REPLY] * 2, _REPLIES_REMEMBERED)
        self._idle_steps = 0

    def remember(self, sequence: Sequence) -> None:
        if sequence.num_generated > 1:
            self._reply_lengths.append(sequence.num_generated)

    def grow(self, trees: list[Tree], market: Market, odds: Odds) -> None:
        # Even deciding against a step takes a percent of a small model's, so an idle drafter does that less often.
        is_due = market.is_pinned or self._idle_steps < 2 * _IDLE_STRIDE or self._idle_steps % _IDLE_STRIDE == 0
        is_due = is_due or any(tree.sequence not in self._demand for tree in trees)
        self._idle_steps = 0 if is_due and self._draft(trees, market, odds) else self._idle_steps + 1
        if self._idle_steps % _IDLE_STEPS_BETWEEN_TIMINGS == _IDLE_STEPS_BETWEEN_TIMINGS - 1:
            self._time_one_row(market)

    @abstractmethod
    def _draft(self, trees: list[Tree], market: Market, odds: Odds) -> bool:
        """Returns whether it ran."""

    def _time_one_row(self, market: Market) -> None:
        """Or one slow measurement would keep it idle for good."""
        pool, runner = self._scheduler.pool, self._runner
        if pool.has_room():
            blocks, stopwatch = [pool.allocate()], runner.backend.stopwatch()
            runner.forward([Span([0], 0, blocks, 1)])
            next(runner.logits())
            stopwatch.stop()
            pool.release(blocks)
            market.afterwards.append(lambda: self._cost.rescale(stopwatch.seconds()))

    def _skip_filled_blocks(self, sequence: Sequence) -> None:
        """Takes over its KV in blocks that came from the prefix cache or from another choice."""
        block_size, filled = self._runner.block_size, self._scheduler.pool.filled_by_drafter
        index = sequence.drafter_computed // block_size
        while not sequence.evicted and index < len(sequence.blocks) and sequence.blocks[index] in filled:
            index += 1
        read = max(sequence.drafter_computed, index * block_size, sequence.evicted + self._runner.lag)
        sequence.drafter_computed = min(read, len(sequence.tokens) - 1)  # the newest is read for its logits

    def _mark_read(self, sequence: Sequence, count: int) -> None:
        lag, size = self._runner.lag, self._runner.block_size
        first, end = (max(0, read - lag) // size for read in (sequence.drafter_computed, count))
        if not sequence.evicted:
            self._scheduler.pool.filled_by_drafter.update(sequence.blocks[first:end])
        sequence.drafter_computed = max(sequence.drafter_computed, count)

    def _unread(self, sequence: Sequence, end: int, num_outputs: int) -> Span:
        start = sequence.drafter_computed
        return Span(
            sequence.tokens[start:end], start - self._runner.lag, sequence.blocks, num_outputs, (), sequence.evicted
        )

    def _repays_catching_up(self, tree: Tree, market: Market, is_wanted: bool, gain: float, tokens: float) -> bool:
        """`gain` and `tokens` are those of a round in which it is wanted."""
        sequence = tree.sequence
        demand = self._demand[sequence] = is_wanted + _DEMAND_MEMORY * (self._demand.get(sequence, 1) - is_wanted)
        behind = tree.root.position - sequence.drafter_computed
        seconds = behind * (self._cost.per_token + (tree.context - behind / 2) * self._cost.per_pair)
        if not is_wanted or seconds > max(market.may_invest, self._cost.floor):
            return False
        rest = policy.tokens_to_come(sequence.num_generated, sequence.max_length - tree.context, self._reply_lengths)
        return demand * gain * rest / tokens >= _LEAST_RETURN * market.prices.of(seconds)

    def _catch_up(self, trees: Iterable[Tree], market: Market, slack: int) -> None:
        """Reads all but the newest token of each sequence that is more than `slack` behind that."""
        runner, spans, room = self._runner, [], self._runner.max_num_tokens
        late = [tree for tree in trees if tree.root.position - tree.sequence.drafter_computed > slack]
        if not late:
            return
        stopwatch = market.investments[self.name] = runner.backend.stopwatch()
        for tree in late:
            while (start := tree.sequence.drafter_computed) < tree.root.position:
                end = min(tree.root.position, start + room)
                spans.append(self._unread(tree.sequence, end, 0))
                self._mark_read(tree.sequence, end)
                if (room := room - (end - start)) == 0:
                    runner.read(spans)
                    spans, room = [], runner.max_num_tokens
        if spans:
            runner.read(spans)
        stopwatch.stop()

    def _ranks(self, chance: float, least: float, market: Market) -> range:
        """The choices that may be worth a row, after a guess with this chance."""
        worth = _USUAL if self._runner.backend.is_async else _CEILINGS
        return range(1 if market.is_pinned else max(1, sum(chance * share >= least for share in worth)))

    def _choose(
        self, asked: list[tuple[Sequence, tuple[int, ...], range]], is_short: bool = False
    ) -> list[list[Candidate]]:
        """For each output row of the last step: its sequence, the guesses before it, and the ranks wanted."""
        backend, chosen = self._runner.backend, list[list[Candidate]]([] for _ in asked)
        # To learn tokens and confidences, a device has to wait for the host. Only a grammar is worth that.
        gives_promises = backend.is_async and not any(sequence.constraint for sequence, _, _ in asked)
        for rows, logits in self._runner.logits(is_short):
            draws = [
                Draw(
                    row,
                    sequence.rule,
                    sequence.tokens,
                    drafted,
                    rank,
                    sequence.mask(drafted) if self._knows_paths else None,
                )
                for row, (sequence, drafted, ranks) in enumerate(asked[rows.start : rows.stop])
                for rank in ranks
            ]
            sampled = backend.start_sampling(logits, self._num_tokens, draws)
            if gives_promises:
                for draw, promise in zip(draws, sampled.tokens, strict=True):
                    chosen[rows[draw.row]].append(Candidate(promise, draw.rank, _USUAL[draw.rank]))
                continue
            for draw, (token, share) in zip(draws, sampled.wait(), strict=True):
                if share > 0:  # a larger model sides with a smaller one's first choice more often than it does itself
                    confidence = 0.03 + 0.8 * share if draw.rank else 0.25 + 0.72 * share
                    chosen[rows[draw.row]].append(Candidate(token, draw.rank, confidence))
        return chosen

    def _offer(
        self, tree: Tree, odds: Odds, parent: Guess, candidates: list[Candidate], kind: Hashable = None
    ) -> list[Guess]:
        guesses = []
        for token, rank, confidence in candidates:
            if token not in tree.sequence.end_tokens:
                guess, estimate = tree.offer(self.name, odds, parent, token, confidence, kind, rank)
                guesses += [guess] if guess else []
                if rank == 0 and parent is tree.root:
                    odds.note_first_choice(estimate)
        return guesses

    def _time(self, market: Market, load: Load, stopwatch: Stopwatch, share: float = 1.0) -> None:
        """`share` is how much of a full step this one was."""
        stopwatch.stop()
        market.afterwards.append(partial(self._observe_step, load, stopwatch, share))

    def _observe_step(self, load: Load, stopwatch: Stopwatch, share: float) -> None:
        self._cost.observe(load, stopwatch.seconds() / share)
