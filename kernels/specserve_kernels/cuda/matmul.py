"""One launch of the matmul kernel."""

from typing import NamedTuple

import torch
import triton
from triton.tools.tensor_descriptor import TensorDescriptor

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.device_code import matmul as matmul_code
from specserve_kernels.cuda.packing import LOW_NIBBLES, DeviceMatrix
from specserve_kernels.cuda.tiles import MOST_ROWS_SPREAD, Tile, count_splits

# Of weights, before the inputs are there. It is what the memory delivers in the few microseconds between two matmuls.
_PREFETCHED_BYTES = 12 << 20
_MOST_ROWS_PREFETCHING = 64  # beyond that, a matmul does not wait for its weights


class Matmul(NamedTuple):
    """All that shapes the kernel, except for its tile."""

    piece: DeviceMatrix
    inputs: int
    dtype: torch.dtype
    out_width: int
    out_dtype: torch.dtype
    finish: str  # "store", "add", or "gate", which multiplies by the activation of what is there
    first_column: int
    gelu: bool

    @property
    def columns(self) -> int:
        return self.piece.rows // (1 + self.piece.gated)

    def launch(
        self,
        gpu: CudaDevice,
        tile: Tile,
        index: torch.Tensor,
        max_num_tokens: int,
        x: torch.Tensor,
        row_scales: torch.Tensor | None,
        out: torch.Tensor,
    ) -> None:
        piece, splits = self.piece, count_splits(self.piece)
        outputs, stored_inputs = piece.padded_shape
        partials = counters = x_tiles = code_tiles = None
        if tile.spread:
            partials = gpu.scratch("matmul", MOST_ROWS_SPREAD * splits * outputs, torch.float32)
            counters = gpu.scratch("counters", MOST_ROWS_SPREAD * outputs // 16**2, torch.int32)
        if tile.uses_tma:
            shape = [x.numel() // self.inputs, self.inputs]
            x_tiles = TensorDescriptor(x, shape, [self.inputs, 1], [tile.rows, tile.inputs])
            code_tiles = TensorDescriptor.from_tensor(piece.codes, [tile.outputs, tile.inputs])
        gpu.launch(
            matmul_code.matmul,
            (triton.cdiv(max_num_tokens, tile.rows), outputs // tile.outputs, splits if tile.spread else 1),
            *(index, x, row_scales, piece.codes, piece.groups, piece.output_scales, piece.bias),
            *(out, partials, counters, x_tiles, code_tiles, LOW_NIBBLES),
            FORMAT=piece.format,
            N=outputs,
            K=self.inputs,
            STORED_K=stored_inputs,
            SPLITS=splits,
            GROUP=piece.group,
            NATIVE_FP8=gpu.has_fp8,
            GATED=piece.gated,
            FINISH=self.finish,
            FIRST_COLUMN=self.first_column,
            COLUMNS=self.columns,
            WIDTH=self.out_width,
            GELU=self.gelu,
            BLOCK_M=tile.rows,
            BLOCK_N=tile.outputs,
            BLOCK_K=tile.inputs,
            PREFETCH=self._prefetched_inputs(tile),
            num_warps=tile.warps,
            num_stages=tile.stages,
        )

    def _prefetched_inputs(self, tile: Tile) -> int:
        """Of each program's share."""
        if tile.rows > _MOST_ROWS_PREFETCHING or self.dtype == torch.float32:
            return 0
        share = self.piece.padded_shape[1] // (count_splits(self.piece) if tile.spread else 1)
        return min(share, share * _PREFETCHED_BYTES // self.piece.codes.nbytes) // 128 * 128
