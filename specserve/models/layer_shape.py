"""The names and the sizes of a decoder layer's parts. `naming.py` has the names in each family's files."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from specserve.distributed.tp_group import TPGroup
from specserve_kernels.ops import BY_SOFTMAX, Activation, Routing

if TYPE_CHECKING:
    from specserve.models.layer_loader import LayerLoader
    from specserve.models.layers.mixer import TokenMixer

QUERY, KEY, VALUE, OUTPUT = (f"self_attn.{kind}_proj" for kind in "qkvo")
ATTENTION_NORM, MLP_NORM = "input_layernorm", "post_attention_layernorm"
QUERY_NORM, KEY_NORM = "self_attn.q_norm", "self_attn.k_norm"
# On what is added to the residual stream.
ATTENTION_OUTPUT_NORM, MLP_OUTPUT_NORM = "attention_output_norm", "mlp_output_norm"
LATENT_DOWN, LATENT_NORM, LATENT_UP = "self_attn.kv_a_proj_with_mqa", "self_attn.kv_a_layernorm", "self_attn.kv_b_proj"
QUERY_DOWN, LOW_QUERY_NORM, QUERY_UP = "self_attn.q_a_proj", "self_attn.q_a_layernorm", "self_attn.q_b_proj"
ROUTER, EXPERTS, SHARED_GATE = "mlp.gate", "mlp.experts", "mlp.shared_expert_gate"
RANK_BIAS = "mlp.gate.e_score_correction_bias"
SINKS = "self_attn.sinks"
LAYER_SCALAR = "layer_scalar"  # that multiplies the residual stream after the layer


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


@dataclass(frozen=True, kw_only=True)
class Parts:
    """What a checkpoint stores of a layer, or of a part of one, by the names within the layer."""

    matrices: Mapping[str, MatrixShape] = field(default_factory=dict)
    norms: Mapping[str, NormShape] = field(default_factory=dict)
    routers: Mapping[str, MatrixShape] = field(default_factory=dict)  # small matrices that are never quantized
    tensors: Mapping[str, tuple[int, ...]] = field(default_factory=dict)  # all else; these names have their suffix

    def matrix(self, name: str) -> MatrixShape:
        return self.routers[name] if name in self.routers else self.matrices[name]

    def __or__(self, other: "Parts") -> "Parts":
        return Parts(**{kind.name: getattr(self, kind.name) | getattr(other, kind.name) for kind in fields(Parts)})


class MixerConfig(ABC):
    """A kind of token mixer with its sizes. Each kind is a frozen dataclass beside its layer, in `layers/`."""

    output: ClassVar[str]  # the matrix that adds to the residual stream

    @property
    @abstractmethod
    def readers(self) -> list[str]:
        """The matrices that read the residual stream."""

    @abstractmethod
    def parts(self, hidden_size: int, norm_eps: float) -> Parts:
        """All but the norms on the residual stream."""

    @abstractmethod
    def can_shard(self, ranks: int) -> bool: ...

    def own_outputs(self, tp_group: TPGroup, name: str, outputs: int) -> slice:
        """A rank's share of one of its matrices."""
        return tp_group.share(outputs)

    @abstractmethod
    def load(self, loader: "LayerLoader") -> "TokenMixer[Any]": ...


@dataclass(frozen=True)
class MLPConfig:
    size: int
    has_bias: bool = False
    gelu: bool = False  # in place of SiLU
    activation: Activation | None = None  # if the gate is no matmul's own, but an op after it

    def parts(self, hidden_size: int, names: MlpNames = DENSE) -> Parts:
        rising, down = (
            MatrixShape(hidden_size, self.size, self.has_bias),
            MatrixShape(self.size, hidden_size, self.has_bias),
        )
        return Parts(matrices={names.gate: rising, names.up: rising, names.down: down})


@dataclass(frozen=True)
class MoEConfig:
    count: int
    top_k: int
    size: int
    shared: MLPConfig | None = None  # that every token takes beside its experts
    normalizes: bool = True  # whether the chosen experts' shares add up to 1
    scale: float = 1.0
    gates_shared: bool = False  # whether a sigmoid of the token scales the shared expert
    routing: Routing = BY_SOFTMAX  # without its tensors; one by sigmoid has a `RANK_BIAS`
    has_bias: bool = False  # the router and the experts
    activation: Activation | None = None  # the experts', unless it is SiLU
    # Whether its files stack the experts transposed, with the outputs of gate and up in turns.
    is_interleaved: bool = False

    @property
    def expert(self) -> MLPConfig:
        return MLPConfig(self.size, self.has_bias, activation=self.activation)

    @property
    def names(self) -> list[MlpNames]:
        return [MlpNames.under(f"{EXPERTS}.{expert}") for expert in range(self.count)]

    def parts(self, hidden_size: int) -> Parts:
        matrices: dict[str, MatrixShape] = {}
        for names in self.names:
            matrices |= self.expert.parts(hidden_size, names).matrices
        routers = {ROUTER: MatrixShape(hidden_size, self.count, self.has_bias)}
        if self.gates_shared:
            routers[SHARED_GATE] = MatrixShape(hidden_size, 1, False)
        tensors = {RANK_BIAS: (self.count,)} if self.routing.is_sigmoid else {}
        routed = Parts(matrices=matrices, routers=routers, tensors=tensors)
        return routed | self.shared.parts(hidden_size, SHARED) if self.shared else routed


@dataclass(frozen=True)
class LayerShape(Parts):
    """A token mixer and an MLP, with the parts that follow from them. Make one with `of`."""

    hidden_size: int
    mixer: MixerConfig
    feed_forward: MLPConfig | MoEConfig

    @classmethod
    def of(
        cls,
        hidden_size: int,
        norm_eps: float,
        mixer: MixerConfig,
        feed_forward: MLPConfig | MoEConfig,
        has_output_norms: bool = False,
        further: Parts | None = None,
    ) -> "LayerShape":
        """`further` are the parts of what follows the MLP: a per-layer input, or a `LAYER_SCALAR`."""
        on_stream = [ATTENTION_NORM, MLP_NORM]
        if has_output_norms:
            on_stream += [ATTENTION_OUTPUT_NORM, MLP_OUTPUT_NORM]
        norms = Parts(norms=dict.fromkeys(on_stream, NormShape(hidden_size, norm_eps)))
        parts = mixer.parts(hidden_size, norm_eps) | feed_forward.parts(hidden_size) | norms
        if further:
            parts |= further
        return cls(hidden_size, mixer, feed_forward, **vars(parts))

    @property
    def experts(self) -> MoEConfig | None:
        return self.feed_forward if isinstance(self.feed_forward, MoEConfig) else None

    @property
    def dense(self) -> MLPConfig | None:
        """The MLP that every token takes."""
        return self.feed_forward.shared if isinstance(self.feed_forward, MoEConfig) else self.feed_forward

    @property
    def mlp(self) -> MlpNames | None:
        """Its names."""
        if self.dense is None:
            return None
        return SHARED if self.experts else DENSE

    @property
    def adaptable(self) -> list[str]:
        """The matrices to which a request's LoRA adapter can add. MLA's `LATENT_UP` is absorbed into others."""
        names = dict.fromkeys([*self.mixer.readers, *self.matrices])
        return [name for name in names if name != LATENT_UP and not name.startswith(f"{EXPERTS}.")]

    def own_outputs(self, tp_group: TPGroup, name: str) -> slice:
        """A rank's share of a matrix that is sharded by its outputs."""
        outputs = self.matrices[name].outputs
        return tp_group.share(outputs) if name.startswith("mlp.") else self.mixer.own_outputs(tp_group, name, outputs)

    def can_shard(self, ranks: int) -> bool:
        widths = {matrix.outputs for name, matrix in self.matrices.items() if name.startswith("mlp.")}
        return self.mixer.can_shard(ranks) and not any(width % ranks for width in widths)
