"""Which checks there are: for a model's shapes, and for fixed small ones."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.scheme import MXFP4, NVFP4, Scheme
from specserve.distributed.tp_group import TPGroup
from specserve.kernel_checks.activations import activation_checks
from specserve.kernel_checks.attention import AttentionShape, attention_check, key_weights_check
from specserve.kernel_checks.copies import copy_checks
from specserve.kernel_checks.harness import Check, Harness
from specserve.kernel_checks.lora import LoraShape, lora_check
from specserve.kernel_checks.matmuls import (
    MatmulShape,
    embedding_check,
    experts_check,
    linear_check,
    per_head_check,
    routing_check,
    scatter_check,
)
from specserve.kernel_checks.recurrent import recurrent_check
from specserve.kernel_checks.rounds import rounds_check
from specserve.kernel_checks.routing import ranking_check
from specserve.kernel_checks.sampler import sampler_check
from specserve.kernel_checks.weights import WeightFormat
from specserve.models import layer_shape as parts
from specserve.models.config import ModelConfig
from specserve.models.layer_shape import LayerShape, MLPConfig, MlpNames, MoEConfig
from specserve.models.layers import per_layer_inputs
from specserve.models.layers.attention import AttentionConfig
from specserve.models.layers.gated_delta import GatedDeltaConfig
from specserve.models.layers.mla import MLAConfig
from specserve.models.layers.normed_moe import EXPERT_SCALES
from specserve.models.naming import HEAD
from specserve.models.precision import Precision
from specserve.models.sharding import can_shard_inputs
from specserve.runner.kv_layout import lay_out, paged_windows
from specserve_kernels.chunks import CHUNK
from specserve_kernels.errors import KernelError
from specserve_kernels.ops import BY_SOFTMAX, CacheSpec, Routing
from specserve_kernels.persistent_batch import Capacity
from specserve_kernels.recurrent_ops import StateSpec

FP32 = torch.float32
SHORT_CONTEXT = 288  # more than two of a GPU's short segments of keys
_LONG_CONTEXT = 2304  # its long segments begin at 2,048
_ROUNDS = 24


@dataclass(frozen=True)
class ModelShapes:
    """All that decides which kernels a model launches on one rank."""

    config: ModelConfig
    precision: Precision
    kv_dtype: torch.dtype
    layout: Format | None = None
    ranks: int = 1

    @property
    def plain_format(self) -> WeightFormat:
        return WeightFormat(self.precision.dtype)

    def format_of(self, layer: str) -> WeightFormat:
        """`layer` is the full name of a matrix."""
        dtype, rounds = self.precision.dtype, self.precision.round_activations
        if self.layout is None:
            return WeightFormat(dtype, self.precision.layers, round_activations=rounds)
        stored = self.config.namings[0](layer)
        return WeightFormat(dtype, self.layout.expected_scheme(stored), self.layout.is_shuffled(stored), rounds)

    def all_checks(self, has_fast_fp32: bool) -> list[Check]:
        config, dtype = self.config, self.precision.dtype
        hidden, own_vocab = config.hidden_size, -(-config.vocab_size // self.ranks)
        checks = [embedding_check(self.plain_format, own_vocab, hidden, config.embedding_scale), *copy_checks(hidden)]
        for number, layer in enumerate(config.layers):
            checks += self._dense_checks(number, layer)
            routers = [shape for name, shape in layer.routers.items() if name not in layer.mixer.readers]
            for _, outputs, has_bias in routers:
                form = WeightFormat(FP32 if has_fast_fp32 else dtype)
                router = MatmulShape(form, hidden, outputs, FP32, FP32, config.norm_eps, has_bias)
                checks.append(linear_check("router", router))
        head_format = self.format_of(HEAD) if self.layout and not config.tied_head else self.plain_format
        head = MatmulShape(head_format, hidden, own_vocab, FP32, FP32, config.norm_eps)
        checks += [
            linear_check("head", head, is_head=True),
            *self.expert_checks(),
            *self.recurrent_checks(),
            *activation_checks(dtype),
        ]

        if width := len(config.layers) * config.per_layer_size:
            checks += [
                embedding_check(self.plain_format, own_vocab, width, 1.5),
                linear_check("per-layer projection", MatmulShape(self.plain_format, hidden, width, FP32, FP32)),
            ]

        shapes = self.attention_shapes()
        for shape in shapes:
            beyond_window = -(-(shape.spec.window or 0) // 32) * 32 if (shape.spec.window or 0) <= 4096 else 0
            checks += [attention_check(shape, 0), attention_check(shape, max(_LONG_CONTEXT, beyond_window))]
        checks.append(key_weights_check(shapes[0], SHORT_CONTEXT))
        if not shapes[0].spec.rope_dim:  # as in a DFlash head for this model
            head_spec = replace(shapes[0].spec, dtype=dtype, window=None, is_causal=False)
            checks.append(
                attention_check(replace(shapes[0], spec=head_spec, has_sinks=False, block_width=None), SHORT_CONTEXT)
            )
        checks += [sampler_check(config.vocab_size), sampler_check(config.vocab_size, is_draft=True, uses_masks=False)]
        return distinct([*checks, rounds_check(_ROUNDS)])

    def attention_shapes(self) -> list[AttentionShape]:
        config, shapes = self.config, []
        specs = config.cache_specs(self.kv_dtype, self.ranks)
        slabs, places = lay_out(specs, is_paged=paged_windows(config, self.ranks) is not None)
        for (number, mixer), spec, place in zip(config.attention_layers.items(), specs, places, strict=True):
            norms, rope = config.layers[number].norms, mixer.rope or config.rope
            qk_eps, value_eps = (
                norms[name].eps if name in norms else None for name in (parts.QUERY_NORM, parts.LATENT_NORM)
            )
            shape = AttentionShape(
                spec,
                mixer.heads // self.ranks,
                self.precision.dtype,
                qk_eps,
                value_eps,
                len(rope.frequencies),
                rope.distance,
            )
            if slabs[place.slab] > spec.attended_width:
                shape = replace(shape, block_width=slabs[place.slab])
            if isinstance(mixer, AttentionConfig):
                scales_queries = mixer.query_scaling is not None
                shape = replace(
                    shape, value_norm_eps=mixer.value_norm_eps, scales_queries=scales_queries, has_sinks=mixer.has_sinks
                )
            shapes.append(shape)
        return list(dict.fromkeys(shapes))

    def recurrent_checks(self) -> list[Check]:
        spec = self.config.state_spec(self.ranks)
        return [recurrent_check(spec, self.precision.dtype)] if spec else []

    def expert_checks(self) -> list[Check]:
        """Of the MoE kernels, which MLA uses too."""
        config, dtype, checks = self.config, self.precision.dtype, []
        for number, layer in enumerate(config.layers):
            if moe := layer.experts:
                gate_up, down = self._mlp(number, layer, moe.names[0], moe.expert)
                if moe.routing != BY_SOFTMAX or EXPERT_SCALES in layer.tensors:
                    checks.append(ranking_check(moe, EXPERT_SCALES in layer.tensors))
                checks += [
                    routing_check(moe, down.outputs, dtype, accumulates=self.ranks == 1),
                    experts_check("gate and up", gate_up, moe, takes_pairs=False),
                    experts_check("down", replace(down, out_dtype=dtype, accumulates=False), moe, takes_pairs=True),
                ]
        for latent in {mixer for mixer in config.attention_layers.values() if isinstance(mixer, MLAConfig)}:
            form, heads = self.plain_format, latent.heads // self.ranks
            into = MatmulShape(form, latent.plain_dim + latent.rope_dim, latent.rope_dim + latent.rank, dtype, dtype)
            out_of = MatmulShape(form, latent.rank, latent.head_dim, dtype, dtype)
            checks += [per_head_check("queries", into, heads), per_head_check("values", out_of, heads)]
        return distinct(checks)

    def _dense_checks(self, number: int, layer: LayerShape) -> Iterator[Check]:
        if isinstance(mixer := layer.mixer, AttentionConfig):
            # A value is as wide as a key, and may be a copy of it.
            names = [parts.QUERY] if mixer.borrows_kv else [parts.QUERY, parts.KEY, parts.KEY]
            qkv = self._reader(number, layer, names)
            gates = mixer.heads * mixer.head_dim // self.ranks if mixer.has_gate else 0
            yield linear_check("qkv", replace(qkv, outputs=qkv.outputs - gates))
            if gates:
                yield linear_check("attention gates", replace(qkv, outputs=gates))
        elif isinstance(mixer, GatedDeltaConfig):
            inputs, widths = self._reader(number, layer, mixer.readers[:2]), mixer.state_spec(self.ranks).input_widths
            if inputs.form == self.plain_format:
                inputs = replace(inputs, outputs=sum(widths))
            else:
                yield linear_check("betas and steps", replace(inputs, form=self.plain_format, outputs=sum(widths[-2:])))
            yield linear_check("recurrent inputs", inputs)
        else:
            for name in mixer.readers:
                yield linear_check(name.removeprefix("self_attn."), self._reader(number, layer, [name]))
            if low_norm := layer.norms.get(parts.LOW_QUERY_NORM):
                shape = self._reader(number, layer, [parts.QUERY_UP])
                yield linear_check("queries", replace(shape, in_dtype=self.precision.dtype, norm_eps=low_norm.eps))
        yield linear_check("attention output", self._writer(number, layer, mixer.output))
        if layer.mlp and layer.dense:
            gate_up, down = self._mlp(number, layer, layer.mlp, layer.dense)
            yield linear_check("gate and up", gate_up)
            yield linear_check("down", down)
        if size := self.config.per_layer_size:
            form, hidden = self.format_of(f"model.layers.{number}.{per_layer_inputs.GATE}"), layer.hidden_size
            yield linear_check("per-layer gates", MatmulShape(form, hidden, size, FP32, form.dtype))
            yield linear_check("per-layer output", MatmulShape(form, size, hidden, form.dtype, FP32))

    def _mlp(
        self, number: int, layer: LayerShape, names: MlpNames, config: MLPConfig
    ) -> tuple[MatmulShape, MatmulShape]:
        if config.activation:
            gate_up = self._reader(number, layer, names[:2])
        else:
            gate_up = replace(self._reader(number, layer, [names.gate]), gated=True, gelu=config.gelu)
        return gate_up, self._writer(number, layer, names.down)

    def _reader(self, number: int, layer: LayerShape, names: Sequence[str]) -> MatmulShape:
        """Matrices that read the residual stream through a norm, as one."""
        (inputs, _, has_bias), form = layer.matrices[names[0]], self.format_of(f"model.layers.{number}.{names[0]}")
        shards = [layer.own_outputs(TPGroup(0, self.ranks), name) for name in names]
        outputs = sum(shard.stop - shard.start for shard in shards)
        return MatmulShape(form, inputs, outputs, FP32, form.dtype, self.config.norm_eps, has_bias)

    def _writer(self, number: int, layer: LayerShape, name: str) -> MatmulShape:
        """A matrix whose result is added to the residual stream."""
        (inputs, outputs, has_bias), form = layer.matrices[name], self.format_of(f"model.layers.{number}.{name}")
        adds = parts.MLP_OUTPUT_NORM not in layer.norms and (name == parts.SHARED.down or self.ranks == 1)
        if can_shard_inputs(torch.empty(0, inputs), form.scheme, self.ranks) and not form.is_shuffled:
            inputs //= self.ranks
        else:
            outputs //= self.ranks
        return MatmulShape(form, inputs, outputs, form.dtype, FP32, has_bias=has_bias, accumulates=adds)


def run_all(checks: Iterable[Check], harness: Harness) -> float:
    """Stops at the first fault, and says in which check it is."""
    errors = []
    for check in checks:
        try:
            errors.append(check.run(harness))
        except KernelError as error:
            raise KernelError(f"{check.name}: {error}") from error
    return max(errors)


def entry_for(checks: Iterable[Check], *conditions: object) -> str:
    """The name under which a self-test's result is stored."""
    identity = repr(([check.name for check in checks], conditions))
    return f"self-test {hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def distinct(checks: Iterable[Check]) -> list[Check]:
    return list({check.name: check for check in checks}.values())


SMALL_CAPACITY = Capacity(16, 384, 32, vocab=1000, block_size=16, max_blocks=24, max_depth=4)
_SMALL_WIDTH = 320  # more than one block of a CPU's inputs, and no whole number of them
_SMALL_OUTPUTS = 200
_SMALL_MOE = MoEConfig(count=6, top_k=2, size=64, scale=1.5)


def uncommon_checks(dtype: torch.dtype) -> list[Check]:
    """Small ones of the kernels that Llama does not launch, such as those of MoE, MLA and LoRA."""
    form, size = WeightFormat(dtype), _SMALL_MOE.size
    gate_up = MatmulShape(form, _SMALL_WIDTH, size, FP32, dtype, norm_eps=1e-6, gated=True)
    sliding = AttentionShape(CacheSpec(2, 64, dtype, window=70), 4, dtype, qk_norm_eps=1e-6)
    borrower = AttentionShape(CacheSpec(1, 32, dtype, is_borrowed=True), 2, dtype)
    latent = CacheSpec(1, 64, dtype, rope_dim=16, stated_scale=0.1)
    return [
        routing_check(_SMALL_MOE, _SMALL_WIDTH, dtype, accumulates=True),
        experts_check("gate and up", gate_up, _SMALL_MOE, takes_pairs=False),
        experts_check("down", MatmulShape(form, size, _SMALL_WIDTH, dtype, dtype), _SMALL_MOE, takes_pairs=True),
        scatter_check(MoEConfig(count=70, top_k=9, size=120)),
        per_head_check("values", MatmulShape(form, 64, 32, dtype, dtype), heads=4),
        *activation_checks(dtype),
        lora_check(LoraShape(2 * _SMALL_WIDTH + 1, (300, 24, 7), 32, dtype)),
        ranking_check(replace(_SMALL_MOE, count=24, top_k=4, routing=Routing(True, 6, 3, 2)), scales_experts=True),
        attention_check(replace(sliding, angles=12, has_sinks=True, block_width=384), SHORT_CONTEXT),
        attention_check(replace(borrower, angles=4, distance=16, scales_queries=True), SHORT_CONTEXT),
        attention_check(AttentionShape(latent, 4, dtype, value_norm_eps=1e-6), SHORT_CONTEXT),
    ]


def cpu_library_checks() -> list[Check]:
    """Small ones of all that a CPU library holds. Its code is compiled for each number format, and for no shape."""
    bf16, int4, int8 = torch.bfloat16, Scheme(4, 64, symmetric=False), Scheme(8, 256)
    forms = [WeightFormat(dtype) for dtype in (bf16, torch.float16, FP32)]
    schemes = int4, int8, NVFP4, MXFP4
    forms += [WeightFormat(bf16, scheme, False, rounds) for scheme in schemes for rounds in (True, False)]
    forms += [WeightFormat(bf16, Scheme(4, 128), is_shuffled=True), WeightFormat(bf16, Scheme(8, is_float=True))]
    checks = [embedding_check(WeightFormat(bf16, scheme), 300, _SMALL_WIDTH, 1.5) for scheme in (None, int8)]
    for form in forms:
        shape = MatmulShape(form, _SMALL_WIDTH, _SMALL_OUTPUTS, FP32, FP32)
        checks += [
            linear_check("gated", replace(shape, norm_eps=1e-6, gated=True, gelu=form.dtype == FP32)),
            linear_check("plain", replace(shape, has_bias=True, accumulates=True)),
        ]
    cache_types = {torch.float16: 80, FP32: 24, torch.float8_e4m3fn: 128, torch.float8_e5m2: 64}
    shapes = [AttentionShape(CacheSpec(1, width, dtype), 3, FP32) for dtype, width in cache_types.items()]
    shapes.append(AttentionShape(CacheSpec(2, 128, bf16, is_causal=False), 4, FP32))
    return [
        *checks,
        *copy_checks(_SMALL_WIDTH),
        *uncommon_checks(bf16),
        *(lora_check(LoraShape(40, (2100, 40), 16, dtype)) for dtype in (torch.float16, FP32)),
        *(attention_check(shape, SHORT_CONTEXT) for shape in shapes),
        key_weights_check(shapes[0], SHORT_CONTEXT),
        sampler_check(SMALL_CAPACITY.vocab + 3),
        sampler_check(SMALL_CAPACITY.vocab + 3, is_draft=True),
        rounds_check(8),
        recurrent_check(StateSpec(2, 4, 32, 128, 4), FP32, 3 * CHUNK),
    ]
