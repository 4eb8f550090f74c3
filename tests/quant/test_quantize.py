"""What `quantize` writes, and how it treats its output folder."""

import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from specserve import LLM, CheckpointError, ConfigError, QuantizationError, quantize
from specserve.checkpoint import writing
from specserve.checkpoint.workspace import Workspace, open_workspace
from specserve.cli import app
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.run import held_out_tokens
from specserve_eval.quality import compare_weights
from specserve_kernels.quantized import QuantizedMatrix
from specserve_quant.quantizer import Quantizer
from tests.quant.conftest import SHAPE
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy, save_tiny_model
from tests.support.variants import EACH_KIND, TOKENS, logprobs, matrices, quantization_config, weight_bytes

_KILLED_AFTER_A_LAYER = """
import os, signal, sys
from specserve.cli import main
from specserve.checkpoint.workspace import Workspace
save = Workspace.save
def save_and_die(self, name, *arguments):
    save(self, name, *arguments)
    if name == "layer-1":
        os.kill(os.getpid(), signal.SIGKILL)
Workspace.save = save_and_die
main()
"""


def interrupted(monkeypatch, step, *arguments, **settings):
    def interrupt(*_):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, step, interrupt)
        quantize(*arguments, **settings)


@EACH_KIND
def test_the_engine_serves_what_was_written(variant, original, settings):
    result, method = variant(**settings), settings.get("method", "auto")
    bits = {"none": None, "int8": 8, "fp8": 8}.get(method, 4)
    assert {m.bits if isinstance(m, QuantizedMatrix) else None for m in matrices(result.path).values()} == {bits}
    gap = (logprobs(result.path) - logprobs(original)).abs().mean()
    assert 0 < gap < (0.03 if method == "int8" else 0.25)
    assert (result.kl == 0) == (method == "none")
    assert result.kl < (0.03 if bits == 4 else 0.003)


@pytest.mark.parametrize("method", ["auto", "awq", "nvfp4", "mxfp4"])
@pytest.mark.parametrize(
    ("family", "shape"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True}),
        ("mistral", {"sliding_window": 20, "num_key_value_heads": 1}),
        ("qwen3", {"head_dim": 32, "dtype": torch.float16}),
    ],
)
def test_the_stored_model_is_the_one_that_was_measured(tmp_path, quick, method, family, shape):
    """A scale that is folded wrongly shows here, since the measurement runs without folding."""
    source = save_tiny_model(tmp_path / "in", family, spread=0.1, **SHAPE | shape)
    result = quantize(source, tmp_path / "out", method=method, **quick)
    measured = compare_weights(str(result.path), str(source), held_out_tokens(Checkpoint(str(source))))
    assert measured.kl == pytest.approx(result.kl, rel=0.05)
    assert ("lm_head.weight" in load_file(result.path / "model.safetensors")) != shape.get("tie_word_embeddings", False)


def test_calibrated_methods_beat_plain_rounding_on_a_real_model(smol_135m, tmp_path, text_file, monkeypatch):
    monkeypatch.setattr(Quantizer, "divergence", lambda *_: 0.0)  # the head takes longer than the two layers
    shallow = linked_copy(smol_135m, tmp_path / "shallow")
    kept = ("model.layers.0.", "model.layers.1.", "model.norm", "model.embed")
    edit_tensors(shallow, lambda tensors: [tensors.pop(name) for name in list(tensors) if not name.startswith(kept)])
    edit_json(shallow / "config.json", num_hidden_layers=2)
    error = {
        method: quantize(shallow, tmp_path / method, method=method, calibration=text_file, seq_len=128).layer_errors[-1]
        for method in ("rtn", "awq", "gptq", "auto")
    }
    assert max(error["awq"], error["gptq"]) < 0.85 * error["rtn"]
    assert error["auto"] < min(error["awq"], error["gptq"])
    assert quantization_config(tmp_path / "awq")["group_size"] == 64


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"method": "rtn", "symmetric": True},
        {"method": "int8"},
        {"method": "int8", "symmetric": False, "group_size": 32},
        {"method": "fp8"},
        {"method": "nvfp4"},
        {"method": "mxfp4"},
        {"method": "awq", "kv_cache_dtype": "fp8"},
        {"method": "none", "kv_cache_dtype": "fp8"},
    ],
    ids=str,
)
def test_transformers_loads_compressed_tensors_and_agrees(variant, settings):
    folder, tokens = variant(**settings).path, torch.tensor(TOKENS)
    model, report = AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    with torch.no_grad():
        theirs = -torch.nn.functional.cross_entropy(
            model(tokens[None]).logits[0, :-1].float(), tokens[1:], reduction="none"
        )
    assert (logprobs(folder) - theirs).abs().mean() < (0.05 if "kv_cache_dtype" in settings else 0.03)


def test_default_formats_are_those_that_vllm_reads(variant):
    assert quantization_config(variant(method="awq").path)["quant_method"] == "awq"
    for settings in ({}, {"method": "gptq"}, {"method": "int8"}, {"method": "awq", "kv_cache_dtype": "fp8"}):
        assert quantization_config(variant(**settings).path)["quant_method"] == "compressed-tensors"
    gptq = quantization_config(variant(method="gptq", format="gptq").path)
    assert (gptq["sym"], gptq["desc_act"]) == (True, False)


def test_the_folder_is_complete_and_records_its_making(variant, original):
    result = variant()
    names = {path.name for path in result.path.iterdir()}
    assert names == {path.name for path in original.iterdir()} | {"specserve_quantization.json"}
    assert len({path.stat().st_mode for path in result.path.iterdir()}) == 1
    record = json.loads((result.path / "specserve_quantization.json").read_text())
    assert (record["version"], record["source"]["model"], record["kl"]) == (1, str(original), result.kl)
    assert (record["recipe"]["group_size"], record["calibration"]["shape"]) == (64, [12, 128])
    assert [layer["error"] for layer in record["layers"]] == result.layer_errors


def test_rope_settings_are_also_spelled_for_older_runtimes(tmp_path):
    rope = {"rope_type": "linear", "factor": 4.0, "rope_theta": 777.0}
    source = save_tiny_model(tmp_path / "in", spread=0.08, rope_parameters=rope, **SHAPE)
    out = quantize(source, tmp_path / "out", method="int8").path
    config = json.loads((out / "config.json").read_text())
    assert (config["rope_theta"], config["rope_scaling"]) == (777, {"rope_type": "linear", "factor": 4})
    assert (logprobs(out) - logprobs(source)).abs().mean() < 0.03


def test_a_large_result_is_sharded(variant, original, tmp_path, monkeypatch):
    whole = variant(method="int8").path
    monkeypatch.setattr(writing, "SHARD_BYTES", 60_000)
    quantize(original, tmp_path, method="int8")
    assert len(list(tmp_path.glob("model-*.safetensors"))) > 2
    assert torch.equal(logprobs(tmp_path), logprobs(whole))


def test_a_killed_run_resumes_to_the_same_bytes(original, tmp_path):
    out = tmp_path / "out"
    arguments = ["quantize", str(original), "--out", str(out), "--num-samples", "4", "--seq-len", "128"]
    assert subprocess.run([sys.executable, "-c", _KILLED_AFTER_A_LAYER, *arguments]).returncode == -9
    assert [path.name for path in out.iterdir()] == [".unfinished"]
    with pytest.raises(CheckpointError, match="unfinished quantization"):
        LLM(str(out))
    with pytest.raises(QuantizationError, match="unfinished run that differs in method"):
        quantize(original, out, method="gptq", num_samples=4, seq_len=128)

    resumed = CliRunner().invoke(app, arguments)
    assert resumed.exit_code == 0, resumed.output
    assert "Layer 2/2" in resumed.output and "Layer 1/2" not in resumed.output and "is writing" not in resumed.output
    assert "Size: " in resumed.output and "KL from the original: " in resumed.output
    assert weight_bytes(out) == weight_bytes(quantize(original, tmp_path / "whole", num_samples=4, seq_len=128).path)


def test_nothing_is_overwritten_unasked(original, tmp_path, monkeypatch):
    quantize(original, tmp_path, method="rtn", format="gptq")
    (tmp_path / "notes.md").write_text("mine")
    before = weight_bytes(tmp_path)
    with pytest.raises(QuantizationError, match="--overwrite"):
        quantize(original, tmp_path, method="int8")
    interrupted(monkeypatch, "publish", original, tmp_path, method="int8", overwrite=True)
    with pytest.raises(QuantizationError, match="--overwrite"):
        quantize(original, tmp_path, method="int8")
    assert weight_bytes(tmp_path) == before and LLM(str(tmp_path), quantization="gptq")

    quantize(original, tmp_path, method="int8", overwrite=True)
    assert LLM(str(tmp_path), quantization="int8") and not (tmp_path / "quantize_config.json").exists()
    assert (tmp_path / "notes.md").read_text() == "mine"
    with pytest.raises(ConfigError, match="the model's own folder"):
        quantize(original, original, overwrite=True)


def test_a_run_that_ends_while_it_publishes_is_finished_by_the_next(variant, original, tmp_path, monkeypatch):
    interrupted(monkeypatch, "publish", original, tmp_path, method="int8")
    (tmp_path / ".unfinished/checkpoint/model.safetensors").rename(tmp_path / "model.safetensors")
    assert weight_bytes(quantize(original, tmp_path, method="int8").path) == weight_bytes(variant(method="int8").path)


def test_two_runs_cannot_share_a_folder(original, tmp_path):
    with (
        open_workspace(tmp_path, {}, False, QuantizationError),
        pytest.raises(QuantizationError, match="another process"),
    ):
        quantize(original, tmp_path, method="int8", overwrite=True)


def test_an_out_that_is_a_file_is_left_alone(original, tmp_path):
    (tmp_path / "file").write_text("mine")
    with pytest.raises(QuantizationError, match="cannot write to"):
        quantize(original, tmp_path / "file", method="int8", overwrite=True)
    assert (tmp_path / "file").read_text() == "mine"


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda tensors: tensors.pop("model.layers.1.mlp.up_proj.weight"), r"lacks the tensor model.layers.1.mlp.up"),
        (lambda tensors: tensors["model.layers.1.mlp.up_proj.weight"][0].fill_(torch.nan), r"up_proj.*not finite"),
        (lambda tensors: tensors.update(extra=torch.ones(1)), "such as extra"),
    ],
)
def test_a_damaged_model_is_refused_before_anything_is_written(original, tmp_path, edit, message):
    edit_tensors(linked_copy(original, tmp_path / "in"), edit)
    with pytest.raises(CheckpointError, match=message):
        quantize(tmp_path / "in", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_quantized_model_is_not_quantized_again(variant, tmp_path):
    with pytest.raises(ConfigError, match="quantized already"):
        quantize(variant().path, tmp_path)


def test_a_singular_hessian_raises_the_damping(original, quick, tmp_path, capsys):
    result = quantize(original, tmp_path, **quick | {"num_samples": 1, "seq_len": 8, "damping": 0, "use_tqdm": True})
    assert "damping raised to" in capsys.readouterr().err
    assert logprobs(result.path).isfinite().all()
