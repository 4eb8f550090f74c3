"""Checks of the dense matmul, the embedding and the MoE kernels."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch

from specserve.kernel_checks.harness import FP32_TOLERANCE, Check, Harness, seeded
from specserve.kernel_checks.rows import Launch, RowOp, check_rows, random_rows
from specserve.kernel_checks.weights import RepeatedWeight, WeightFormat
from specserve.models.layer_shape import MoEConfig
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.checking import DISTINCT_TOKENS, token_sources, type_name
from specserve_kernels.ops import Backend, Norm

_DISTINCT_EXPERTS = 5


@dataclass(frozen=True)
class MatmulShape:
    form: WeightFormat
    inputs: int
    outputs: int
    in_dtype: torch.dtype
    out_dtype: torch.dtype
    norm_eps: float | None = None  # if a norm comes first
    has_bias: bool = False
    gated: bool = False
    gelu: bool = False
    accumulates: bool = False

    def __str__(self) -> str:
        traits = {
            "norm": self.norm_eps is not None,
            "bias": self.has_bias,
            "GELU" if self.gelu else "SiLU": self.gated,
            "residual": self.accumulates,
        }
        listed = "".join(f", {trait}" for trait, holds in traits.items() if holds)
        return f"{self.outputs} x {self.inputs}, {self.form}{listed}"

    def weight(self, harness: Harness, seed: int = 0) -> RepeatedWeight:
        return RepeatedWeight(harness, self.form, self.inputs, self.outputs, self.gated, self.has_bias, seed)

    def random_inputs(self, pairs: int = 1) -> torch.Tensor:
        if not self.form.is_fp8:
            return random_rows(pairs * self.inputs, self.in_dtype)
        # A GPU may round them to FP8. Small integers survive that, so the tolerance need not allow for it.
        integers = torch.randint(-7, 8, (DISTINCT_TOKENS, pairs, self.inputs), generator=seeded(1))
        integers[..., 0] = 7
        return (integers / 4).flatten(1).to(self.in_dtype)

    def norm(self, device: torch.device) -> Norm | None:
        """Its weights are powers of two, the first the largest, so that FP8 activations stay exact."""
        if self.norm_eps is None:
            return None
        exponents = torch.randint(-1, 2, (self.inputs,), generator=seeded(3)).float()
        exponents[0] = 1
        return Norm(exponents.exp2().to(device), self.norm_eps)


def linear_check(role: str, shape: MatmulShape, is_head: bool = False) -> Check:
    return Check(f"matmul ({role}): {shape}", partial(_check_linear, shape, is_head))


def _check_linear(shape: MatmulShape, is_head: bool, harness: Harness) -> float:
    weight = shape.weight(harness)

    def prepare(backend: Backend, index: Index) -> Launch:
        packed, norm = weight.pack(backend), shape.norm(backend.device)
        return lambda ops, inputs, out: ops.linear(inputs[0], packed, out, norm, shape.accumulates, shape.gelu)

    tolerance = shape.form.tolerance(harness.backend)
    op = RowOp(prepare, [shape.random_inputs()], weight.distinct, shape.out_dtype, tolerance, weight.sources)
    return check_rows(harness, op, harness.max_num_logits if is_head else harness.max_num_tokens)


def embedding_check(form: WeightFormat, vocab: int, width: int, scale: float) -> Check:
    return Check(f"embedding: {vocab} x {width}, {form}", partial(_check_embedding, form, vocab, width, scale))


def _check_embedding(form: WeightFormat, vocab: int, width: int, scale: float, harness: Harness) -> float:
    table = RepeatedWeight(harness, form, width, vocab, gated=False, has_bias=False, seed=0)
    tokens = torch.linspace(0, vocab - 1, DISTINCT_TOKENS).long()[token_sources(harness.max_num_tokens)]

    def prepare(backend: Backend, index: Index) -> Launch:
        packed = table.pack(backend)
        return lambda ops, inputs, out: ops.embed(packed, index, out, 0, scale)

    tolerance = harness.tolerance(form.dtype) if form.scheme else FP32_TOLERANCE
    op = RowOp(prepare, [], width, torch.float32, tolerance, listed=tokens, reference_listed=table.sources[tokens])
    return check_rows(harness, op, harness.max_num_tokens)


def _router_logits(experts: int) -> torch.Tensor:
    """No two of a row are so close that rounding could swap them. The first row is one tie."""
    ranks = torch.rand(DISTINCT_TOKENS, experts, generator=seeded(4)).argsort(dim=1)
    ranks[0] = 0
    return ranks * (8 / experts)


def experts_check(role: str, shape: MatmulShape, moe: MoEConfig, takes_pairs: bool) -> Check:
    name = f"MoE matmul ({role}): {moe.top_k} of {moe.count} experts of {shape}"
    return Check(name, partial(_check_experts, shape, moe, takes_pairs, True))


def per_head_check(role: str, shape: MatmulShape, heads: int) -> Check:
    """MLA runs the MoE's matmul without routes, with a matrix for each head."""
    name = f"MLA matmul ({role}): {heads} heads of {shape}"
    return Check(name, partial(_check_experts, shape, MoEConfig(heads, heads, shape.outputs), True, False))


def _check_experts(shape: MatmulShape, moe: MoEConfig, takes_pairs: bool, is_routed: bool, harness: Harness) -> float:
    weights = [shape.weight(harness, seed) for seed in range(min(moe.count, _DISTINCT_EXPERTS))]

    def prepare(backend: Backend, index: Index) -> Launch:
        packed, norm = [weight.pack(backend) for weight in weights], shape.norm(backend.device)
        experts = backend.stack([packed[expert % len(packed)] for expert in range(moe.count)])
        routes = backend.routes(index, moe.count, moe.top_k) if is_routed else None

        def launch(ops: Backend, inputs: Sequence[Activations], out: Activations) -> None:
            if routes:
                ops.route(inputs[1], routes, moe.normalizes, moe.scale)
            ops.expert_linear(inputs[0], experts, routes, out, norm)

        return launch

    distinct, tolerance = weights[0].distinct, shape.form.tolerance(harness.backend)
    inputs = [shape.random_inputs(moe.top_k if takes_pairs else 1), _router_logits(moe.count)]
    op = RowOp(prepare, inputs, moe.top_k * distinct, shape.out_dtype, tolerance)
    columns = torch.cat([pair * distinct + weights[0].sources for pair in range(moe.top_k)])
    return check_rows(harness, replace(op, columns=columns), harness.max_num_tokens)


def routing_check(moe: MoEConfig, width: int, dtype: torch.dtype, accumulates: bool) -> Check:
    name = f"MoE routing and mixing: {moe.top_k} of {moe.count} experts, {width} wide, {type_name(dtype)}"
    return Check(name, partial(_check_routing, moe, width, dtype, accumulates))


def _check_routing(moe: MoEConfig, width: int, dtype: torch.dtype, accumulates: bool, harness: Harness) -> float:
    def prepare(backend: Backend, index: Index) -> Launch:
        routes = backend.routes(index, moe.count, moe.top_k)

        def launch(ops: Backend, inputs: Sequence[Activations], out: Activations) -> None:
            ops.route(inputs[1], routes, moe.normalizes, moe.scale)
            ops.mix(inputs[0], routes, out, accumulates)

        return launch

    inputs = [random_rows(moe.top_k * width, dtype), _router_logits(moe.count)]
    return check_rows(harness, RowOp(prepare, inputs, width, torch.float32, FP32_TOLERANCE), harness.max_num_tokens)


def scatter_check(moe: MoEConfig) -> Check:
    """A draft head may score only some clusters of the vocabulary. Each is an expert with `moe.size` outputs."""
    name = f"scattering logits: {moe.top_k} of {moe.count} clusters of {moe.size} tokens"
    return Check(name, partial(_check_scatter, moe))


def _check_scatter(moe: MoEConfig, harness: Harness) -> float:
    width = moe.count * moe.size

    def prepare(backend: Backend, index: Index) -> Launch:
        routes = backend.routes(index, moe.count, moe.top_k)
        columns = torch.randperm(width, generator=seeded()).view(moe.count, -1).to(backend.device, torch.int32)

        def launch(ops: Backend, inputs: Sequence[Activations], out: Activations) -> None:
            ops.route(inputs[1], routes, moe.normalizes, moe.scale)
            ops.scatter_pairs(inputs[0], routes, columns, out, filler=-9.0)

        return launch

    inputs = [random_rows(moe.top_k * moe.size, torch.float32), _router_logits(moe.count)]
    return check_rows(harness, RowOp(prepare, inputs, width, torch.float32, FP32_TOLERANCE), harness.max_num_logits)
