"""The target's hidden states, kept for a draft head or an MTP layer.

A head cannot catch up from tokens alone. So they are fused into one row for each slot of the KV pool, where that row
shares the life of the keys and values. The head itself runs only when its guesses are wanted.
"""

from specserve.config.limits import Limits
from specserve.models.heads.weights import AuxHiddenFusion
from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations, Index


class HiddenStateCache:
    def __init__(self, fusion: AuxHiddenFusion, batch: Batch, limits: Limits) -> None:
        self._fusion, self._slots, self._ops = fusion, batch.groups[0].slots, batch.state.backend
        ops, width = self._ops, fusion.width
        self.rows = ops.activations(ops.index((limits.num_blocks + 1) * limits.block_size), width, fusion.dtype)
        if fusion.weight:
            self._joined = ops.activations(batch.tokens, fusion.weight.inputs)
            self._fused = ops.activations(batch.tokens, width)
        self._moving = ops.activations(batch.tokens, width, fusion.dtype).data

    def before_layer(self, layer: int, stream: Activations) -> None:
        fusion = self._fusion
        if fusion.weight is None:
            if layer in fusion.layers:
                self._ops.place(stream, self.rows, rows=self._slots, norm=fusion.layer_norms[0])
            return
        for number, wanted in enumerate(fusion.layers):
            if wanted == layer:
                self._ops.place(stream, self._joined, number * stream.width, norm=fusion.layer_norms[number])
        if layer == max(fusion.layers):
            self._ops.linear(self._joined, fusion.weight, self._fused, norm=fusion.joint_norm)
            self._ops.place(self._fused, self.rows, rows=self._slots)

    def copy_slots(self, sources: Index, targets: Index) -> None:
        moving = Activations(self._moving, sources)
        self._ops.select(self.rows, sources, moving)
        self._ops.place(moving, self.rows, rows=targets)
