"""How a matmul is cut up. Splits shape the sums, so they follow from the weights alone. The rest is only speed."""

import math
from typing import NamedTuple

import torch

from specserve_kernels.cuda.device import HOPPER, CudaDevice
from specserve_kernels.cuda.packing import FP8_BLOCK, INT4_CHUNK, WIDEST_TILE, DeviceMatrix

MOST_ROWS_SPREAD = 256
_MOST_SPLITS = 4
_MOST_SPLIT_OUTPUTS = 32768
_SHORTEST_SHARE = 512
_SPARE_SHARED_MEMORY = 8192
# The compiler folds a bias into a loop of one trip, so that must not happen to only some of a matrix's tiles.
_LONGEST_SHORT_SUM = 256

# By the most tokens of a launch: rows, outputs, inputs, warps and stages.
# fmt: off
_PLAIN_SHAPES = {
    16: [(16, 32, 256, 4, 4), (16, 32, 256, 2, 6), (16, 64, 256, 4, 4), (16, 64, 128, 4, 4), (16, 64, 128, 4, 8),
         (16, 32, 128, 2, 4)],
    32: [(32, 32, 256, 4, 4), (32, 64, 256, 4, 4), (32, 64, 128, 4, 4)],
    64: [(64, 32, 256, 4, 4), (64, 64, 128, 4, 6), (64, 64, 128, 4, 3), (64, 128, 128, 4, 4), (32, 64, 256, 4, 4)],
    128: [(64, 64, 128, 4, 6), (128, 64, 128, 4, 4), (128, 128, 64, 4, 3), (128, 128, 64, 8, 6), (128, 256, 64, 8, 4)],
    256: [(128, 64, 128, 4, 4), (128, 128, 64, 4, 3), (128, 128, 64, 8, 6), (128, 256, 64, 8, 4), (256, 128, 64, 8, 4),
          (64, 64, 128, 4, 3)],
    512: [(128, 128, 64, 4, 3), (128, 128, 64, 8, 6), (128, 256, 64, 8, 4), (128, 256, 64, 8, 3), (256, 128, 64, 8, 4)],
}
_QUANTIZED_SHAPES = {
    16: [(16, 64, 128, 4, 8), (16, 64, 256, 4, 4), (16, 128, 128, 4, 4), (16, 128, 128, 8, 6), (16, 128, 256, 4, 4),
         (16, 128, 256, 8, 4), (16, 32, 128, 2, 6), (16, 32, 256, 2, 4), (16, 64, 128, 2, 4), (16, 32, 128, 1, 4)],
    32: [(32, 64, 128, 4, 4), (32, 128, 128, 4, 4), (32, 64, 256, 4, 3)],
    64: [(64, 64, 128, 4, 4), (64, 128, 128, 4, 3), (64, 128, 128, 8, 4)],
    128: [(128, 64, 128, 4, 3), (128, 128, 128, 8, 4), (64, 128, 128, 4, 3)],
    256: [(128, 64, 128, 4, 3), (128, 128, 128, 8, 4), (256, 128, 128, 8, 3)],
}
# fmt: on


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    spread: bool = False  # each split has a program of its own
    uses_tma: bool = False


def count_splits(piece: DeviceMatrix) -> int:
    """Dequantizing takes arithmetic, so a matrix with few outputs needs more programs than it has tiles."""
    (outputs, inputs), splits = piece.padded_shape, 1 if piece.format == "plain" else _MOST_SPLITS
    while splits > 1 and (
        splits * outputs > _MOST_SPLIT_OUTPUTS or inputs < splits * _SHORTEST_SHARE or inputs % (splits * 128)
    ):
        splits //= 2
    return splits


def input_steps(piece: DeviceMatrix) -> list[int]:
    """The numbers of inputs that a tile may have, the largest first."""
    if piece.has_nibbles:
        return [INT4_CHUNK]
    if piece.format == "fp8 x fp8":
        return [FP8_BLOCK]
    largest = math.gcd(piece.padded_shape[1] // count_splits(piece), piece.group)
    return [step for step in (256, 128, 64, 32, 16) if largest % step == 0]


def stage_bytes(piece: DeviceMatrix, dtype: torch.dtype, rows: int, outputs: int, inputs: int) -> int:
    weight = 0.5 if piece.has_nibbles else piece.codes.element_size()
    return int(inputs * (outputs * weight + rows * (1 if piece.format == "fp8 x fp8" else dtype.itemsize)))


def default_tile(
    gpu: CudaDevice, piece: DeviceMatrix, dtype: torch.dtype, max_num_tokens: int, matrices: int = 1
) -> Tile:
    """At least so many `matrices` of this shape share the launch."""
    splits = count_splits(piece)
    if dtype == torch.float32:  # no tensor cores, so every multiply-add is an instruction
        return Tile(
            16, 64, next(step for step in input_steps(piece) if step <= 128), 4, 1, splits > 1 and max_num_tokens <= 16
        )
    # Splits, and FP8's partial sums, each take a second set of registers.
    has_room = gpu.has_async_mma and splits == 1 and piece.format != "fp8 x fp8"
    rows = min(
        max_num_tokens,
        256 if has_room and max_num_tokens >= 1024 else 128 if gpu.has_async_mma or piece.format == "plain" else 64,
    )
    spread = splits > 1 and max_num_tokens <= MOST_ROWS_SPREAD
    cover = piece.padded_shape[0] * -(-max_num_tokens // rows) * max(matrices, splits if spread else 1)
    # Narrower than 64, Hopper uses other instructions, and their FP8 sums differ.
    widths: tuple[int, ...] = (64, 32) if piece.format == "plain" else (64,)
    widths = (WIDEST_TILE, *widths) if rows >= 128 else widths
    outputs = next((width for width in widths if cover / width >= 0.7 * gpu.processors), widths[-1])
    is_short = piece.padded_shape[1] <= _LONGEST_SHORT_SUM
    longest, steps = 64 if is_short or rows > 64 else 256 if rows <= 16 else 128, input_steps(piece)
    inputs = next((step for step in steps if step <= longest), steps[-1])
    stages = gpu.stages(4, stage_bytes(piece, dtype, rows, outputs, inputs), _SPARE_SHARED_MEMORY)
    return Tile(rows, outputs, inputs, 8 if rows * outputs >= 128 * 128 else 4, stages, spread)


def candidate_tiles(
    gpu: CudaDevice, piece: DeviceMatrix, dtype: torch.dtype, inputs: int, max_num_tokens: int
) -> list[Tile]:
    """The tiles that are worth timing. The first is the default."""
    tiles, splits = [default_tile(gpu, piece, dtype, max_num_tokens)], count_splits(piece)
    if dtype == torch.float32 or piece.padded_shape[1] <= _LONGEST_SHORT_SUM:
        return tiles
    if piece.format == "plain":
        shapes = _PLAIN_SHAPES[min(max_num_tokens, max(_PLAIN_SHAPES))]
        has_tma = gpu.architecture >= HOPPER and inputs * dtype.itemsize % 16 == 0
        tiles += [Tile(*shape, uses_tma=has_tma) for shape in shapes]
        if max_num_tokens == min(_PLAIN_SHAPES):
            tiles += [Tile(*shape) for shape in shapes]
    else:
        shapes = _QUANTIZED_SHAPES[min(max_num_tokens, max(_QUANTIZED_SHAPES))]
        if gpu.has_async_mma:  # with fewer than four warps it takes the older instructions, and the bits differ
            shapes = [shape for shape in shapes if shape[3] >= 4]
        if splits > 1 and max_num_tokens <= MOST_ROWS_SPREAD:
            tiles += [Tile(*shape, spread=True) for shape in shapes]
        if splits == 1 or max_num_tokens > 64:  # a split sum in one program takes a second set of registers
            tiles += [Tile(*shape) for shape in shapes if splits == 1 or shape[0] <= 128]
    steps = input_steps(piece)
    if piece.has_nibbles and piece.padded_shape[1] // splits % (2 * INT4_CHUNK) == 0:
        steps.append(2 * INT4_CHUNK)

    def fits(tile: Tile) -> bool:
        shared_bytes = tile.stages * stage_bytes(piece, dtype, tile.rows, tile.outputs, tile.inputs)
        is_whole = tile.inputs in steps and piece.padded_shape[0] % tile.outputs == 0
        return is_whole and shared_bytes <= gpu.shared_memory - _SPARE_SHARED_MEMORY

    return list(dict.fromkeys([tiles[0], *filter(fits, tiles)]))


def safe_tile(piece: DeviceMatrix) -> Tile:
    return Tile(16, 64, next((step for step in input_steps(piece) if step <= 64), input_steps(piece)[-1]), 4, 1)
