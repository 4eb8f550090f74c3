"""Reads from a step's trees which guesses were verified, accepted, right and wrong."""

from typing import NamedTuple

import numpy as np

from specserve.kv_cache.ops import Ints
from specserve.runner.output import RunnerOutput
from specserve_kernels import records
from specserve_kernels.records import Records

# Up to so many nodes, plain Python is faster than the calls into NumPy.
FEW_NODES = 48
_MARKED = records.RIGHT | records.WRONG
_DEPTH, _DRAFTER, _OUTCOME = map((records.NODE.names or ()).index, ("depth", "drafter", "outcome"))


class DraftCounts(NamedTuple):
    """Of one step: for each verified node and each accepted one, its entry and its drafter."""

    verified_entries: Ints
    verified_drafters: Ints
    accepted_entries: Ints
    accepted_drafters: Ints


NO_DRAFTS = DraftCounts(*[np.zeros(0, np.int64)] * 4)


class Outcomes(NamedTuple):
    counts: DraftCounts
    marked: Records  # the nodes whose parent was right, and so are known to be right or wrong
    marked_entries: Ints


class DraftTotals:
    """Counts since the start. `num_new` has the tokens that each reply has kept; what lay beyond does not count."""

    def __init__(self, num_drafters: int, max_depth: int) -> None:
        self.num_verified, self.num_accepted = np.zeros((2, num_drafters, max_depth), np.int64)
        self.num_drafts = 0

    def add(self, output: RunnerOutput, num_new: Ints) -> Outcomes:
        return (self.add_one_by_one if output.nodes.size <= FEW_NODES else self.add_as_arrays)(output, num_new)

    def add_one_by_one(self, output: RunnerOutput, num_new: Ints) -> Outcomes:
        verified, accepted, marked = list[int](), list[int](), list[int]()  # two numbers for each node
        sizes, width = output.trees["num_nodes"].tolist(), output.nodes.shape[1]
        for entry, (size, kept) in enumerate(zip(sizes, num_new.tolist(), strict=False)):
            before = len(verified)
            for number, node in enumerate(output.nodes[entry, : size if kept else 0].tolist()):
                depth, drafter, outcome = node[_DEPTH], node[_DRAFTER], node[_OUTCOME]
                if outcome & _MARKED and depth <= kept:
                    marked += entry, entry * width + number
                if outcome & records.VERIFIED:
                    verified += entry, drafter
                    self.num_verified[drafter, depth - 1] += 1
                if outcome & records.ACCEPTED and depth < kept:
                    accepted += entry, drafter
                    self.num_accepted[drafter, depth - 1] += 1
            self.num_drafts += len(verified) > before
        firsts, seconds = np.array(verified + accepted + marked, np.int64).reshape(-1, 2).T
        first_accepted, first_marked = len(verified) // 2, (len(verified) + len(accepted)) // 2
        counts = DraftCounts(
            firsts[:first_accepted],
            seconds[:first_accepted],
            firsts[first_accepted:first_marked],
            seconds[first_accepted:first_marked],
        )
        return Outcomes(counts, output.nodes.take(seconds[first_marked:]), firsts[first_marked:])

    def add_as_arrays(self, output: RunnerOutput, num_new: Ints) -> Outcomes:
        count, width = output.nodes.shape
        is_node = np.arange(width) < (output.trees["num_nodes"] * (num_new[:count] > 0))[:, None]
        (places,) = (output.nodes["outcome"] * is_node).ravel().nonzero()
        nodes, entries = output.nodes.take(places), places // width
        outcomes, depths, kept = nodes["outcome"], nodes["depth"], num_new[entries]
        drafters = nodes["drafter"].astype(np.int64)

        is_verified = outcomes & records.VERIFIED > 0
        is_accepted = (outcomes & records.ACCEPTED > 0) & (depths < kept)
        cells = drafters * self.num_verified.shape[1] + (depths - 1)
        for totals, is_counted in ((self.num_verified, is_verified), (self.num_accepted, is_accepted)):
            totals += np.bincount(cells[is_counted], minlength=totals.size).reshape(totals.shape)
        counts = DraftCounts(entries[is_verified], drafters[is_verified], entries[is_accepted], drafters[is_accepted])
        self.num_drafts += int(np.count_nonzero(np.bincount(counts.verified_entries)))
        (marked,) = ((outcomes & _MARKED > 0) & (depths <= kept)).nonzero()
        return Outcomes(counts, nodes.take(marked), entries[marked])
