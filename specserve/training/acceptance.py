"""Predicts from replies how many of a drafter's guesses the engine accepts."""

from collections.abc import Sequence

import torch

from specserve.models.heads.weights import DFlashHead
from specserve.models.loaded import LoadedModel
from specserve.training.batch import ReplyBatch
from specserve.training.loss import OutputHead
from specserve.training.replies import Reply
from specserve.training.unrolling import Drafter, unroll
from specserve_kernels.reference.norms import normalize

_MOST_BLOCKS = 128  # of a DFlash head in one pass, whose attention grows with their square


def model_of(drafter: Drafter) -> LoadedModel:
    return drafter if isinstance(drafter, LoadedModel) else drafter.model


@torch.no_grad()
def predict_acceptance(drafter: Drafter, head: OutputHead, replies: Sequence[Reply], depth: int) -> list[float]:
    """For chains of this depth: at each depth, the share that is accepted of the guesses whose parent was."""
    tried, accepted = [0] * depth, [0] * depth
    for reply in replies:
        runs, root = _run_lengths(drafter, head, reply, depth), 0
        # The next draft starts after the accepted tokens and one more. So drafts start more often where it is hard.
        while root < len(runs):
            for place in range(min(depth, runs[root] + 1, len(runs) - root)):
                tried[place] += 1
                accepted[place] += place < runs[root]
            root += runs[root] + 1
    return [right / max(1, count) for right, count in zip(accepted, tried, strict=True)]


def _run_lengths(drafter: Drafter, head: OutputHead, reply: Reply, max_depth: int) -> list[int]:
    """For each root, how many guesses in a row are right."""
    model = model_of(drafter)
    batch = ReplyBatch([reply], model.backend.device)
    lengths = torch.zeros_like(batch.tokens)
    for roots in batch.roots.split(_MOST_BLOCKS if isinstance(drafter, DFlashHead) else len(batch.roots)):
        at_depth = unroll(drafter, batch, roots)
        for depth in range(max_depth):
            guesses = head.guesses(normalize(at_depth(depth, roots), model.decoder.final_norm))
            roots = roots[guesses == batch.next_tokens[roots + depth]]
            lengths[roots] += 1
            if not len(roots := roots[batch.num_later[roots] > depth]):
                break
    return lengths[batch.roots].tolist()
