"""Quantizes a layer's experts, each on the tokens that it serves.

Calibration reaches some experts rarely or never. Those also get the tokens that came nearest to choosing them, which
are the likeliest to do so in other text.
"""

from collections.abc import Iterator

import torch

from specserve.models.layer_shape import MlpNames
from specserve_quant.ledger import Ledger
from specserve_quant.methods.hessian import hessian_of
from specserve_quant.scale_sources import ScaleSource

_SAMPLED_ROWS = 8192
_TOKENS_AT_ONCE = 8192


def tokens_for(chances: torch.Tensor, top_k: int, least: int) -> list[torch.Tensor]:
    """From each token's chances, as [tokens, experts]: the tokens that each expert is calibrated on."""
    nearness = chances / chances.topk(top_k).values[:, -1:].clamp(min=1e-30)  # 1 or more where it is chosen
    counts = (nearness >= 1).sum(dim=0).clamp(min=least).tolist()
    return [own.argsort(descending=True, stable=True)[:count] for own, count in zip(nearness.T, counts, strict=True)]


def quantize_experts(ledger: Ledger, stream: torch.Tensor) -> None:
    """`stream` is the residual stream of the calibration text, after the mixer: [tokens, width], on the host."""
    layer, shape = ledger.layer, ledger.layer.shape
    assert shape.experts
    mlps = [*shape.experts.names, *filter(None, [shape.mlp])]
    if not ledger.method.is_calibrated:
        ledger.round([name for names in mlps for name in names])
        return

    def batches(tokens: torch.Tensor) -> Iterator[torch.Tensor]:
        return (stream[some].to(layer.device) for some in tokens.split(_TOKENS_AT_ONCE))

    def input_hessian(norm: ScaleSource, tokens: torch.Tensor) -> torch.Tensor:
        return hessian_of(layer.normalize(norm.name, x) for x in batches(tokens))

    def solve(names: MlpNames, tokens: torch.Tensor) -> None:
        ledger.solve(names[:2], ledger.stacked(names[:2]), input_hessian(norms[names], tokens), len(tokens))
        activated = hessian_of(layer.activate(names, x) for x in batches(tokens))
        ledger.solve([names.down], layer.weight(names.down), activated, len(tokens))

    everything, norms = torch.arange(len(stream)), {names: layer.scale_sources[names.gate] for names in mlps}
    for norm in dict.fromkeys(norms.values()) if ledger.method.scales_inputs else ():
        own = [name for names in mlps if norms[names] == norm for name in names[:2]]
        readers = [*map(layer.weight, own)]
        stride = -(-sum(map(len, readers)) // _SAMPLED_ROWS)
        sample = torch.cat([weight[::stride] for weight in readers])
        ledger.scale_for(own[0], sample, input_hessian(norm, everything), len(stream))
    chances = torch.cat([layer.expert_chances(x).cpu() for x in batches(everything)])
    # With fewer tokens than inputs, a Hessian says nothing of some directions.
    chosen = tokens_for(chances, shape.experts.top_k, min(len(stream), shape.hidden_size))
    for names, tokens in zip(mlps, [*chosen, everything], strict=False):
        solve(names, tokens)
