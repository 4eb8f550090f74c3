"""`--max-kl`, `--max-size`, `--effort high` and `--threads`."""

import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from specserve import ConfigError, QuantizationError, quantize
from specserve.checkpoint.scheme import Scheme
from specserve.checkpoint.workspace import Workspace
from specserve.cli import app
from specserve.models.checkpoint import Checkpoint
from specserve.quantization.passes import Passes
from specserve.quantization.recipe import Recipe
from specserve.quantization.run import held_out_tokens
from specserve.quantization.texts import TextSource
from specserve_eval.quality import compare_weights
from specserve_quant.bit_widths import KlSearch, Upgrade
from specserve_quant.methods.solver import METHODS, Solver
from specserve_quant.quantizer import Quantizer
from specserve_quant.whole_model import Divergence
from tests.quant.conftest import SHAPE
from tests.support.quizzes import write_rows
from tests.support.tiny_models import edit_tensors, save_tiny_model
from tests.support.variants import TOKENS, logprobs, matrices, quantization_config, weight_bytes


def kl_of(result, source):
    return compare_weights(str(result.path), str(source), held_out_tokens(Checkpoint(str(source)))).kl


def test_max_kl_is_met_with_few_matrices_in_8_bits(variant, original):
    narrow = variant(max_kl=100)
    assert not narrow.matrices_in_8_bits
    limit = narrow.validation_kl / 2
    mixed = variant(max_kl=limit)
    assert limit / 3 < mixed.validation_kl <= limit
    assert narrow.size_bytes < mixed.size_bytes < variant(max_size="1G").size_bytes
    assert kl_of(mixed, original) == pytest.approx(mixed.kl, rel=0.05)
    assert mixed.kl < 0.7 * narrow.kl
    record = json.loads((mixed.path / "specserve_quantization.json").read_text())
    assert (record["matrices_in_8_bits"], record["calibration"]["shape"]) == (mixed.matrices_in_8_bits, [12, 128])
    wide = {name for name, matrix in matrices(mixed.path).items() if matrix.bits == 8}
    assert wide == set(mixed.matrices_in_8_bits) - {"lm_head"}


@pytest.mark.parametrize("share", [0.25, 0.6])
def test_max_size_is_kept_and_transformers_reads_the_mixture(variant, share):
    least, most = (len(weight_bytes(variant(**limit).path)) for limit in ({"max_kl": 100}, {"max_size": "1G"}))
    limit = int(least + share * (most - least)) + 8000  # the headers are overestimated
    result = variant(max_size=limit)
    assert limit - 16000 < len(weight_bytes(result.path)) <= limit
    assert len(quantization_config(result.path)["config_groups"]) == 2
    for kinds in (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")):  # vLLM fuses them
        layers = [{name.split(".")[2] for name in result.matrices_in_8_bits if kind in name} for kind in kinds]
        assert all(own == layers[0] for own in layers)
    model, tokens = AutoModelForCausalLM.from_pretrained(result.path), torch.tensor(TOKENS)
    with torch.no_grad():
        theirs = model(tokens[None]).logits[0, :-1].float().log_softmax(1).gather(1, tokens[1:, None])[:, 0]
    assert (logprobs(result.path) - theirs).abs().mean() < 0.03


def test_sensitivity_finds_the_matrices_that_matter_and_predicts_the_kl(quick, tmp_path, monkeypatch):
    source = save_tiny_model(tmp_path / "in", spread=0.08, tie_word_embeddings=True, **SHAPE)
    edit_tensors(source, lambda tensors: tensors["model.layers.0.mlp.down_proj.weight"].mul_(1e-3))
    runs, run = [], Passes.run

    def spy(passes):
        outcome = run(passes)
        first = passes._first
        measured, _ = Divergence(first.source, passes._texts.calibration).of(first.layer_weights, first.head())
        runs.append((passes._sensitivity.kl_by_matrix(), measured))
        return outcome

    monkeypatch.setattr(Passes, "run", spy)
    result = quantize(source, tmp_path / "out", method="rtn", max_kl=0.002, **quick)
    predicted, measured = runs[-1]
    assert sum(predicted.values()) == pytest.approx(measured, rel=0.4)  # from only 1,536 sampled labels
    assert predicted["model.layers.0.mlp.up_proj"] < 1e-3 * predicted["model.layers.1.mlp.up_proj"]
    assert result.matrices_in_8_bits and not any(".0.mlp" in name for name in result.matrices_in_8_bits)
    assert "lm_head" in quantization_config(result.path)["ignore"]


@pytest.mark.parametrize(("max_kl", "most_passes"), [(0.03, 2), (0.005, 3), (0.002, 3)])
def test_the_search_finds_the_floor_of_8_bits_in_few_passes(max_kl, most_passes):
    ranked = [Upgrade(frozenset([str(number)]), 0.97**number, 1) for number in range(200)]
    total = sum(upgrade.kl for upgrade in ranked)

    def measure(chosen):
        return 0.003 + 0.062 * (1 - sum(upgrade.kl for upgrade in chosen) / total)

    search, found = KlSearch(ranked, 1000, max_kl, measure([])), []
    for chosen in iter(search.next_choice, None):
        found.append(measure(chosen))
        search.note(chosen, found[-1])
    assert len(found) <= most_passes
    assert 0.9 * max_kl < found[-1] <= max_kl or found[-1] == pytest.approx(0.003)


def test_feedback_among_outputs_lowers_their_weighted_error():
    torch.manual_seed(0)
    weight, inputs, gradients = torch.randn(96, 64), torch.randn(500, 64), torch.randn(500, 12) @ torch.randn(12, 96)
    hessian, fisher = inputs.T @ inputs, gradients.T @ gradients + 100 * torch.eye(96)

    def loss(given):
        solver = Solver(weight, hessian.clone(), Scheme(4, 32, False), METHODS["auto"], 0.01)
        errors = solver.solve(given).dequantize() - weight
        return float((fisher @ errors @ hessian * errors).sum())

    assert loss(fisher) < 0.4 * loss(None)
    assert loss(torch.eye(96)) == pytest.approx(loss(None), rel=1e-3)


@pytest.mark.parametrize("method", ["auto", "nvfp4"])
def test_high_effort_loses_less_in_the_same_size_and_format(variant, original, method):
    normal, high = (variant(method=method, effort=effort) for effort in ("normal", "high"))
    assert (high.size_bytes, quantization_config(high.path)) == (normal.size_bytes, quantization_config(normal.path))
    assert kl_of(high, original) == pytest.approx(high.kl, rel=0.05)
    assert high.kl < 0.95 * normal.kl


@pytest.mark.parametrize("entry", ["first-streams", "first-sensitivity", "attempt-0-streams", "attempt-0-kl"])
def test_an_interrupted_search_resumes_to_the_same_bytes(variant, original, quick, tmp_path, monkeypatch, entry):
    settings, save = {"max_kl": 0.003, "effort": "high", "num_samples": 4}, Workspace.save

    def save_and_stop(self, name, *arguments):
        save(self, name, *arguments)
        if name == entry:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Workspace, "save", save_and_stop)
        quantize(original, tmp_path, **quick | settings)
    resumed, whole = quantize(original, tmp_path, **quick | settings), variant(**settings)
    assert weight_bytes(tmp_path) == weight_bytes(whole.path) and replace(resumed, path=whole.path) == whole


def test_the_kl_is_measured_far_from_the_text_that_calibrates(original, tmp_path):
    (path := tmp_path / "articles.txt").write_text("".join(f"{letter * 640}\n" for letter in "ABCDEFGH"))
    checkpoint = Checkpoint(str(original))
    recipe = Recipe(calibration=str(path), num_samples=8, seq_len=64, max_kl=0.1)
    texts = TextSource(recipe, checkpoint).texts(Workspace(tmp_path, QuantizationError))
    calibration, validation = (
        set(checkpoint.tokenizer.decode(one.flatten().tolist())) for one in (texts.calibration, texts.validation)
    )
    assert (len(texts.calibration), len(texts.validation), calibration) == (8, 4, {"A"})
    assert "A" not in validation and len(validation) >= 4


def test_a_kl_that_is_out_of_reach_is_an_error(original, quick, tmp_path):
    with pytest.raises(QuantizationError, match="even the model in 8 bits has a KL of"):
        quantize(original, tmp_path, max_kl=1e-8, method="rtn", **quick)
    assert not (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"max_size": "10k"}, "but 4 bits take"),
        ({"max_kl": 0}, "max_kl must be"),
        ({"max_kl": 0.1, "format": "awq"}, "cannot mix 4 and 8 bits"),
        ({"max_kl": 0.1, "method": "nvfp4"}, "need one of the methods auto"),
        ({"effort": "high", "method": "rtn"}, "effort high needs"),
        ({"method": "mxfp4", "group_size": 16}, "has groups of 32"),
        ({"method": "nvfp4", "symmetric": False}, "always symmetric"),
        ({"method": "nvfp4", "format": "gptq"}, "needs the format compressed-tensors"),
    ],
)
def test_what_cannot_be_done_is_refused_at_once(original, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        quantize(original, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()


def test_a_variant_is_not_chosen_on_the_items_that_judge_it(original, tmp_path):
    path = str(write_rows(tmp_path / "a.jsonl", [{"prompt": "x", "answer": "y"}]))
    flags = ["--max-kl", "0.1", "--calibration", path, "--gate", "quick", "--tasks", path]
    ended = CliRunner().invoke(app, ["quantize", str(original), "--out", str(tmp_path / "out"), *flags])
    assert ended.exit_code == 2 and "both the calibration text and a task" in ended.stderr


def test_threads_hold_for_the_run_alone(original, tmp_path, monkeypatch):
    before, seen = torch.get_num_threads(), []
    monkeypatch.setattr(Quantizer, "divergence", lambda _: seen.append(torch.get_num_threads()) or 0.0)
    quantize(original, tmp_path, method="int8", threads=3)
    assert (seen, torch.get_num_threads()) == ([3], before)
