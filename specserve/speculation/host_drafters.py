"""The drafters that run on the host: forced tokens, predictions, earlier requests, edits and the user's own."""

import logging
from abc import ABC, abstractmethod
from collections import defaultdict
from itertools import repeat

import numpy as np

from specserve.kv_cache.ops import Ints
from specserve.scheduler.output import SchedulerOutput
from specserve.scheduler.sequence import Sequence
from specserve.speculation.corpus import Corpus
from specserve.speculation.drafter import Draft, Drafter
from specserve.speculation.edits import EditedCopy
from specserve.speculation.matching import as_text, confidences_from
from specserve.speculation.offers import Offers
from specserve.speculation.prediction import MIN_MATCH_LENGTH

logger = logging.getLogger(__name__)

_COPIED_IN_A_STEP = 4  # tokens, from which on a reply is followed for its edits


class HostDrafter(ABC):
    name: str  # its label in the metrics

    def has_work(self, step: SchedulerOutput) -> bool:
        return True

    @abstractmethod
    def offer(self, offers: Offers, number: int) -> None:
        """`number` is its own among the engine's drafters."""

    def after_step(self) -> None:  # noqa: B027
        """For work that no draft waits for."""

    def remember(self, sequence: Sequence) -> None:  # noqa: B027
        """Learns of a sequence that has ended."""

    def forget(self) -> None:  # noqa: B027
        """Drops what it remembers."""


class GrammarDrafter(HostDrafter):
    """Where a grammar allows only one token, that one is always right."""

    name = "grammar"

    def has_work(self, step: SchedulerOutput) -> bool:
        return step.has_constraints

    def offer(self, offers: Offers, number: int) -> None:
        for entry, reach in offers.reach(offers.step.is_constrained).items():
            sequence, path = offers.step.sequences[entry], tuple[int, ...]()
            while sequence.constraint and len(path) < reach:
                token = sequence.constraint.forced(path)
                if token is None or token in sequence.end_tokens:
                    break
                path = (*path, token)
            offers.add_chain(entry, number, path, repeat(1.0))


class PredictionDrafter(HostDrafter):
    name = "prediction"

    def has_work(self, step: SchedulerOutput) -> bool:
        return bool(np.count_nonzero(step.has_prediction))

    def offer(self, offers: Offers, number: int) -> None:
        for entry, reach in offers.reach(offers.step.has_prediction).items():
            prediction = offers.step.sequences[entry].prediction
            if prediction and (prediction.matched >= MIN_MATCH_LENGTH or not offers.budget.is_fixed_length):
                tokens = [*map(ord, prediction.upcoming(reach))]
                offers.add_chain(entry, number, tokens, confidences_from(prediction.matched))


class CorpusDrafter(HostDrafter):
    """Lookup in earlier requests. Lookup in a request's own tokens runs on the device."""

    name = "lookup"

    def __init__(self, shortest: int, longest: int, corpus: Corpus) -> None:
        self.shortest, self._longest, self._corpus = shortest, longest, corpus

    def has_work(self, step: SchedulerOutput) -> bool:
        return not self._corpus.is_empty

    def offer(self, offers: Offers, number: int) -> None:
        for entry, reach in offers.reach().items():
            sequence = offers.step.sequences[entry]
            length, text, end = self._corpus.longest_match(sequence.cache_salt, sequence.tokens[-self._longest :])
            if length >= self.shortest:
                offers.add_chain(entry, number, [*map(ord, text[end : end + reach])], confidences_from(length))

    def after_step(self) -> None:
        self._corpus.index_some()

    def remember(self, sequence: Sequence) -> None:
        if sequence.num_generated:  # what came from the prefix cache is known already
            first = max(0, (sequence.num_cached or 0) - self._longest)
            self._corpus.add(sequence.cache_salt, as_text(sequence.tokens[first:]))

    def forget(self) -> None:
        self._corpus.clear()


class EditDrafter(HostDrafter):
    """Lookup's copies, with the edits that the reply has made to them before.

    It guesses under the number of the lookup on the device. So the two share what is learned of copies, and where they
    differ, the plain copy gets the chance that the edit leaves.
    """

    name = "lookup"

    def __init__(self) -> None:
        self._copies = defaultdict[Sequence, EditedCopy](EditedCopy)
        self._followed: set[Sequence] = set()  # so that a reply that is not copying costs nothing

    def note_step(self, step: SchedulerOutput, copied_entries: Ints) -> None:
        """With an entry for each token that lookup has guessed right."""
        if len(copied_entries) >= _COPIED_IN_A_STEP:
            entries = np.flatnonzero(np.bincount(copied_entries) >= _COPIED_IN_A_STEP)
            self._followed.update(step.sequences[entry] for entry in entries.tolist())

    def has_work(self, step: SchedulerOutput) -> bool:
        return bool(self._followed)

    def offer(self, offers: Offers, number: int) -> None:
        sequences = offers.step.sequences
        reaches = offers.reach(np.array([sequence in self._followed for sequence in sequences]))
        self._followed = set()
        for entry, reach in reaches.items():
            sequence = sequences[entry]
            copy = self._copies[sequence]
            copy.follow(sequence.tokens)
            if copy.has_place:
                self._followed.add(sequence)
                offers.add_chain(entry, number, *copy.guesses(reach))

    def remember(self, sequence: Sequence) -> None:
        self._copies.pop(sequence, None)
        self._followed.discard(sequence)


class CustomDrafter(HostDrafter):
    def __init__(self, drafter: Drafter, vocab: int) -> None:
        self.name, self._vocab = drafter.name, vocab
        self._drafter: Drafter | None = drafter

    def offer(self, offers: Offers, number: int) -> None:
        if self._drafter is None:
            return
        try:
            self._drafter.propose(
                [Draft(offers, entry, number, reach, self._vocab) for entry, reach in offers.reach().items()]
            )
        except Exception:
            logger.exception("The drafter %s failed, and will not be asked again", self.name)
            self._drafter = None
