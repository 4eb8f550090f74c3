"""Rotary position embeddings, with the scaling that a checkpoint states."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

ROPE_TYPES = ("default", "linear", "dynamic", "llama3", "yarn")


@dataclass(frozen=True, eq=False)
class RopeSpec:
    frequencies: torch.Tensor  # one for each pair of dimensions that is rotated
    amplitude: float
    max_positions: int
    distance: int | None = None  # between the two dimensions of a pair, unless they are the halves of those rotated
    longer: "RopeSpec | None" = None  # that takes its place, at all positions, if a longer context is asked for
    is_longer: bool = False

    def table(self, positions: int) -> torch.Tensor:
        """[positions, rotated dimensions]: cosines, then sines."""
        # Angles are rounded to FP32, as they were in training. The rest is in FP64, so that no entry depends
        # on the table's length through which elements happen to be vectorized.
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), self.frequencies).double().numpy()
        # Not torch's cos and sin. They run on MKL, whose first call in a process now and then gives one thread a
        # less accurate kernel (pytorch/pytorch#188792). Every reply of that process would differ from other processes'.
        waves = [(wave(angles) * self.amplitude).astype(np.float32) for wave in (np.cos, np.sin)]
        return torch.from_numpy(np.concatenate(waves, axis=1))


NO_ROPE = RopeSpec(torch.zeros(1), 1.0, 0)  # for a layer: it turns one pair by 0, which changes no bit


def read_rope(
    config: Any,
    head_dim: int,
    layer_type: str | None = None,
    can_be_partial: bool = False,
    further_types: tuple[str, ...] = (),
) -> RopeSpec:
    """`can_be_partial` says whether the family's own code can rotate only the first dimensions of a head.

    `further_types` are those of "longrope" and "proportional" that the family takes beside `ROPE_TYPES`.
    """
    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type")
    if kind not in (supported := ROPE_TYPES + further_types):
        raise ValueError(f"the rope type {kind!r} is not supported; supported: {', '.join(supported)}")
    share = parameters.get("partial_rotary_factor") or 1
    if share != 1 and not (can_be_partial or kind == "proportional"):
        raise ValueError("partial_rotary_factor is not supported")
    if head_dim % 2:
        raise ValueError(f"head_dim must be even, got {head_dim}")
    rotated = int(head_dim * share)
    if rotated % 2 or not 0 < rotated <= head_dim:
        raise ValueError(f"partial_rotary_factor {share} must leave an even number of the {head_dim} dimensions")

    positions = config.max_position_embeddings
    if kind == "default":
        return RopeSpec(1 / parameters["rope_theta"] ** (torch.arange(0, rotated, 2) / rotated), 1.0, positions)
    if kind == "longrope":
        return _long_rope(config, parameters["original_max_position_embeddings"])
    # Dynamic scaling is not extended: past the trained length it re-rotates the whole past at every token,
    # so a cached key would depend on how the prompt was chunked.
    if kind == "linear":
        positions = int(positions * parameters["factor"])
    elif kind == "yarn" and parameters.get("factor"):
        positions = max(positions, int(parameters["original_max_position_embeddings"] * parameters["factor"]))
    frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
    if kind == "proportional":  # it pairs the two halves of a whole head, and gives the last pairs the frequency 0
        return RopeSpec(frequencies[: rotated // 2].float(), amplitude, positions, head_dim // 2)
    return RopeSpec(frequencies.float(), amplitude, positions)


def _long_rope(config: Any, short_length: int) -> RopeSpec:
    """transformers turns to the long factors, for the whole past too, once a sequence outgrows `short_length`.

    A cached key would then depend on how the prompt was chunked. So one engine uses only one set of factors.
    """
    length = config.max_position_embeddings
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["longrope"](config, seq_len=length)
    longer = RopeSpec(frequencies, amplitude, length, is_longer=True)
    frequencies, amplitude = ROPE_INIT_FUNCTIONS["longrope"](config)
    return RopeSpec(frequencies, amplitude, min(length, short_length), longer=longer if length > short_length else None)
