"""What an EAGLE-3 head and an MTP layer share: each reads a hidden state and the token after it, and gives the next.

The server and the trainer both run this.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.layers.gated_delta import LayerState
from specserve.models.layers.mixer import LayerCache
from specserve.models.loaded import LoadedModel
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Norm

Caches = Sequence[LayerCache | LayerState]


@dataclass(frozen=True, kw_only=True)
class ChainedHead(ABC):
    model: LoadedModel
    fusion: AuxHiddenFusion
    embedding_norm: Norm | None = None
    hidden_norm: Norm | None = None

    @abstractmethod
    def run(self, tokens: Workspace, outputs: Workspace, caches: Caches, hidden: Activations) -> Activations:
        """`hidden` has the state before each token. Returns the residual stream of the tokens that need logits."""

    @abstractmethod
    def next_hidden(self, outputs: Workspace, stream: Activations) -> tuple[Activations, Norm | None]:
        """What stands in for the hidden state that the target has not computed yet, and the norm that it needs."""

    def _join(self, tokens: Workspace, hidden: Activations) -> Activations:
        """Each token's embedding beside the hidden state before it, each after its norm."""
        embedded = tokens.activations("embedded", hidden.width, torch.float32)
        joined = tokens.activations("joined", 2 * hidden.width)
        tokens.embed(self.model.decoder.embedding, embedded, self.model.model_config.embedding_scale)
        tokens.ops.place(embedded, joined, norm=self.embedding_norm)
        tokens.ops.place(hidden, joined, hidden.width, norm=self.hidden_norm)
        return joined

    def _stream(self, tokens: Workspace) -> Activations:
        return tokens.activations("stream", self.model.model_config.hidden_size, torch.float32)
