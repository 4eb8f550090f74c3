"""The number formats in which a model is loaded."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specserve.checkpoint.scheme import Scheme


@dataclass(frozen=True)
class Precision:
    """How to hold the matrices that a checkpoint stores unquantized, and how to multiply those that are quantized."""

    dtype: torch.dtype
    layers: Scheme | None = None  # to round the layers' matrices to
    vocab: Scheme | None = None  # the same for the embedding and the head
    round_activations: bool = True
    short_vocab: Sequence[int] = ()  # the tokens of a second, cheaper head
