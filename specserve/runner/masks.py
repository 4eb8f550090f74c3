"""The grammar masks of one pass: for each constrained request, one for its root and one for each node."""

from typing import NamedTuple

import numpy as np

from specserve.grammar.constraint import Constraint, Path
from specserve.kv_cache.ops import Ints
from specserve.scheduler.output import SchedulerOutput
from specserve_kernels.records import Records


class Masks(NamedTuple):
    firsts: Ints  # for each entry, the place of its root's mask
    masks: list[bytes]


def pass_masks(step: SchedulerOutput, trees: Records, nodes: Records) -> Masks:
    """Every step before this one must be committed. `trees` and `nodes` are those of the entries that draft."""
    firsts, masks = np.zeros(len(step.rows), np.int64), list[bytes]()
    for entry in np.flatnonzero(step.is_constrained).tolist():
        sequence = step.sequences[entry]
        constraint = sequence.constraint
        assert constraint
        is_mid_prompt = step.positions[entry] + step.num_tokens[entry] < step.lengths[entry]
        if sequence.row is None or is_mid_prompt:  # nothing that it samples is used, so any mask will do
            continue
        firsts[entry] = len(masks)
        masks.append(constraint.mask(()))
        if entry < len(trees):
            own = nodes[entry, : trees["num_nodes"][entry]]
            masks += _node_masks(constraint, own)
    return Masks(firsts, masks)


def _node_masks(constraint: Constraint, nodes: Records) -> list[bytes]:
    tokens, parents, orders = (nodes[name].tolist() for name in ("token", "parent", "order"))
    paths: dict[int, Path | None] = {0: ()}

    def path_of(node: int) -> Path | None:
        """None where the grammar rules the node out, so that the target can never reach it."""
        if node not in paths:
            before, token = path_of(parents[node]), tokens[node]
            paths[node] = (*before, token) if before is not None and constraint.allows(before, token) else None
        return paths[node]

    in_pass = sorted((node for node, order in enumerate(orders) if order >= 0), key=orders.__getitem__)
    return [constraint.mask(path_of(node) or ()) for node in in_pass]
