"""A small model that guesses with the target's own sampling rule and noise, so the two agree often."""

from dataclasses import dataclass, field
from functools import partial

from specserve.models.runner import ModelRunner
from specserve.scheduling.blocks import BlockPool
from specserve.scheduling.sequence import Sequence, Work
from specserve.speculation.drafter import Drafter, DraftPlan, Guesses, Observer
from specserve.speculation.estimates import HitRate, StepCost
from specserve_kernels.batch import Span
from specserve_kernels.ops import Stopwatch
from specserve_kernels.sampling import Draw

_CONFIDENCE_BINS = 10
_PRIOR_HIT_RATE = 0.7
# Catching up pays off over the rest of a reply, which may well end before its cap.
_STEPS_AHEAD = 64


@dataclass
class _Round:
    chains: dict[Work, Guesses] = field(default_factory=dict)
    num_fed: dict[Work, int] = field(default_factory=dict)  # drafted tokens that the model has read, and holds KV for
    steps: list[tuple[int, Stopwatch]] = field(default_factory=list)  # each with its rows


class ModelDrafter(Drafter):
    def __init__(self, runner: ModelRunner, cost: StepCost, pool: BlockPool, num_tokens: int) -> None:
        self._runner, self._cost, self._pool, self._num_tokens = runner, cost, pool, num_tokens
        self._overall = HitRate(_PRIOR_HIT_RATE)
        self._by_confidence = [HitRate(0.25 + 0.7 * (rank + 1) / _CONFIDENCE_BINS) for rank in range(_CONFIDENCE_BINS)]

    def propose(self, candidates: list[Work], plan: DraftPlan) -> Observer:
        for work in candidates:
            self._skip_filled_blocks(work.sequence)
        state = _Round()
        active = self._worth_a_guess(candidates, state, plan)
        self._catch_up([work.sequence for work in active])
        state.chains = {work: Guesses(work.sequence, len(work.sequence.tokens)) for work in active}
        while active:
            extended = []
            for work, (token, rates) in zip(active, self._guess(active, state), strict=True):
                state.chains[work].add(token, *rates)
                if token not in work.sequence.end_tokens and plan.extend(work, token, state.chains[work].chance):
                    extended.append(work)
            active = self._worth_a_guess(extended, state, plan)
        return partial(self._observe, state)

    def _observe(self, state: _Round) -> None:
        for rows, stopwatch in state.steps:
            self._cost.observe(rows, stopwatch.seconds())
        for work, guesses in state.chains.items():
            sequence, right = work.sequence, guesses.settle(self._runner.backend.resolve)
            sequence.drafter_computed = guesses.start + min(right, state.num_fed[work])
            self._pool.filled_by_drafter.update(sequence.blocks[: sequence.drafter_computed // self._runner.block_size])
        for rate in (self._overall, *self._by_confidence):
            rate.fade()

    def _skip_filled_blocks(self, sequence: Sequence) -> None:
        """Takes over the drafter's KV in blocks that came from the prefix cache or from another choice."""
        block_size = self._runner.block_size
        index = sequence.drafter_computed // block_size
        while index < len(sequence.blocks) and sequence.blocks[index] in self._pool.filled_by_drafter:
            index += 1
        # The newest token is read in any case, for its logits.
        sequence.drafter_computed = min(max(sequence.drafter_computed, index * block_size), len(sequence.tokens) - 1)

    def _worth_a_guess(self, candidates: list[Work], state: _Round, plan: DraftPlan) -> list[Work]:
        """Those for which one more step of the model is expected to pay, if together they pay for the step."""
        row_price, gains = plan.row_price(), {}
        for work in candidates:
            sequence = work.sequence
            if not plan.has_room(work) or len(sequence.tokens) + len(work.draft) > self._runner.max_positions:
                continue
            if work.draft:
                gain = state.chains[work].chance * self._overall.value - row_price
            else:
                behind = len(sequence.tokens) - 1 - sequence.drafter_computed
                steps_ahead = min(_STEPS_AHEAD, sequence.max_length - len(sequence.tokens))
                gain = self._overall.value - row_price - plan.price(behind * self._cost.per_row) / steps_ahead
            if gain >= 0:
                gains[work] = gain
        return list(gains) if sum(gains.values()) >= plan.price(self._cost.seconds(len(gains))) else []

    def _catch_up(self, sequences: list[Sequence]) -> None:
        """Reads what the model has missed, until the rest of it fits in the step of the first guess."""
        share = self._runner.max_rows // max(1, len(sequences))
        for sequence in sequences:
            while len(sequence.tokens) - sequence.drafter_computed > share:
                start = sequence.drafter_computed
                sequence.drafter_computed = min(start + self._runner.max_rows, len(sequence.tokens) - 1)
                self._runner.forward(
                    [Span(sequence.tokens[start : sequence.drafter_computed], start, sequence.blocks, 0)]
                )

    def _guess(self, active: list[Work], state: _Round) -> list[tuple[int, list[HitRate]]]:
        """For each, a token and the rates that it counts towards, the most telling first."""
        backend, spans = self._runner.backend, []
        stopwatch = backend.stopwatch()
        for work in active:
            sequence = work.sequence
            unread = work.draft[-1:] or sequence.tokens[sequence.drafter_computed :]
            spans.append(Span(unread, len(sequence.tokens) + len(work.draft) - len(unread), sequence.blocks, 1))
            state.num_fed[work] = len(work.draft)
        self._runner.forward(spans)
        guessed = []
        for rows, logits in self._runner.logits():
            works = active[rows.start : rows.stop]
            draws = [Draw(row, work.sequence.rule, work.sequence.tokens, work.draft) for row, work in enumerate(works)]
            sampled = backend.start_sampling(logits, self._num_tokens, draws)
            if backend.is_queued:  # to learn the confidence, the device would have to wait for the host
                guessed += [(promise, [self._overall]) for promise in sampled.tokens]
            else:
                guessed += [(token, [self._rate_at(confidence), self._overall]) for token, confidence in sampled.wait()]
        stopwatch.stop()
        state.steps.append((sum(len(span.tokens) for span in spans), stopwatch))
        return guessed

    def _rate_at(self, confidence: float) -> HitRate:
        return self._by_confidence[int(min(_CONFIDENCE_BINS - 1, confidence * _CONFIDENCE_BINS))]
