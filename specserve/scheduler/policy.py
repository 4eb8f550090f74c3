"""Who goes first, who is held back, and who gives way. Pure rules; the scheduler applies them."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from operator import attrgetter

from specserve.scheduler.sequence import Sequence

AGEING_PERIOD = 4  # one admission in this many goes to the sequence that has waited longest
LONG_REPLY = 128
_LONG_PROMPT_CLASS = 2
_ORDINARY_CONTEXT = 4096  # beyond it, attention decides what a row costs
_TURN = 16  # tokens that a sequence gains, once admitted, before it can be asked to give way


def size_class(tokens: int) -> int:
    """0 up to 256 tokens, 1 up to 1,024, and so on."""
    return max(0, (tokens - 1).bit_length() - 7) // 2


@dataclass(frozen=True)
class SchedulingPolicy:
    policy: str = "fcfs"
    chunks_prompts: bool = True  # otherwise nothing else runs while a prompt is read
    reserved_slots: int = 0  # for priorities below 0
    throttled_tokens: int = 12  # in a step, for all the prompts that are held back

    @property
    def is_fair(self) -> bool:
        return self.policy != "fcfs"

    def rank(self, sequence: Sequence) -> tuple[int, int, int, int]:
        if not self.is_fair:
            return sequence.priority, 0, 0, sequence.arrival
        return sequence.priority, sequence.size_class, sequence.turn, sequence.arrival

    def holds_back(self, reader: Sequence, others: Iterable[Sequence]) -> bool:
        """Whether a long step for this prompt would delay a sequence that should not wait for it."""
        if not (self.is_fair and self.chunks_prompts):
            return False
        is_long = reader.size_class >= _LONG_PROMPT_CLASS
        return any(
            other.priority < reader.priority or (is_long and other.priority == reader.priority and _is_short(other))
            for other in others
        )

    def prefill_cost(self, reader: Sequence, others: Iterable[Sequence]) -> int:
        """How many of a step's tokens each token of this prompt counts as, so that streams keep their pace."""
        cost = _row_cost(reader)
        pauses_a_stream = cost > 1 and any(other.is_decoding for other in others)
        return cost if self.is_fair and self.chunks_prompts and pauses_a_stream else 1

    def paced(self, decoding: list[Sequence], slots: int) -> list[Sequence]:
        """Those that get a row in this step. Beside other calls, a call's choices with long contexts take turns."""
        long = [one for one in decoding if _row_cost(one) > 1] if self.is_fair else []
        if not long or all(one.call is long[0].call for one in decoding):
            return decoding
        spent, resting = Counter[object](), set[Sequence]()
        for sequence in sorted(long, key=attrgetter("num_generated")):
            if spent[sequence.call] >= slots:
                resting.add(sequence)
            spent[sequence.call] += _row_cost(sequence)
        return [sequence for sequence in decoding if sequence not in resting]

    def gives_way(self, running: Sequence, newcomer: Sequence, may_pause_more: bool) -> bool:
        gained = len(running.tokens) - running.length_at_start
        if not self.is_fair or gained < _TURN or running.priority != newcomer.priority:
            return gained >= _TURN and running.priority > newcomer.priority
        if newcomer.size_class > 0 or running.num_generated < LONG_REPLY:
            return False
        # Long replies take turns, or one that was paused for another long one would wait for its end.
        return gained >= LONG_REPLY if newcomer.num_generated else may_pause_more


class CallerTurns:
    """Start-time fair queuing: a caller has one sequence in each round, and a newcomer joins the current round."""

    def __init__(self) -> None:
        self._current = 0
        self._next_of_caller: dict[str, int] = {}

    def take(self, caller: str) -> int:
        turn = max(self._current, self._next_of_caller.get(caller, 0))
        self._next_of_caller[caller] = turn + 1
        return turn

    def begin(self, turn: int) -> None:
        """A sequence of this round has been admitted."""
        self._current = max(self._current, turn)

    def forget_all_but(self, sequences: Iterable[Sequence]) -> None:
        """A caller owes nothing for sequences that have left the queue, and takes no memory without any."""
        self._next_of_caller = {}
        for sequence in sequences:
            self._next_of_caller[sequence.caller] = max(sequence.turn + 1, self._next_of_caller.get(sequence.caller, 0))


def _row_cost(sequence: Sequence) -> int:
    """In rows of an ordinary context."""
    return 1 + (sequence.computed - sequence.evicted) // _ORDINARY_CONTEXT


def _is_short(sequence: Sequence) -> bool:
    return sequence.size_class < _LONG_PROMPT_CLASS and sequence.num_generated < LONG_REPLY
