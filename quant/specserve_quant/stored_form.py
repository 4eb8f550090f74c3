"""A quantized model as other runtimes expect to find it: under the source's names, with a list of what stays plain."""

from collections.abc import Iterator
from dataclasses import replace

import torch

from specserve.checkpoint.formats.base import Writer
from specserve.checkpoint.formats.modules import spellings
from specserve.checkpoint.scheme import Scheme
from specserve.models.config import ModelConfig
from specserve.models.layers import per_layer_inputs
from specserve.models.naming import FUSED_PARTS, HEAD, Naming
from specserve_kernels.quantized import FLOAT8
from specserve_quant.layer_weights import layer_prefix
from specserve_quant.ledger import LayerResult


def layer_tensors(
    result: LayerResult, naming: Naming, writer: Writer, scheme: Scheme
) -> Iterator[tuple[str, torch.Tensor]]:
    """By our names within the layer. Experts are stored one by one, since these formats cannot stack them."""
    for name in naming.fused:
        _fuse(result, name)
    yield from result.plain.items()
    for name, matrix in result.matrices.items():
        on_host = replace(matrix, codes=matrix.codes.cpu(), scales=matrix.scales.cpu(), zeros=matrix.zeros.cpu())
        for suffix, tensor in writer.tensors(on_host, scheme).items():
            yield f"{name}.{suffix}", tensor


def kv_scales(result: LayerResult) -> Iterator[tuple[str, torch.Tensor]]:
    """A layer that borrows its cache repeats the scales of its lender, as other runtimes read each layer's own."""
    for kind, peak in zip("kv", result.kv_peaks or (), strict=False):
        yield f"self_attn.{kind}_scale", torch.tensor([max(peak, 1e-6) / torch.finfo(FLOAT8).max])


def plain_modules(model: ModelConfig, naming: Naming) -> list[str]:
    """Those that a runtime would otherwise take to be quantized. A name also covers all that is inside it."""
    prefixes = [layer_prefix(index) for index in range(len(model.layers))]
    routers = [
        f"{prefix}.{name}" for prefix, shape in zip(prefixes, model.layers, strict=True) for name in shape.routers
    ]
    own = [*map(naming, [HEAD, *routers, *([per_layer_inputs.PROJECTION] if model.per_layer_size else [])])]
    if "language_model." in naming(prefixes[0]):
        # transformers and vLLM nest the text model differently, and neither renames the entries of every format.
        own = [spelling for name in own for spelling in spellings(name)]
    # A foreign tensor within a layer is a leftover, for which no runtime has a module.
    layers = tuple(naming(f"{prefix}.") for prefix in prefixes)
    return own + [prefix.removesuffix(".") for prefix in naming.foreign if not prefix.startswith(layers)]


def _fuse(result: LayerResult, fused: str) -> None:
    names = FUSED_PARTS[fused]
    if f"{names[0]}.bias" in result.plain:
        result.plain[f"{fused}.bias"] = torch.cat([result.plain.pop(f"{name}.bias").cpu() for name in names])
    parts = [result.matrices.pop(name) for name in names]
    codes, scales, zeros = map(torch.cat, zip(*((part.codes, part.scales, part.zeros) for part in parts), strict=True))
    result.matrices[fused] = replace(parts[0], codes=codes, scales=scales, zeros=zeros)
