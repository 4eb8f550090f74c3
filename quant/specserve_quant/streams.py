"""The activations that pass from one layer to the next. They rest in host memory, and visit the device by batches."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Self

import torch

# The last batch is the held-out text, and the others calibrate.
Batches = list[torch.Tensor]


@dataclass
class Stream:
    """Of one model."""

    residual: Batches
    lent_kv: dict[int, Batches] = field(default_factory=dict)  # the caches that later layers borrow, by their layer


@dataclass
class Streams:
    quantized: Stream
    original: Stream  # of the held-out batch alone, unless the method corrects drift

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            f"{model}.{part}.{at}": batch
            for model, stream in vars(self).items()
            for part, batches in {"residual": stream.residual, **stream.lent_kv}.items()
            for at, batch in enumerate(batches)
        }

    @classmethod
    def of_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> Self:
        parts: dict[str, dict[str, Batches]] = defaultdict(lambda: defaultdict(list))
        for name in sorted(tensors, key=lambda name: int(name.rpartition(".")[2])):
            model, part, _ = name.split(".")
            parts[model][part].append(tensors[name].clone())

        def stream(own: dict[str, Batches]) -> Stream:
            return Stream(own.pop("residual"), {int(layer): batches for layer, batches in own.items()})

        return cls(**{model: stream(own) for model, own in parts.items()})
