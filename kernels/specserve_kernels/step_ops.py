"""The ops of a step, around the forward passes: batching, draft trees, sampling and acceptance.

Like the layer ops, they read every size from memory and return nothing. So a backend can record them, and a whole
round of speculation runs without the host. `records.py` describes the tables that they work on.
"""

from abc import ABC, abstractmethod
from enum import IntEnum
from typing import NamedTuple

import torch

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.persistent_batch import PersistentBatch


class DrafterPass(IntEnum):
    """What a draft model reads before any node of a tree."""

    EXTEND = 0  # its unread tokens, with logits for the root
    CONTEXT = 1  # its unread tokens before the root, without logits
    BLOCK = 2  # the root and then mask tokens, with logits for the masks
    ANCHORED_BLOCK = 3  # the same, with logits for the root too


class Lookup(NamedTuple):
    drafter: int
    shortest: int  # match, in tokens
    longest: int
    confidences: torch.Tensor  # FP32, on the device: by the length of the match; the last also holds for longer ones


class StepOps(ABC):
    @abstractmethod
    def start_trees(self, state: PersistentBatch) -> None:
        """Gives each drafting entry a root, and adds the host's offers that agree with its tokens so far."""

    @abstractmethod
    def propose_lookup(self, state: PersistentBatch, lookup: Lookup) -> None:
        """Adds what followed the longest earlier match of each request's last tokens, the latest among equals.

        If the step allows runners-up, it does the same for the best match that lies after that one.
        """

    @abstractmethod
    def start_drafter_pass(self, batch: Batch, kind: DrafterPass, block_size: int = 0) -> None:
        """Writes the spans of a pass over known tokens."""

    @abstractmethod
    def add_guesses(self, batch: Batch, drafter: int, is_block: bool = False) -> None:
        """Adds the choices of a draft model's pass to the trees. In a block, each follows the one before it."""

    @abstractmethod
    def choose_for_drafter(self, batch: Batch) -> None:
        """Writes the spans of the draft model's next pass: the nodes after which a guess would gain the most."""

    @abstractmethod
    def choose_for_target(self, batch: Batch) -> None:
        """Writes the spans of the target's pass: each entry's known tokens, and then its likeliest nodes."""

    @abstractmethod
    def lay_out(self, batch: Batch) -> None:
        """Fills the batch from its spans. If they have more than `max_nodes`, the largest lose their last nodes."""

    @abstractmethod
    def next_outputs(self, batch: Batch, outputs: Index) -> None:
        """Lists the next outputs of the batch, as many as the index holds."""

    @abstractmethod
    def sample(self, logits: Activations, batch: Batch, is_draft: bool = False, uses_masks: bool = True) -> None:
        """Fills the choices of the outputs that `logits.index` lists, except those within a prompt.

        A draft also gets the step's runners-up. A runner-up that is ruled out has a confidence of 0.
        """

    @abstractmethod
    def score(self, logits: Activations, batch: Batch) -> None:
        """Fills the scores of the same outputs where their request asks: of the prompt's token, or of the choice.

        Logprobs are normalized over the whole row, as in transformers, but its padding is never listed.
        """

    @abstractmethod
    def accept(self, batch: Batch) -> None:
        """Follows each tree as far as the target chose its tokens, and appends those tokens to the request.

        It advances the request, fills the results, marks the nodes, and lists the KV that has to move into place.
        """
