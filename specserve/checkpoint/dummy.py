"""Stand-ins for the files that `load_format` dummy does without, so that a config alone can be timed."""

import math
import zlib
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from specserve.checkpoint.formats.base import Format
from specserve.checkpoint.formats.fp4 import count_groups
from specserve.checkpoint.scheme import NVFP4, Scheme
from specserve.checkpoint.tensors import FLOAT_TYPES, TensorReader
from specserve_kernels.quantized import FLOAT8, Fp4Matrix, Matrix, QuantizedMatrix

_E4M3_ONE, _E8M0_ONE = 0x38, 127
_E4M3_BELOW_TWO = 0xBF  # a mask, which also rules out NaN
_E2M1_RMS = 2.9  # over all its codes


class RandomTensors(TensorReader):
    """A tensor follows from its name, so a drafter with the target's config is a copy of the target."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self._device = folder, device
        self._files, self.unread = {}, set()

    def read(self, name: str, *shape: int, types: Collection[torch.dtype] = FLOAT_TYPES) -> torch.Tensor:
        tensor = torch.ones(shape, dtype=torch.bfloat16, device=self._device)
        if name.endswith("norm.weight"):
            return tensor
        return tensor.normal_(0, shape[-1] ** -0.5, generator=_generator(name, self._device))


class RandomMatrices(Format):
    """Each matrix in the format that the config states for it, so that memory and timing are the checkpoint's."""

    def __init__(self, stated: Format, device: torch.device) -> None:
        self.names, self._stated, self._device = stated.names, stated, device

    def stated_scheme(self, layer: str) -> Scheme | None:
        return self._stated.expected_scheme(layer)

    def stacked_matrices(
        self, tensors: TensorReader, name: str, count: int, outputs: int, inputs: int
    ) -> Sequence[Matrix] | None:
        if (scheme := self.stated_scheme(name)) is None:
            return None
        return [self._random(f"{name}.{expert}", scheme, outputs, inputs) for expert in range(count)]

    def _quantized(self, tensors: TensorReader, layer: str, outputs: int, inputs: int) -> Matrix:
        if (scheme := self.stated_scheme(layer)) is None:
            return tensors.read(f"{layer}.weight", outputs, inputs)
        return self._random(layer, scheme, outputs, inputs)

    def _random(self, layer: str, scheme: Scheme, outputs: int, inputs: int) -> Matrix:
        if scheme.is_fp4:
            count_groups(layer, inputs, scheme)
        matrix = random_quantized(scheme, outputs, inputs, _generator(layer, self._device))
        return shuffled(matrix) if self._stated.is_shuffled(layer) else matrix


def _generator(name: str, device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(zlib.crc32(name.encode()))


def shuffled(matrix: QuantizedMatrix) -> QuantizedMatrix:
    """As by a g_idx. Matrices that read the same inputs have the same order, as GPTQ leaves them."""
    inputs = matrix.shape[1]
    if matrix.group_size >= inputs:
        return matrix
    return replace(matrix, order=torch.randperm(inputs, generator=torch.Generator().manual_seed(inputs)))


def random_quantized(scheme: Scheme, outputs: int, inputs: int, generator: torch.Generator) -> QuantizedMatrix:
    """Weights of about the size 1 / sqrt(inputs). The codes are drawn, which is far quicker than rounding."""
    device, size, group_size = generator.device, inputs**-0.5, scheme.group_size or inputs

    def random_bytes(width: int) -> torch.Tensor:
        words = torch.empty(-(-outputs * width // 8), dtype=torch.int64, device=device)
        words.random_(torch.iinfo(torch.int64).min, None, generator=generator)
        return words.view(torch.uint8)[: outputs * width].view(outputs, width)

    if scheme.is_fp4:
        codes, spread = random_bytes(inputs // 2), random_bytes(inputs // group_size)
        if scheme == NVFP4:
            return Fp4Matrix.of(codes, _E4M3_ONE + (spread & 15), size / (2 * _E2M1_RMS))
        return Fp4Matrix.of(codes, _E8M0_ONE + round(math.log2(size / _E2M1_RMS)) - (spread & 1))
    codes = random_bytes(inputs)
    scales = size * (0.5 + torch.rand(outputs, -(-inputs // group_size), generator=generator, device=device))
    zeros = torch.zeros_like(scales, dtype=torch.uint8)
    if scheme.is_fp8:
        return scheme.matrix(codes.bitwise_and_(_E4M3_BELOW_TWO).view(FLOAT8), 2 * scales, zeros)
    middle = 1 << (scheme.bits - 1)
    zeros += middle if scheme.symmetric else middle - (random_bytes(zeros.shape[1]) & 1)
    return scheme.matrix(codes.bitwise_and_(scheme.largest_code), scales * (math.sqrt(3) / middle), zeros)


def stand_in_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Reads text a byte at a time. The other tokens are spelled as their numbers."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"<{token}>" for token in range(len(pieces), size)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}\n\n{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
