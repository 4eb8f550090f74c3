from functools import cache

import pytest

from specserve import quantize, sample_text
from tests.support.tiny_models import save_tiny_model

SHAPE = {"hidden_size": 64, "intermediate_size": 192}


@pytest.fixture(scope="session")
def original(tmp_path_factory):
    """A tiny model with widths that groups divide, grouped heads, and a bias on its values."""
    return save_tiny_model(tmp_path_factory.mktemp("original"), "qwen2", spread=0.08, **SHAPE)


@pytest.fixture(scope="session")
def text_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "calibration.txt"
    path.write_text("\n".join(sample_text.read().passages))
    return path


@pytest.fixture(scope="session")
def quick(text_file):
    return {"calibration": text_file, "num_samples": 12, "seq_len": 128, "use_tqdm": False}


@pytest.fixture(scope="session")
def variant(original, quick, tmp_path_factory):
    """Quantizes `original`, once for each choice of settings. Tests must leave the result as it is."""

    @cache
    def make(**settings):
        return quantize(original, tmp_path_factory.mktemp("variant"), **quick | settings)

    return make
