"""What the checkpoint formats share."""

import reprlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from specserve.checkpoint.formats.modules import ModuleList
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.tensors import FLOAT_TYPES, TensorReader
from specserve.errors import CheckpointError
from specserve_kernels.quantized import FLOAT8, GROUP_MULTIPLE, Matrix, QuantizedMatrix

WORDS = (torch.int32,)
# Activations are scaled token by token here.
_ACTIVATION_SCALES = ("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale")
# Tools leave these alone, whether or not their lists say so.
_ROUTERS = (".gate", ".router", ".router.proj", ".shared_expert_gate")
Settings = Mapping[str, Any]


class Format(ABC):
    """Reads the linear layers of a checkpoint, given its quantization_config."""

    names: tuple[str, ...]  # what --quantization may call it; the first is its own
    wants_fp8_cache = False
    _skipped = ModuleList("", [])  # the modules that by the config stay plain

    def matrix(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> Matrix:
        """Whether a layer was skipped is taken from its tensors: tools disagree on how their lists match a name."""
        plain = f"{layer}.weight"
        if plain in tensors and tensors.dtype(plain) in FLOAT_TYPES:
            return tensors.read(plain, outputs, inputs)
        tensors.unread.difference_update(f"{layer}.{unused}" for unused in _ACTIVATION_SCALES)
        return self._quantized(tensors, layer, outputs, inputs)

    def stacked_matrices(
        self, tensors: TensorReader, name: str, count: int, outputs: int, inputs: int
    ) -> Sequence[Matrix] | None:
        """One for each expert, if the format holds them quantized in tensors that all the experts share."""
        return None

    @abstractmethod
    def stated_scheme(self, layer: str) -> Scheme | None:
        """What the config says of the layer, if it was quantized."""

    def expected_scheme(self, layer: str) -> Scheme | None:
        """For when there are no tensors to look at. None if by the config the layer stays plain."""
        return None if layer.endswith(_ROUTERS) or layer in self._skipped else self.stated_scheme(layer)

    def is_shuffled(self, layer: str) -> bool:
        """Whether by the config its groups are not runs of inputs."""
        return False

    @abstractmethod
    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> Matrix: ...


class Writer(NamedTuple):
    tensors: Callable[[QuantizedMatrix, Scheme], dict[str, torch.Tensor]]  # by their suffix
    config: Callable[[Scheme], dict[str, Any]]
    skipping: Callable[[list[str]], dict[str, Any]]  # what the config says of modules, by prefix, that stay plain


def setting(settings: Settings, names: str, supported: Collection[Any], default: Any = None) -> Any:
    """`names` lists the spellings of one setting, with spaces between."""
    name = next((name for name in names.split() if settings.get(name) is not None), names.split()[0])
    value = default if settings.get(name) is None else settings[name]
    value = value.lower() if isinstance(value, str) else value
    if not any(value == choice for choice in supported):
        listed = ", ".join(map(str, supported))
        raise CheckpointError(f"{name} {reprlib.repr(value)} is not supported; supported: {listed}")
    return value


def group_size(name: str, value: object) -> int | None:
    if value == -1:
        return None
    if not isinstance(value, int) or value <= 0 or value % GROUP_MULTIPLE:
        raise CheckpointError(f"{name} must be -1 or a multiple of {GROUP_MULTIPLE}, got {reprlib.repr(value)}")
    return value


def read_scales(tensors: TensorReader, name: str, *shape: int) -> torch.Tensor:
    scales = tensors.read(name, *shape).float()
    if not scales.isfinite().all():
        raise tensors.fault(name, "has values that are not finite")
    return scales


def read_block_scales(
    tensors: TensorReader, name: str, outputs: int, inputs: int, block: tuple[int, int]
) -> torch.Tensor:
    """A scale for each block of (outputs, inputs), as [outputs, groups]."""
    scales = read_scales(tensors, name, -(-outputs // block[0]), -(-inputs // block[1]))
    return scales[torch.arange(outputs) // block[0]]


def fp8_scale_name(tensors: TensorReader, layer: str) -> str:
    """Tools differ in the name. Despite it, `weight_scale_inv` multiplies like the other."""
    return f"{layer}.weight_scale_inv" if f"{layer}.weight_scale_inv" in tensors else f"{layer}.weight_scale"


def read_float8(tensors: TensorReader, layer: str, scales: torch.Tensor, inputs: int, group: int) -> QuantizedMatrix:
    codes = tensors.read(f"{layer}.weight", len(scales), inputs, types=[FLOAT8])
    if (codes.view(torch.uint8) & 0x7F).max() == 0x7F:
        raise tensors.fault(f"{layer}.weight", "has values that are not finite")
    return QuantizedMatrix(codes, scales, torch.zeros_like(scales, dtype=torch.uint8), 8, group)


def read_order(tensors: TensorReader, name: str, inputs: int, group: int) -> torch.Tensor | None:
    """The inputs sorted by the groups that a g_idx gives them, or None if they are in order already."""
    if name not in tensors:
        return None
    groups = tensors.read(name, inputs, types=(torch.int32, torch.int64)).long()
    in_order = torch.arange(inputs) // group
    if torch.equal(groups, in_order):
        return None
    order = groups.argsort(stable=True)
    if not torch.equal(groups[order], in_order):
        raise tensors.fault(name, f"does not put the inputs into groups of {group}")
    return order


def block_shape(name: str, value: object) -> tuple[int, int]:
    match value:
        case [int(outputs), int(inputs)] if outputs > 0 and inputs > 0 and inputs % GROUP_MULTIPLE == 0:
            return outputs, inputs
    raise CheckpointError(f"{name} must be two sizes, the second a multiple of {GROUP_MULTIPLE}, got {value!r}")
