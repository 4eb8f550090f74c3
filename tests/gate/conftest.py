import shutil

import pytest
from typer.testing import CliRunner

from specserve import evaluate, quantize
from specserve.cli import app
from specserve_eval import stage
from tests.support.quizzes import choice_rows, write_rows
from tests.support.tiny_models import edit_tensors, linked_copy, save_tiny_model


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("SPECSERVE_CACHE", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("models") / "base", spread=0.1, intermediate_size=128)


@pytest.fixture(scope="session")
def quiz(base, tmp_path_factory):
    return write_rows(tmp_path_factory.mktemp("tasks") / "quiz.jsonl", choice_rows(base, 400))


@pytest.fixture(scope="session")
def small_gate(quiz):
    """A gate file beside its task, with small guards."""
    path = quiz.with_name("gate.yaml")
    path.write_text("tasks: [quiz.jsonl]\nmargin: 10\nguard-prompts: 6\nlong-document-tokens: 128\n")
    return path


@pytest.fixture(scope="session")
def _int8(base):
    return quantize(base, base.with_name("int8"), method="int8", use_tqdm=False).path


@pytest.fixture
def int8(_int8, tmp_path):
    return shutil.copytree(_int8, tmp_path / "int8")


@pytest.fixture(scope="session")
def _passed(_int8, small_gate, tmp_path_factory):
    folder = shutil.copytree(_int8, tmp_path_factory.mktemp("passed") / "model")
    assert evaluate(folder, gate=small_gate, use_cache=False).verdict == "PASS"
    return folder


@pytest.fixture
def passed(_passed, tmp_path):
    """Moved since its PASS, as a deploy would move it."""
    return shutil.copytree(_passed, tmp_path / "my model")


@pytest.fixture
def damaged(base, tmp_path):
    folder = linked_copy(base, tmp_path / "damaged")
    edit_tensors(folder, lambda tensors: tensors["lm_head.weight"].neg_())
    return folder


@pytest.fixture
def loads(monkeypatch):
    """The models that the gate has loaded, in order."""
    loaded, start = [], stage.start_engine
    monkeypatch.setattr(stage, "start_engine", lambda config: loaded.append(config.model) or start(config))
    return loaded


def flip_a_bit(folder):
    content = bytearray((folder / "model.safetensors").read_bytes())
    content[-9] ^= 1
    (folder / "model.safetensors").write_bytes(content)


def run(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments)])
