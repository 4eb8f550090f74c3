"""Stand-ins for the files that `load_format` dummy does without, so that a config alone can be timed."""

import zlib
from collections.abc import Collection
from pathlib import Path

import tokenizers
import torch
from transformers import PreTrainedTokenizerFast

from specserve.checkpoint.tensors import FLOAT_TYPES, TensorReader


class RandomTensors(TensorReader):
    """A tensor follows from its name, so a drafter with the target's config is a copy of the target."""

    def __init__(self, folder: Path, device: torch.device) -> None:
        self.folder, self._device = folder, device
        self._files, self.unread = {}, set()

    def read(self, name: str, *shape: int, types: Collection[torch.dtype] = FLOAT_TYPES) -> torch.Tensor:
        tensor = torch.ones(shape, dtype=torch.bfloat16, device=self._device)
        if name.endswith("norm.weight"):
            return tensor
        generator = torch.Generator(self._device).manual_seed(zlib.crc32(name.encode()))
        return tensor.normal_(0, shape[-1] ** -0.5, generator=generator)


def stand_in_tokenizer(size: int) -> PreTrainedTokenizerFast:
    """Reads text a byte at a time. The other tokens are spelled as their numbers."""
    pieces = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    pieces += [f"<{token}>" for token in range(len(pieces), size)]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({piece: token for token, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    template = "{% for message in messages %}{{ message.content }}\n\n{% endfor %}"
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
