"""The table of rotary embeddings."""

import math

import torch

from specserve.models.rope import RopeSpec


def test_the_table_is_correctly_rounded_even_when_mkl_is_not(monkeypatch):
    """MKL's fault is a rare race in a process's first call, so it is planted here."""
    monkeypatch.setattr(torch, "cos", lambda angles: angles.cos() * (1 + 2**-26))
    monkeypatch.setattr(torch, "sin", lambda angles: angles.sin() * (1 + 2**-26))
    frequencies = 1 / 130_000 ** (torch.arange(0, 16, 2) / 16)
    angles = torch.outer(torch.arange(500.0), frequencies).tolist()
    expected = [[1.25 * wave(angle) for wave in (math.cos, math.sin) for angle in row] for row in angles]
    assert torch.equal(RopeSpec(frequencies, 1.25, 500).table(500), torch.tensor(expected))
