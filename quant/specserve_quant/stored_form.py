"""A quantized model as other runtimes expect to find it: under the source's names, with a list of what stays plain."""

from collections.abc import Collection, Iterable, Iterator, Mapping

import torch

from specserve.checkpoint.formats.base import Writer
from specserve.checkpoint.formats.modules import spellings
from specserve.checkpoint.scheme import Scheme
from specserve.models.config import ModelConfig
from specserve.models.layer_shape import EXPERTS
from specserve.models.layers import per_layer_inputs
from specserve.models.naming import FUSED_PARTS, HEAD, Naming
from specserve_kernels.quantized import FLOAT8, QuantizedMatrix
from specserve_quant.layer_weights import layer_prefix
from specserve_quant.ledger import LayerResult

# By the name of the first of its parts.
_FUSED_IN_VLLM = {
    "q_proj": "qkv_proj",
    "gate_proj": "gate_up_proj",
    "q_a_proj": "fused_qkv_a_proj",
    "in_proj_qkv": "in_proj_qkvz",
}


def matrix_tensors(name: str, matrix: QuantizedMatrix, writer: Writer, scheme: Scheme) -> dict[str, torch.Tensor]:
    tensors = writer.tensors(matrix.map_rows(torch.Tensor.cpu), scheme)
    return {f"{name}.{suffix}": tensor for suffix, tensor in tensors.items()}


def layer_tensors(
    result: LayerResult, naming: Naming, writer: Writer, schemes: Mapping[str, Scheme]
) -> Iterator[tuple[str, torch.Tensor]]:
    """By our names within the layer. Experts are stored one by one, since these formats cannot stack them."""
    for name in naming.fused:
        _fuse(result, name)
    yield from result.plain.items()
    for name, matrix in result.matrices.items():
        yield from matrix_tensors(name, matrix, writer, schemes[FUSED_PARTS.get(name, (name,))[0]]).items()


def kv_scales(result: LayerResult) -> Iterator[tuple[str, torch.Tensor]]:
    """A layer that borrows its cache repeats the scales of its lender, as other runtimes read each layer's own."""
    for kind, peak in zip("kv", result.kv_peaks or (), strict=False):
        yield f"self_attn.{kind}_scale", torch.tensor([max(peak, 1e-6) / torch.finfo(FLOAT8).max])


def plain_modules(model: ModelConfig, naming: Naming, has_plain_head: bool) -> list[str]:
    """Those that a runtime would otherwise take to be quantized. A name also covers all that is inside it."""
    prefixes = [layer_prefix(index) for index in range(len(model.layers))]
    routers = [
        f"{prefix}.{name}" for prefix, shape in zip(prefixes, model.layers, strict=True) for name in shape.routers
    ]
    head, projection = [HEAD] if has_plain_head else [], [per_layer_inputs.PROJECTION] if model.per_layer_size else []
    own = _spelled([*head, *routers, *projection], naming)
    # A foreign tensor within a layer is a leftover, for which no runtime has a module.
    layers = tuple(naming(f"{prefix}.") for prefix in prefixes)
    return own + [prefix.removesuffix(".") for prefix in naming.foreign if not prefix.startswith(layers)]


def targets(model: ModelConfig, naming: Naming, matrices: Collection[str]) -> list[str]:
    """How a config names these matrices. They are by our names, and hold either all of a layer's experts or none."""
    modules, patterns = [], [rf"re:(.*\.)?{HEAD}$"] if HEAD in matrices else []
    for index, shape in enumerate(model.layers):
        prefix = layer_prefix(index)
        own = [name for name in shape.matrices if f"{prefix}.{name}" in matrices]
        modules += [f"{prefix}.{naming.holder(shape, name)[0]}" for name in own if not name.startswith(EXPERTS)]
        # Some releases of vLLM try the class Linear before they look up the parts of a module that they have fused.
        parts = (name.rpartition(".") for name in own if not name.startswith(EXPERTS))
        modules += [f"{prefix}.{parent}.{_FUSED_IN_VLLM[last]}" for parent, _, last in parts if last in _FUSED_IN_VLLM]
        if any(name.startswith(EXPERTS) for name in own):  # each runtime has names of its own for them
            patterns.append(rf"re:.*\blayers\.{index}\.(.*\.)?experts(\.|$)")
    return _spelled(dict.fromkeys(modules), naming) + patterns


def _spelled(modules: Iterable[str], naming: Naming) -> list[str]:
    """transformers and vLLM nest a text model differently, and neither renames the entries of every format."""
    if "language_model." not in naming(layer_prefix(0)):
        return [*map(naming, modules)]
    return [spelling for module in modules for spelling in spellings(naming(module))]


def _fuse(result: LayerResult, fused: str) -> None:
    names = FUSED_PARTS[fused]
    if f"{names[0]}.bias" in result.plain:
        result.plain[f"{fused}.bias"] = torch.cat([result.plain.pop(f"{name}.bias").cpu() for name in names])
    result.matrices[fused] = QuantizedMatrix.stacked([result.matrices.pop(name) for name in names])
