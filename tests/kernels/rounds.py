"""The doctor's random rounds of speculation, in greater number."""

from collections import Counter

from specserve.kernel_checks.rounds import Rounds, compare_rounds
from specserve_kernels import records
from specserve_kernels.reference.backend import ReferenceBackend


def check_rounds(backend, seeds):
    """Returns how often each kind of event occurred."""
    seen, own, reference = Counter(), Rounds(backend, is_recorded=False), Rounds(ReferenceBackend(), is_recorded=False)
    for seed in seeds:
        actual = own.play(seed)
        compare_rounds(actual, reference.play(seed), f"in round {seed}")
        nodes = actual.nodes
        seen.update(
            accepted=(nodes["outcome"] & records.ACCEPTED > 0).sum(),
            twins=(nodes["share"] == 0).sum(),
            read_branches=(nodes["drafter_slot"] > nodes["depth"]).sum(),
            moved=len(actual.exact["the KV moves"][0]),
        )
    return seen
