"""A verdict is of the bytes that were loaded, and a server loads only those."""

import os
import shutil
from dataclasses import replace

import pytest

from specserve import CheckpointError, evaluate
from specserve.checkpoint.tensors import TensorReader
from specserve.config.engine import EngineConfig
from specserve.startup.start import start_engine
from specserve_eval import build, stage, subject
from specserve_eval.admission import admit
from specserve_eval.record import RECORD_FILE
from tests.gate.conftest import flip_a_bit
from tests.support.servers import running_server
from tests.support.tiny_models import edit_json


def flip_a_bit_unnoticed(folder):
    """The file keeps its size and its date."""
    before = (folder / "model.safetensors").stat()
    flip_a_bit(folder)
    os.utime(folder / "model.safetensors", ns=(before.st_atime_ns, before.st_mtime_ns))


def test_good_weights_put_in_for_the_run_earn_the_bad_ones_no_verdict(damaged, base, small_gate, monkeypatch):
    path, start = damaged / "model.safetensors", stage.start_engine
    bad = path.read_bytes()

    def start_on_good_weights(config):
        shutil.copyfile(base / "model.safetensors", path)
        try:
            return start(config)
        finally:
            path.write_bytes(bad)

    with monkeypatch.context() as patch, pytest.raises(CheckpointError, match=r"model\.safetensors has changed"):
        patch.setattr(stage, "start_engine", start_on_good_weights)
        evaluate(damaged, base, gate=small_gate)
    assert "PASS" not in (damaged / RECORD_FILE).read_text()
    assert evaluate(damaged, base, gate=small_gate).verdict == "FAIL"


@pytest.mark.parametrize(
    ("edit", "name"),
    [
        (flip_a_bit_unnoticed, "model.safetensors"),
        (lambda folder: edit_json(folder / "config.json", rms_norm_eps=1e-3), "config.json"),
        (lambda folder: edit_json(folder / "generation_config.json", eos_token_id=9), "generation_config.json"),
        (lambda folder: edit_json(folder / "tokenizer_config.json", add_bos_token=True), "tokenizer_config.json"),
        (lambda folder: (folder / "chat_template.jinja").write_text("{{ 1 }}"), "chat_template.jinja"),
    ],
)
def test_a_change_between_the_check_and_the_load_is_refused(passed, edit, name):
    config = admit(EngineConfig(str(passed)), None, None).config
    assert start_engine(replace(config))
    edit(passed)
    with pytest.raises(CheckpointError, match=f"{name} has changed"):
        start_engine(config)


def test_a_tensor_that_was_checked_does_not_follow_its_file(int8):
    tensors = TensorReader(int8)
    tensors.digests()
    views = {name: tensors.view(name) for name in tensors}
    copies = {name: view.clone() for name, view in views.items()}
    with (int8 / "model.safetensors").open("r+b") as file:
        file.seek(-64, os.SEEK_END)
        file.write(b"\x55" * 64)
    assert all(views[name].equal(copies[name]) for name in views)


def test_a_restarted_engine_refuses_weights_of_the_same_size_and_date(passed):
    with running_server(passed, "--require-gate") as server:
        flip_a_bit_unnoticed(passed)
        server.engine_process().kill()
        assert server.process.wait(60) == 2
        assert "model.safetensors has changed" in server.log()


def test_responses_are_reused_only_by_the_code_that_computed_them(base, small_gate, loads, monkeypatch, tmp_path):
    files = build.code_files()
    (kernels,) = (path for path in files if path.name == "libspecserve_portable.so")
    assert {"decoder.py", "matmul.py", "lm.py"} <= {path.name for path in files}
    (tmp_path / "changed.so").write_bytes(kernels.read_bytes() + b"\0")
    changed = build.digest_of_code(tmp_path / "changed.so" if path == kernels else path for path in files)

    for _ in range(2):
        evaluate(base, gate=small_gate, max_items=5)
    assert len(loads) == 1
    monkeypatch.setattr(subject, "build_digest", lambda: changed)
    evaluate(base, gate=small_gate, max_items=5)
    assert len(loads) == 2
