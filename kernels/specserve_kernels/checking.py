"""What the GPU's tuner and the doctor's checks share."""

import torch

DISTINCT_TOKENS = 16  # a larger step repeats these, so one small run tells what every token must give


def token_sources(count: int) -> torch.Tensor:
    """Each run of distinct tokens is shifted by one, so that a token comes to lie in every row of a tile."""
    places = torch.arange(count)
    return (places + places // DISTINCT_TOKENS) % DISTINCT_TOKENS


def relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """The largest difference over the largest expected value. It is infinite if there is a NaN."""
    expected = expected.double()
    difference = (actual.to(expected) - expected).abs().nan_to_num(torch.inf, torch.inf).max()
    return float(difference / expected.abs().max().clamp(min=1e-30))


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
