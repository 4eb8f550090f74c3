"""A checkpoint that has been found and checked, before its weights are loaded."""

import torch

from specserve.models.architecture import read_architecture
from specserve.models.tokenizer import Tokenizer
from specserve.models.weights import DecoderWeights, WeightLoader
from specserve_kernels.ops import Backend
from specserve_quant.errors import CheckpointError
from specserve_quant.folder import locate
from specserve_quant.tensors import FLOAT_TYPES, TensorReader


class Checkpoint:
    def __init__(self, name: str, revision: str | None = None) -> None:
        self.name = name
        self.folder = locate(name, revision, vet=read_architecture)
        self.shape = read_architecture(self.folder)
        self._tensors = TensorReader(self.folder)
        self.tokenizer = Tokenizer(self.folder)
        # Embeddings are often padded past the tokenizer's last id. Those rows are no tokens.
        self.num_tokens = min(self.tokenizer.size, self.shape.vocab_size)

    def dtype(self, requested: str = "auto") -> torch.dtype:
        if requested != "auto":
            dtype: torch.dtype = getattr(torch, requested)
            return dtype
        if self.shape.dtype in FLOAT_TYPES:
            return self.shape.dtype
        matrix = "model.layers.0.mlp.down_proj.weight"
        return self._tensors.read(matrix, self.shape.hidden_size, self.shape.mlp_size).dtype

    def load_weights(self, backend: Backend, dtype: torch.dtype) -> DecoderWeights:
        return WeightLoader(self._tensors, self.shape, backend, dtype).load(self.name)

    def check_can_draft_for(self, target: "Checkpoint") -> None:
        """Added tokens may differ, as they do between Llama 3 and 3.2: that costs a rare guess at worst."""
        own = self.tokenizer.vocab()
        for piece, token in target.tokenizer.vocab().items():
            if own.get(piece) != token and token not in target.tokenizer.added_tokens:
                raise CheckpointError(
                    f"{self.name} cannot draft for {target.name}: their tokenizers differ "
                    f"({piece!r} is {token} in the target and {own.get(piece, 'missing')} in the drafter)"
                )
        if self.shape.vocab_size < target.num_tokens:
            raise CheckpointError(
                f"{self.name} cannot draft for {target.name}: it embeds {self.shape.vocab_size} tokens, "
                f"and the target has {target.num_tokens}"
            )
