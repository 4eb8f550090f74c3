"""The scales of an FP8 KV cache, under the names that the various tools give them."""

import torch

from specserve.checkpoint.formats.base import read_scales
from specserve.checkpoint.tensors import TensorReader

_FOR_FP8_ARITHMETIC = ("q_scale", "q_proj.q_scale", "prob_scale", "k_zero_point", "v_zero_point", "q_zero_point")


def read_kv_scales(tensors: TensorReader, attention: str, heads: int) -> torch.Tensor | None:
    """[2, heads] for an e4m3 cache, keys first, or None if the layer has none. One that is missing alone is 1."""
    tensors.unread.difference_update(f"{attention}.{name}" for name in _FOR_FP8_ARITHMETIC)
    scales, found = torch.ones(2, heads), False
    for row, kind in zip(scales, "kv", strict=True):
        for suffix in ("kv_scale", f"{kind}_proj.{kind}_scale", f"{kind}_scale"):
            if (name := f"{attention}.{suffix}") in tensors:
                is_one = tensors.view(name).numel() == 1
                row[:] = read_scales(tensors, name, 1 if is_one else heads, 1, 1).flatten()
                if row.min() <= 0:
                    raise tensors.fault(name, "must be positive")
                found = True
    return scales if found else None
