"""How a matmul is cut up. Splits shape the sums, so they follow from the weights alone. The rest is only speed."""

import math
from typing import NamedTuple

import torch

from specserve_kernels.cuda.device import CudaDevice
from specserve_kernels.cuda.packing import FP8_BLOCK, WIDEST_TILE, DeviceMatrix

MOST_ROWS_SPREAD = 256
_MOST_SPLITS = 4
_MOST_SPLIT_OUTPUTS = 32768
_SHORTEST_SHARE = 512


class Tile(NamedTuple):
    rows: int
    outputs: int
    inputs: int
    warps: int
    stages: int
    spread: bool  # each split has a program of its own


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
    if piece.format == "int4":
        return [4 * piece.codes.shape[2]]
    if piece.format == "fp8 x fp8":
        return [FP8_BLOCK]
    largest = math.gcd(piece.padded_shape[1] // count_splits(piece), piece.group)
    return [step for step in (256, 128, 64, 32, 16) if largest % step == 0]


def stage_bytes(piece: DeviceMatrix, dtype: torch.dtype, rows: int, outputs: int, inputs: int) -> int:
    weight = 0.5 if piece.format == "int4" else piece.codes.element_size()
    return int(inputs * (outputs * weight + rows * (1 if piece.format == "fp8 x fp8" else dtype.itemsize)))


def choose_tile(
    gpu: CudaDevice, piece: DeviceMatrix, dtype: torch.dtype, max_num_tokens: int, matrices: int = 1
) -> Tile:
    """At least so many `matrices` of this shape share the launch."""
    splits, is_hopper = count_splits(piece), gpu.architecture >= 90
    if dtype == torch.float32:  # no tensor cores, so every multiply-add is an instruction
        return Tile(
            16, 64, next(step for step in input_steps(piece) if step <= 128), 4, 1, splits > 1 and max_num_tokens <= 16
        )
    # Splits, and FP8's partial sums, each take a second set of registers.
    has_room = is_hopper and splits == 1 and piece.format != "fp8 x fp8"
    rows = min(
        max_num_tokens,
        256 if has_room and max_num_tokens >= 1024 else 128 if is_hopper or piece.format == "plain" else 64,
    )
    spread = splits > 1 and max_num_tokens <= MOST_ROWS_SPREAD
    cover = piece.padded_shape[0] * -(-max_num_tokens // rows) * max(matrices, splits if spread else 1)
    # Narrower than 64, Hopper uses other instructions, and their FP8 sums differ.
    widths: tuple[int, ...] = (64, 32) if piece.format == "plain" else (64,)
    widths = (WIDEST_TILE, *widths) if rows >= 128 else widths
    outputs = next((width for width in widths if cover / width >= 0.7 * gpu.processors), widths[-1])
    # The compiler folds a bias into a loop of one trip, so that must not happen to only some of a matrix's tiles.
    is_short = piece.padded_shape[1] <= 256
    longest, steps = 64 if is_short or rows > 64 else 256 if rows <= 16 else 128, input_steps(piece)
    inputs = next((step for step in steps if step <= longest), steps[-1])
    stages = gpu.stages(4, stage_bytes(piece, dtype, rows, outputs, inputs), 8192)
    return Tile(rows, outputs, inputs, 8 if rows * outputs >= 128 * 128 else 4, stages, spread)
