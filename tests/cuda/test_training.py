"""`train-draft` on a real GPU."""

import pytest

from specserve import train_draft
from tests import ON_GPU
from tests.support.tiny_models import save_tiny_model
from tests.training.conftest import clock, learnable  # noqa: F401  they are fixtures


@pytest.mark.skipif(not ON_GPU, reason="tests/training runs the same code on a CPU")
@pytest.mark.parametrize("kind", ["eagle3", "draft_model"])
@pytest.mark.usefixtures("clock")
def test_a_drafter_learns(request, tmp_path, monkeypatch, kind):
    monkeypatch.setattr("specserve.training.trainer._ADAPTING_RATE", 0.05)  # it starts from random weights
    start = "none" if kind == "eagle3" else save_tiny_model(tmp_path / "start", seed=5, spread=0.06)
    model = request.getfixturevalue("learnable")
    result = train_draft(model, tmp_path / "out", start_from=start, time=70, device="cuda", gpu_memory_utilization=0.04)
    assert result.kind == kind
    assert result.acceptance[0] > result.acceptance_before[0]
