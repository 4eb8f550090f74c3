"""The names and the sizes of a decoder layer's parts. `naming.py` has the names in each family's files."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

QUERY, KEY, VALUE, OUTPUT = (f"self_attn.{kind}_proj" for kind in "qkvo")
ATTENTION_NORM, MLP_NORM = "input_layernorm", "post_attention_layernorm"
QUERY_NORM, KEY_NORM = "self_attn.q_norm", "self_attn.k_norm"
# On what is added to the residual stream.
ATTENTION_OUTPUT_NORM, MLP_OUTPUT_NORM = "attention_output_norm", "mlp_output_norm"
LATENT_DOWN, LATENT_NORM, LATENT_UP = "self_attn.kv_a_proj_with_mqa", "self_attn.kv_a_layernorm", "self_attn.kv_b_proj"
QUERY_DOWN, LOW_QUERY_NORM, QUERY_UP = "self_attn.q_a_proj", "self_attn.q_a_layernorm", "self_attn.q_b_proj"
ROUTER = "mlp.gate"


class MlpNames(NamedTuple):
    gate: str
    up: str
    down: str

    @classmethod
    def under(cls, module: str) -> "MlpNames":
        return cls(*(f"{module}.{kind}_proj" for kind in cls._fields))


DENSE, SHARED = MlpNames.under("mlp"), MlpNames.under("mlp.shared_experts")


class MatrixShape(NamedTuple):
    inputs: int
    outputs: int
    has_bias: bool


class NormShape(NamedTuple):
    width: int
    eps: float


@dataclass(frozen=True)
class MoEConfig:
    count: int
    top_k: int
    size: int
    shared_size: int = 0  # of an MLP that every token takes beside its experts
    normalizes: bool = True  # whether the chosen experts' shares add up to 1
    scale: float = 1.0

    @property
    def names(self) -> list[MlpNames]:
        return [MlpNames.under(f"mlp.experts.{expert}") for expert in range(self.count)]


@dataclass(frozen=True)
class MLAConfig:
    """Every head's key and value follow from one vector of `rank`. The rotated part of a key is shared as it is."""

    rank: int
    rope_dim: int
    plain_dim: int  # the rest of a head's query and key
    query_rank: int | None


@dataclass(frozen=True)
class LayerShape:
    matrices: Mapping[str, MatrixShape]  # all but the router, which is never quantized
    norms: Mapping[str, NormShape]
    head_dim: int
    window: int | None
    score_scale: float | None
    latent: MLAConfig | None
    experts: MoEConfig | None
    gelu: bool
    norm_offset: float  # a norm multiplies by this plus its stored weight

    @property
    def hidden_size(self) -> int:
        return self.matrices[OUTPUT].outputs

    @property
    def attention_readers(self) -> list[str]:
        """The matrices that read the stream for attention."""
        return [name for name in (QUERY, QUERY_DOWN, KEY, VALUE, LATENT_DOWN) if name in self.matrices]

    @property
    def mlp(self) -> MlpNames | None:
        """The one that every token takes."""
        return next((names for names in (DENSE, SHARED) if names.down in self.matrices), None)
