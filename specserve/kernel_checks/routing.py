"""Checks of the ways to choose experts other than by the softmax alone."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch

from specserve.kernel_checks.harness import FP32_TOLERANCE, Check, Harness, seeded
from specserve.kernel_checks.rows import Launch, RowOp, check_rows, random_rows
from specserve.models.layer_shape import MoEConfig
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import Backend

_WIDTH = 24  # of the results, through whose mix the choices and shares are seen


def ranking_check(moe: MoEConfig, scales_experts: bool = False) -> Check:
    routing = moe.routing
    name = (
        f"MoE ranking: {moe.top_k} of {moe.count} {'scaled ' * scales_experts}experts by "
        f"{'sigmoid' if routing.is_sigmoid else 'softmax'}, in {routing.top_groups} of {routing.groups} groups"
    )
    return Check(name, partial(_check_ranking, moe, scales_experts))


def _check_ranking(moe: MoEConfig, scales_experts: bool, harness: Harness) -> float:
    def prepare(backend: Backend, index: Index) -> Launch:
        routes = backend.routes(index, moe.count, moe.top_k)
        bias, scales = torch.rand(2, moe.count, generator=seeded()).to(backend.device)
        routing = replace(
            moe.routing,
            rank_bias=bias - 0.8 if moe.routing.is_sigmoid else None,
            expert_scales=scales + 0.5 if scales_experts else None,
        )

        def launch(ops: Backend, inputs: Sequence[Activations], out: Activations) -> None:
            ops.route(inputs[1], routes, moe.normalizes, moe.scale, routing)
            ops.mix(inputs[0], routes, out)

        return launch

    inputs = [random_rows(moe.top_k * _WIDTH, torch.float32), random_rows(moe.count, torch.float32, seed=3)]
    return check_rows(harness, RowOp(prepare, inputs, _WIDTH, torch.float32, FP32_TOLERANCE), harness.max_num_tokens)
