"""What a family's files call each tensor. Our own names are Llama's, and Qwen3's for experts."""

from dataclasses import dataclass

from specserve.checkpoint.tensors import TensorReader
from specserve.models.layer_shape import KEY, QUERY, VALUE, LayerShape

EMBEDDING, FINAL_NORM, HEAD = "model.embed_tokens", "model.norm", "lm_head"
FUSED_QKV = "self_attn.qkv_proj"


@dataclass(frozen=True)
class Naming:
    replacements: tuple[tuple[str, str], ...] = ()  # (ours, theirs), applied in order
    fuses_qkv: bool = False
    foreign: tuple[str, ...] = ()  # the prefixes of parts that are not run, such as an image encoder

    def __call__(self, ours: str) -> str:
        for part, theirs in self.replacements:
            ours = ours.replace(part, theirs)
        return ours

    def holder(self, shape: LayerShape, name: str) -> tuple[str, int, slice]:
        """The stored matrix that holds one of a layer's: our name for it, its outputs, and which of them."""
        own, parts = shape.matrix(name).outputs, (QUERY, KEY, VALUE)
        if not (self.fuses_qkv and name in parts):
            return name, own, slice(0, own)
        sizes = [shape.matrices[part].outputs for part in parts]
        first = sum(sizes[: parts.index(name)])
        return FUSED_QKV, sum(sizes), slice(first, first + own)

    def foreign_in(self, tensors: TensorReader) -> list[str]:
        return [name for name in tensors if name.startswith(self.foreign)]
