"""Where the scales of a matrix's inputs can be folded, so that the layer computes exactly what it did."""

import math
from typing import NamedTuple

import torch

from specserve.models import layer_shape as parts
from specserve.models.layer_shape import ATTENTION_NORM, MLP_NORM, LayerShape, MLPConfig, MlpNames
from specserve.models.layers.attention import AttentionConfig
from specserve.models.layers.gated_delta import HEAD_NORM, GatedDeltaConfig
from specserve.models.layers.mla import MLAConfig
from specserve.models.layers.normed_moe import EXPERTS_NORM, NormedMoEConfig


class ScaleSource(NamedTuple):
    """The norm or the matrix to whose outputs a matrix's inputs are proportional."""

    name: str
    outputs: torch.Tensor | None = None  # for each input, the output that it follows; None if they are in order
    plain_readers: tuple[str, ...] = ()  # the matrices that read it too, and are not quantized


def scale_sources(shape: LayerShape, lends_kv: bool) -> dict[str, ScaleSource]:
    """By the matrix. One that is not listed cannot be scaled."""
    readers = shape.mixer.readers
    normed = ScaleSource(ATTENTION_NORM, plain_readers=tuple(name for name in readers if name in shape.routers))
    on_stream = {name: normed for name in readers if name in shape.matrices}
    return on_stream | _within_mixer(shape, lends_kv) | _within_feed_forward(shape)


def _within_mixer(shape: LayerShape, lends_kv: bool) -> dict[str, ScaleSource]:
    match mixer := shape.mixer:
        case MLAConfig():
            norms = {parts.LATENT_UP: parts.LATENT_NORM, parts.QUERY_UP: parts.LOW_QUERY_NORM}
            return {name: ScaleSource(norm) for name, norm in norms.items() if name in shape.matrices}
        case GatedDeltaConfig(spec=spec):
            # The heads are normalized after the recurrence, all with one weight. So they share their scales.
            outputs = torch.arange(spec.value_dim).repeat(spec.value_heads)
            return {mixer.output: ScaleSource(HEAD_NORM.removesuffix(".weight"), outputs)}
        # A gate on the output lets a scale through. A norm of the values does not, and nothing else may read them.
        case AttentionConfig(value_norm_eps=None) if parts.VALUE in shape.matrices and not lends_kv:
            by_kv_head = torch.arange(mixer.kv_heads * mixer.head_dim).view(-1, mixer.head_dim)
            outputs = by_kv_head.repeat_interleave(mixer.heads // mixer.kv_heads, dim=0).flatten()
            return {mixer.output: ScaleSource(parts.VALUE, outputs)}
    return {}


def _within_feed_forward(shape: LayerShape) -> dict[str, ScaleSource]:
    if isinstance(shape.experts, NormedMoEConfig):  # its router normalizes the stream for itself
        dense_norm, experts_norm = ScaleSource(MLP_NORM), ScaleSource(EXPERTS_NORM)
    else:
        routers = tuple(name for name in shape.routers if name not in shape.mixer.readers)
        dense_norm = experts_norm = ScaleSource(MLP_NORM, plain_readers=routers)
    sources: dict[str, ScaleSource] = {}
    if shape.dense and shape.mlp:
        sources |= _within_mlp(shape.mlp, shape.dense, dense_norm)
    if experts := shape.experts:
        for names in experts.names:
            sources |= _within_mlp(names, experts.expert, experts_norm)
    return sources


def _within_mlp(names: MlpNames, config: MLPConfig, norm: ScaleSource) -> dict[str, ScaleSource]:
    activation = config.activation
    is_linear_in_up = activation is None or (activation.limit == math.inf and activation.factor_offset == 0)
    return {names.gate: norm, names.up: norm} | ({names.down: ScaleSource(names.up)} if is_linear_in_up else {})
