"""The names and the sizes of a decoder layer's parts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

QUERY, KEY, VALUE, OUTPUT = (f"self_attn.{kind}_proj" for kind in "qkvo")
GATE, UP, DOWN = (f"mlp.{kind}_proj" for kind in ("gate", "up", "down"))
ATTENTION_NORM, MLP_NORM = "input_layernorm", "post_attention_layernorm"


class MatrixShape(NamedTuple):
    inputs: int
    outputs: int
    has_bias: bool


@dataclass(frozen=True)
class LayerShape:
    matrices: Mapping[str, MatrixShape]
    head_dim: int
    norm_eps: float
    qk_norm: bool
    window: int | None

    @property
    def hidden_size(self) -> int:
        return self.matrices[QUERY].inputs
