"""Quantizes a layer's experts, each on the tokens that it serves.

Calibration reaches some experts rarely or never. Those also get the tokens that came nearest to choosing them, which
are the likeliest to do so in other text.
"""

from collections.abc import Iterator

import torch

from specserve.models.layer_shape import MLP_NORM, ROUTER, MlpNames
from specserve_quant.ledger import Ledger
from specserve_quant.methods.hessian import hessian_of

_SAMPLED_ROWS = 8192
_TOKENS_AT_ONCE = 8192


def tokens_for(chances: torch.Tensor, top_k: int, least: int) -> list[torch.Tensor]:
    """From the router's softmax, as [tokens, experts]: the tokens that each expert is calibrated on."""
    nearness = chances / chances.topk(top_k).values[:, -1:].clamp(min=1e-30)  # 1 or more where it is chosen
    counts = (nearness >= 1).sum(dim=0).clamp(min=least).tolist()
    return [own.argsort(descending=True, stable=True)[:count] for own, count in zip(nearness.T, counts, strict=True)]


def quantize_experts(ledger: Ledger, normed: torch.Tensor) -> None:
    """`normed` is the calibration text as the experts see it: [tokens, width], on the host."""
    layer, shape = ledger.layer, ledger.layer.shape
    assert shape.experts
    mlps, device = [*shape.experts.names, *filter(None, [shape.mlp])], layer.weight(ROUTER).device
    if not ledger.method.is_calibrated:
        ledger.round([name for names in mlps for name in names])
        return

    def batches(tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        return (normed[some].to(device) for some in tokens.split(_TOKENS_AT_ONCE))

    def solve(names: MlpNames, tokens: torch.Tensor) -> None:
        ledger.solve(names[:2], MLP_NORM, ledger.stacked(names[:2]), hessian_of(batches(tokens)), len(tokens))
        activated = hessian_of(layer.activate(names, x) for x in batches(tokens))
        ledger.solve([names.down], names.up, layer.weight(names.down), activated, len(tokens))

    everything = torch.arange(len(normed))
    if ledger.method.scales_inputs:
        readers = [layer.weight(name) for names in mlps for name in names[:2]]
        stride = -(-sum(map(len, readers)) // _SAMPLED_ROWS)
        sample = torch.cat([weight[::stride] for weight in readers])
        ledger.scale_for(MLP_NORM, sample, hessian_of(batches(everything)), len(normed), ROUTER)
    chances = torch.cat([layer.run(ROUTER, x).softmax(dim=1).cpu() for x in batches(everything)])
    # With fewer tokens than inputs, a Hessian says nothing of some directions.
    chosen = tokens_for(chances, shape.experts.top_k, min(len(normed), shape.hidden_size))
    for names, tokens in zip(mlps, [*chosen, everything], strict=False):
        solve(names, tokens)
