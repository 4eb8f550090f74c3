"""Cuts a matrix for one rank, by its inputs. A shard holds exactly the weights of the whole matrix."""

import torch

from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve_kernels.quantized import Fp4Matrix, Matrix, QuantizedMatrix


def can_shard_inputs(matrix: Matrix, scheme: Scheme | None, ranks: int) -> bool:
    """`scheme` is what a plain matrix will be rounded to."""
    inputs = matrix.shape[1]
    if isinstance(matrix, Fp4Matrix):
        return inputs // ranks % matrix.group_size == 0
    if isinstance(matrix, QuantizedMatrix):
        if matrix.order is not None:  # with act-order, a group's inputs lie on all ranks
            return False
        group_size, is_float = matrix.group_size, matrix.is_float
    elif scheme and scheme.is_fp4 and scheme.group_size:
        return inputs // ranks % scheme.group_size == 0
    elif scheme:
        group_size, is_float = scheme.group_size or inputs, scheme.is_fp8
    else:
        return True
    if group_size >= inputs:  # every rank keeps each output's one scale
        return True
    num_groups, rest = divmod(inputs // ranks, group_size)
    # A GPU would take a single FP8 block for a scale per output, and then round the activations to FP8 too.
    return rest == 0 and not (is_float and num_groups == 1)


def shard_inputs(matrix: Matrix, scheme: Scheme | None, own: slice, device: torch.device) -> Matrix:
    """A plain matrix may come back plain, to be rounded later, if that will give the same weights."""
    if not isinstance(matrix, QuantizedMatrix):
        if scheme is None or (scheme.group_size and scheme.group_size < matrix.shape[1]):
            return matrix[:, own]
        matrix = round_to_nearest(matrix.to(device), scheme)  # an output's one scale depends on all its inputs
    return matrix.with_inputs(own)
