"""What a family's files call each tensor. Our own names are Llama's, and Qwen3's for experts."""

from dataclasses import dataclass

from specserve.checkpoint.tensors import TensorReader
from specserve.models.layer_shape import DENSE, KEY, QUERY, VALUE, LayerShape

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
FUSED_QKV, FUSED_GATE_UP = "self_attn.qkv_proj", "mlp.gate_up_proj"
FUSED_PARTS = {FUSED_QKV: (QUERY, KEY, VALUE), FUSED_GATE_UP: (DENSE.gate, DENSE.up)}


@dataclass(frozen=True)
class Naming:
    replacements: tuple[tuple[str, str], ...] = ()  # (ours, theirs), applied in order
    fused: tuple[str, ...] = ()  # those of `FUSED_PARTS` that are stored in place of their parts
    foreign: tuple[str, ...] = ()  # the prefixes of parts that are not run, such as an image encoder

    def __call__(self, ours: str) -> str:
        for part, theirs in self.replacements:
            ours = ours.replace(part, theirs)
        return ours

    def holder(self, shape: LayerShape, name: str) -> tuple[str, int, slice]:
        """The stored matrix that holds one of a layer's: our name for it, its outputs, and which of them."""
        holder = next((fused for fused in self.fused if name in FUSED_PARTS[fused]), name)
        parts = FUSED_PARTS.get(holder, (name,))
        sizes = [shape.matrix(part).outputs for part in parts]
        first = sum(sizes[: parts.index(name)])
        return holder, sum(sizes), slice(first, first + shape.matrix(name).outputs)

    def foreign_in(self, tensors: TensorReader) -> list[str]:
        return [name for name in tensors if name.startswith(self.foreign)]
