"""The target's hidden states, kept for a draft head or an MTP layer.

A head cannot catch up from tokens alone. So they are fused into one row for each slot of the KV pool, where that row
shares the life of the keys and values. The head itself runs only when its guesses are wanted.
"""

import torch

from specserve.config.limits import Limits
from specserve.distributed.tp_group import TPGroup
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.workspace import Workspace
from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations, Index


class HiddenStateCache:
    def __init__(self, fusion: AuxHiddenFusion, batch: Batch, limits: Limits) -> None:
        self._fusion, self._slots, self._ops = fusion, batch.groups[0].slots, batch.state.backend
        ops, width = self._ops, fusion.width
        self.rows = ops.activations(ops.index((limits.num_blocks + 1) * limits.block_size), width, fusion.dtype)
        self._space = Workspace(ops, batch.tokens, TPGroup(), torch.float32)
        self._moving = ops.activations(batch.tokens, width, fusion.dtype).data

    def before_layer(self, layer: int, stream: Activations) -> None:
        self._fusion.take(self._space, layer, stream, self.rows, self._slots)

    def copy_slots(self, sources: Index, targets: Index) -> None:
        moving = Activations(self._moving, sources)
        self._ops.select(self.rows, sources, moving)
        self._ops.place(moving, self.rows, rows=targets)
