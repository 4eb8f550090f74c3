"""Tries the matmul kernel on a model's own weights."""

from collections.abc import Callable, Sequence
from typing import Self

import torch
from torch.nn.functional import gelu, silu

from specserve_kernels.checking import DISTINCT_TOKENS, relative_error, token_sources, type_name
from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.matmul import Matmul
from specserve_kernels.cuda.packing import WIDEST_TILE, unpack
from specserve_kernels.cuda.tiles import Tile, candidate_tiles, safe_tile
from specserve_kernels.cuda.trial import Trial
from specserve_kernels.quantized import FLOAT8

_DEAD_ROWS = 3
_MOST_TIMED_MATRICES = 8  # of different layers, so that none is still in the L2 cache when its turn comes
_UNPACKED_AT_ONCE = 8 * WIDEST_TILE


class MatmulTrial(Trial[Tile]):
    def __init__(self, gpu: CudaDevice, matmul: Matmul) -> None:
        self._gpu, self._matmul = gpu, matmul
        piece = matmul.piece
        traits = {
            f"groups of {piece.group}": piece.groups is not None,
            "bias": piece.bias is not None,
            "gated": piece.gated,
            "GELU": matmul.gelu,
            f"columns {matmul.first_column} of {matmul.out_width}": matmul.out_width != matmul.columns,
        }
        self.key = ", ".join(
            [
                f"matmul {piece.rows} x {matmul.inputs}",
                f"{piece.format} in {type_name(matmul.dtype)}",
                *(trait for trait, holds in traits.items() if holds),
                f"{matmul.finish} {type_name(matmul.out_dtype)}",
            ]
        )

    def candidates(self, max_num_tokens: int) -> list[Tile]:
        return candidate_tiles(self._gpu, self._matmul.piece, self._matmul.dtype, self._matmul.inputs, max_num_tokens)

    @property
    def safe(self) -> Tile:
        return safe_tile(self._matmul.piece)

    def set_up(self, alike: Sequence[Self], max_num_tokens: int) -> None:
        matmul, device = self._matmul, self._gpu.device
        distinct = {id(trial._matmul.piece): trial._matmul for trial in alike}
        self._timed = list(distinct.values())[:_MOST_TIMED_MATRICES]
        self.num_timed = len(self._timed)
        generator = torch.Generator(device).manual_seed(0)
        self._sources = token_sources(max_num_tokens).to(device)

        def random(width: int) -> torch.Tensor:
            return torch.randn(DISTINCT_TOKENS, width, generator=generator, device=device)

        self._row_scales = None
        if matmul.piece.format == "fp8 x fp8":
            self._x = (64 * random(matmul.inputs)).clamp(-448, 448).to(FLOAT8).view(torch.uint8)[self._sources]
            self._row_scales = (random(1).abs() / 64)[self._sources, 0]
        else:
            self._x = random(matmul.inputs).to(matmul.dtype)[self._sources]
        self._before = random(matmul.out_width).to(matmul.out_dtype)
        self._out = self._before[self._sources]
        self._index = self._gpu.zeros(1)

    def load(self, max_num_tokens: int) -> None:
        self._index.fill_(max_num_tokens - _DEAD_ROWS)
        torch.index_select(self._before, 0, self._sources[:max_num_tokens], out=self._out[:max_num_tokens])

    def launch(self, config: Tile, max_num_tokens: int) -> None:
        self._launch(self._matmul, config, max_num_tokens)

    def launch_for_timing(self, config: Tile, max_num_tokens: int) -> None:
        for matmul in self._timed:
            self._launch(matmul, config, max_num_tokens)

    def error_of_safe(self, launch_safe: Callable[[int], None]) -> float:
        matmul = self._matmul
        self.load(DISTINCT_TOKENS)
        self._index.fill_(DISTINCT_TOKENS)
        launch_safe(DISTINCT_TOKENS)
        self._safe_result = self._out[:DISTINCT_TOKENS].clone()
        tolerance = 4e-3 if matmul.piece.format == "fp8 x fp8" else 2e-4  # for the order and the width of the sums
        return relative_error(self._safe_result, self._by_torch()) / (tolerance + torch.finfo(matmul.out_dtype).eps)

    def has_the_safe_bits(self, max_num_tokens: int) -> bool:
        sources, live = self._sources[:max_num_tokens], max_num_tokens - _DEAD_ROWS
        actual = self._out[:max_num_tokens]
        return torch.equal(actual[:live], self._safe_result[sources[:live]]) and torch.equal(
            actual[live:], self._before[sources[live:]]
        )

    def _launch(self, matmul: Matmul, tile: Tile, max_num_tokens: int) -> None:
        matmul.launch(self._gpu, tile, self._index, max_num_tokens, self._x, self._row_scales, self._out)

    def _by_torch(self) -> torch.Tensor:
        matmul, piece, x = self._matmul, self._matmul.piece, self._x[:DISTINCT_TOKENS]
        if self._row_scales is not None:
            x = x.view(FLOAT8).float() * self._row_scales[:DISTINCT_TOKENS, None]
        parts = [
            slice(first, first + _UNPACKED_AT_ONCE) for first in range(0, piece.padded_shape[0], _UNPACKED_AT_ONCE)
        ]
        # In FP64, which no setting of torch makes less precise.
        products = [x.double() @ unpack(piece, matmul.dtype, part)[:, : matmul.inputs].double().T for part in parts]
        result = torch.cat(products, dim=1).float()
        if piece.bias is not None:
            result += piece.bias

        def activate(values: torch.Tensor) -> torch.Tensor:
            return gelu(values, approximate="tanh") if matmul.gelu else silu(values)

        if piece.gated:
            gate, up = result.view(len(x), -1, 2, 8).unbind(dim=2)
            result = (activate(gate) * up).flatten(1)
        expected = self._before.to(torch.float32, copy=True)
        own, result = expected[:, matmul.first_column :][:, : matmul.columns], result[:, : matmul.columns]
        own.copy_({"store": result, "add": own + result, "gate": activate(own) * result}[matmul.finish])
        return expected
