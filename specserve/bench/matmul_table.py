"""Times a layer's four matmuls alone: ours in BF16 and with 4-bit weights, and torch's, which on a GPU are cuBLAS's."""

import gc
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median_high

import torch

from specserve.checkpoint.scheme import Scheme, fitting_group_size, round_to_nearest
from specserve.config.engine import EngineConfig
from specserve.models.families import read_model_config
from specserve.models.layer_shape import DENSE
from specserve.startup.devices import make_backend
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import Backend, Weight

ROW_COUNTS = (1, 16, 64, 256, 2048)
# Enough that no weight is still in the cache when its turn comes again.
_LAYERS = 4


def _milliseconds(backend: Backend, step: Callable[[], None]) -> float:
    times = []
    for _ in range(10):
        step()  # keeps the device busy, so that the launch is not timed
        stopwatch = backend.stopwatch()
        step()
        stopwatch.stop()
        times.append(stopwatch.seconds())
    return 1000 * median_high(times) / _LAYERS


def _recorded(backend: Backend, index: Index, weights: list[Weight]) -> Callable[[], None]:
    def rows(width: int) -> Activations:
        buffer = backend.activations(index, width, torch.bfloat16)
        buffer.data.normal_()
        return buffer

    operands = [(rows(weight.inputs), weight, rows(weight.outputs)) for weight in weights]

    def step() -> None:
        for x, weight, out in operands:
            backend.linear(x, weight, out)

    return backend.capture(step, index)


def _by_torch(inputs: list[torch.Tensor], matrices: list[torch.Tensor]) -> None:
    for x, matrix in zip(inputs, matrices, strict=True):
        torch.nn.functional.linear(x, matrix)


def matmul_figures(model: str) -> Iterator[tuple[str, float]]:
    gc.collect()
    model_config, backend = read_model_config(Path(model)), make_backend(EngineConfig(model))
    layer = model_config.layers[-1]
    mlp = layer.experts.names[0] if layer.experts else DENSE
    sizes = [
        (sum(layer.matrices[name].outputs for name in names), layer.matrices[names[0]].inputs)
        for names in (layer.mixer.readers, [layer.mixer.output], mlp[:2], [mlp.down])
    ]
    random = partial(torch.randn, dtype=torch.bfloat16, device=backend.device)
    matrices = [random(size) * size[1] ** -0.5 for size in sizes * _LAYERS]
    scheme = Scheme(4, fitting_group_size(model_config.input_widths) or 32, False, scale_dtype=torch.bfloat16)
    index = backend.index(max(ROW_COUNTS))
    ours = {
        "BF16": _recorded(backend, index, [backend.pack([matrix], torch.bfloat16) for matrix in matrices]),
        "4-bit": _recorded(
            backend, index, [backend.pack([round_to_nearest(m, scheme)], torch.bfloat16) for m in matrices]
        ),
    }
    for count in ROW_COUNTS:
        index.set(range(count))
        by_torch: Callable[[], None] = partial(
            _by_torch, [random(count, matrix.shape[1]) for matrix in matrices], matrices
        )
        for name, step in {"torch's BF16": by_torch, **ours}.items():
            yield f"A layer's matmuls, {count} tokens, {name}", _milliseconds(backend, step)
