"""Checks of the ops for experts, latent attention and compression, for any backend."""

import random
from dataclasses import replace

import torch

from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve_kernels.ops import WHOLE_WEIGHT, CacheSpec, Norm
from specserve_kernels.reference.backend import ReferenceBackend
from tests.kernels.attending import attend, make_inputs
from tests.kernels.buffers import assert_same_bits, nan_rows, rows_of

EXPERT_SCHEMES = {
    "plain": None,
    "int4": Scheme(4, 16, False),
    "int8": Scheme(8, 32, False),
    "fp8": Scheme(8, is_float=True),
}
SPECS = {
    "latent": CacheSpec(1, 44, torch.float32, rope_dim=6, stated_scale=0.1),
    "latent-fp8": CacheSpec(1, 32, torch.float8_e4m3fn, rope_dim=16, stated_scale=0.1),
    "grouped": CacheSpec(2, 16, torch.float32, window=21, stated_scale=0.4),
}


def check_mixture(backend, scheme, rows, tolerance):
    """One expert is never chosen, one takes every row, and quantized ones each have their own order of inputs."""
    torch.manual_seed(0)
    experts, top_k, width, size = 5, 3, 48, 32
    x = torch.randn(rows, width)
    logits = torch.randn(rows, experts)
    onto = torch.randn(rows, width)
    norm = torch.rand(width)
    logits[:, 1], logits[:, 3], logits[0, 2] = -9, 4, logits[0, 0]

    def matrices(count, outputs, inputs):
        order, plain = torch.randperm(inputs), torch.randn(count, outputs, inputs) / inputs**0.5
        return [
            replace(round_to_nearest(one, scheme), order=order if scheme.group_size else None) if scheme else one
            for one in plain
        ]

    rising = [matrices(2, size, width) for _ in range(experts)]
    falling = [matrices(1, width, size) for _ in range(experts)]

    def run(on, some, normalizes=True):
        gate_up, down = (
            on.stack([on.pack(parts, torch.float32, None, len(parts) == 2, False) for parts in kind])
            for kind in (rising, falling)
        )
        inputs = rows_of(on, x[some])
        index, routes = inputs.index, on.routes(inputs.index, experts, top_k)
        activated, results = nan_rows(on, index, top_k * size), nan_rows(on, index, top_k * width)
        on.route(rows_of(on, logits[some], index), routes, normalizes, 1.5)
        on.expert_linear(inputs, gate_up, routes, activated, Norm(norm.to(on.device), 1e-5))
        on.expert_linear(activated, down, routes, results)
        on.mix(results, routes, out := rows_of(on, onto[some], index), accumulate=True)
        on.expert_linear(inputs, gate_up, None, of_all := nan_rows(on, index, experts * size))
        assert results.data[-1].isnan().all(), "wrote past the last row"
        return torch.cat([out.live, of_all.live], dim=1).cpu()

    whole = run(backend, slice(None))
    torch.testing.assert_close(whole, run(ReferenceBackend(), slice(None)), atol=tolerance, rtol=0)
    assert_same_bits(run(backend, slice(-2, None)), whole[-2:])
    torch.testing.assert_close(
        *(run(on, slice(1), False) for on in (backend, ReferenceBackend())), atol=tolerance, rtol=0
    )


def check_attention_and_its_totals(backend, spec, length):
    sequences, rope = make_inputs(4, spec, normed=True, lengths=[length])

    def run(on, *chunking):
        totals = torch.zeros(spec.heads, length + 3, dtype=torch.int64, device=on.device)
        return attend(on, spec, sequences, rope, *chunking, totals=totals), totals.cpu()

    (out, totals), (expected, expected_totals), rng = run(backend), run(ReferenceBackend()), random.Random(0)
    torch.testing.assert_close(out, expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(totals / WHOLE_WEIGHT, expected_totals / WHOLE_WEIGHT, atol=1e-4, rtol=0)
    chunked, chunked_totals = run(backend, 8, lambda: rng.choice([1, 3, 19]))
    assert_same_bits(chunked, out)
    assert torch.equal(chunked_totals, totals)


def check_gemma_and_shard_ops(backend):
    torch.manual_seed(0)
    x, matrices, norm = torch.randn(3, 40) * 3, torch.randn(2, 40, 40) / 6, torch.rand(40)

    def run(on):
        inputs = rows_of(on, x)
        inputs.index.set([9, 10, 50])
        out, activated = nan_rows(on, inputs.index, 40), nan_rows(on, inputs.index, 40)
        on.embed(on.pack([matrices[0]], torch.float32), inputs.index, out, first_token=10, scale=7.5)
        on.linear(inputs, on.pack(list(matrices), torch.float32, gated=True), activated, gelu=True)
        on.place(activated, out, norm=Norm(norm.to(on.device), 1e-5), accumulate=True)
        return out.live.cpu()

    torch.testing.assert_close(run(backend), run(ReferenceBackend()), atol=1e-4, rtol=0)
