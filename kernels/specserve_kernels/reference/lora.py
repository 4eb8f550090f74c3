"""The LoRA ops in plain torch."""

import torch

from specserve_kernels.batch import Batch
from specserve_kernels.buffers import Activations
from specserve_kernels.lora_ops import LoraOps, LoraWeight, num_panels
from specserve_kernels.ops import Norm, Routes
from specserve_kernels.reference.norms import normalize
from specserve_kernels.reference.step_ops import live_spans


def _as_matrix(panels: torch.Tensor) -> torch.Tensor:
    return panels.transpose(1, 2).flatten(0, 1).float()


class ReferenceLoraOps(LoraOps):
    def assign(self, batch: Batch, tokens: Routes, outputs: Routes) -> None:
        for span in live_spans(batch):
            slot = batch.state.lora_slots[span["request"]]
            tokens.choices[span["first_token"] :][: span["num_known"] + span["num_nodes"]] = slot
            outputs.choices[span["first_output"] :][: span["num_outputs"] + span["num_nodes"]] = slot

    def add(
        self, x: Activations, weight: LoraWeight, routes: Routes, out: Activations, norm: Norm | None = None
    ) -> None:
        inputs, slots = normalize(x.live, norm), routes.choices[: len(x.index), 0]
        for slot in set(slots.tolist()) - {0}:
            ups = weight.up[slot - 1].split([*map(num_panels, weight.widths)])
            parts = zip(
                weight.ranks[slot - 1], weight.down[slot - 1], ups, out.live.split(weight.widths, 1), strict=True
            )
            for rank, down, up, own in parts:
                low = inputs[slots == slot] @ _as_matrix(down)[:rank].T
                own[slots == slot] += low @ _as_matrix(up)[: own.shape[1], :rank].T
