import json
from types import SimpleNamespace

import pytest

from specserve.engine.engine import Engine
from specserve.training import budget, rounds, run, speedup
from specserve.training.trainer import Trainer
from tests.support.tiny_models import WORDS, save_tiny_model


@pytest.fixture
def clock(monkeypatch):
    """Time passes only by work: a second for each of the trainer's steps, and a tenth for each of the engine's."""
    clock = SimpleNamespace(now=0.0, after_step=lambda: None)
    clock.monotonic = lambda: clock.now
    for module in (budget, rounds, run, speedup):
        monkeypatch.setattr(module, "time", clock)

    def taking(seconds, step):
        def timed(*arguments):
            result = step(*arguments)
            clock.now += seconds
            clock.after_step()
            return result

        return timed

    monkeypatch.setattr(Engine, "step", taking(0.1, Engine.step))
    monkeypatch.setattr(Trainer, "step", taking(1.0, Trainer.step))
    return clock


@pytest.fixture(scope="session")
def learnable(tmp_path_factory):
    """Its layers change its stream gently, as a trained model's do, so a drafter can learn it in a few steps."""
    folder = tmp_path_factory.mktemp("learnable")
    return save_tiny_model(folder, num_hidden_layers=4, spread=0.06, max_position_embeddings=128)


@pytest.fixture(scope="session")
def prompts(tmp_path_factory):
    words, path = WORDS.split(), tmp_path_factory.mktemp("prompts") / "prompts.jsonl"
    path.write_text("".join(json.dumps({"prompt": f"{one} {other}"}) + "\n" for one in words for other in words[:8]))
    return str(path)
