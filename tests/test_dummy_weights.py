"""Timing a model from its config alone."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

from specserve import LLM, CheckpointError, SamplingParams
from specserve.bench import memory_table, step_table
from specserve.checkpoint.dummy import RandomMatrices
from specserve.cli import app
from specserve.config.engine import EngineConfig
from specserve.models.checkpoint import Checkpoint
from specserve.models.families import read_model_config
from specserve.models.precision import Precision
from specserve.startup.model_plan import ModelPlan
from specserve_kernels.cpu.backend import CpuBackend
from specserve_kernels.quantized import Fp4Matrix, QuantizedMatrix
from tests.support.engines import HI, Rig
from tests.support.families import save_family
from tests.support.servers import MODEL_NAME, running_server
from tests.support.tiny_models import edit_json
from tests.support.variants import logprobs


@pytest.fixture
def shape(tiny, tmp_path):
    shutil.copy(Path(tiny) / "config.json", tmp_path)
    edit_json(tmp_path / "config.json", max_position_embeddings=4096)
    return str(tmp_path)


def test_a_config_is_enough_and_gives_the_same_weights_each_time(shape):
    params = SamplingParams(temperature=0, ignore_eos=True)
    first, again = (LLM(shape, load_format="dummy").generate("héllo", params)[0] for _ in range(2))
    assert len(first.prompt_token_ids) == len("héllo".encode())
    assert first.outputs == again.outputs
    assert len(set(first.outputs[0].token_ids)) > 1
    with pytest.raises(CheckpointError, match="has no tokenizer"):
        LLM(shape)


def test_it_serves_with_a_warning(shape):
    with running_server(shape, "--load-format", "dummy") as server:
        assert (
            server.client.chat.completions.create(model=MODEL_NAME, messages=HI, max_tokens=3).usage.prompt_tokens == 4
        )
        assert "The weights are random" in server.log()


def packed_as(layout, **weights):
    group = {"targets": ["Linear"], "weights": {"num_bits": 4} | weights}
    ignore = ["lm_head", "re:.*k_proj$"]
    return {"quant_method": "compressed-tensors", "format": layout, "config_groups": {"a": group}, "ignore": ignore}


# The config, and then the kinds of the keys' matrix, of the down projection and of the head.
QUANTIZED = {
    "awq": ({"quant_method": "awq", "group_size": 32, "modules_to_not_convert": ["k_proj"]}, "plain int4 plain"),
    "gptq": (
        {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True, "lm_head": True}
        | {"dynamic": {"-:.*down_proj": {}}},
        "int8-shuffled plain int8-shuffled",
    ),
    "fp8": ({"quant_method": "fp8", "weight_block_size": [32, 32]}, "fp8 fp8 plain"),
    "mxfp4": (packed_as("mxfp4-pack-quantized", type="float", group_size=32), "plain fp4/32 plain"),
    "modelopt": (
        {"quant_algo": "NVFP4", "ignore": ["model.language_model.layers.0.self_attn*"]},
        "plain fp4/16 fp4/16",
    ),
    "modelopt-mixed": (
        {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION"}
        | {"quantized_layers": {"model.layers.0.mlp": {"quant_algo": "FP8"}, "lm_head": {"quant_algo": "W4A16_NVFP4"}}},
        "plain fp8 fp4/16",
    ),
}


def kind_of(matrix):
    if isinstance(matrix, Fp4Matrix):
        return f"fp4/{matrix.group_size}"
    if isinstance(matrix, QuantizedMatrix):
        return f"{'fp' if matrix.is_float else 'int'}{matrix.bits}{'' if matrix.order is None else '-shuffled'}"
    return "plain"


@pytest.mark.parametrize(("config", "kinds"), QUANTIZED.values(), ids=QUANTIZED)
def test_a_quantized_config_gives_weights_in_its_format(shape, monkeypatch, config, kinds):
    sizes = {"hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 1, "tie_word_embeddings": False}
    edit_json(Path(shape) / "config.json", quantization_config=config, **sizes)
    matrices, read = {}, RandomMatrices.matrix
    monkeypatch.setattr(RandomMatrices, "matrix", lambda *given: matrices.setdefault(given[2], read(*given)))
    assert logprobs(shape, load_format="dummy").min() > -15
    names = "model.layers.0.self_attn.k_proj", "model.layers.0.mlp.down_proj", "lm_head"
    assert " ".join(kind_of(matrices[name]) for name in names) == kinds

    checkpoint, precision = Checkpoint(shape, is_dummy=True), Precision(torch.bfloat16)
    loaded = checkpoint.load_weights(CpuBackend(1), precision)
    assert checkpoint.weight_bytes(precision) == pytest.approx(loaded.nbytes, rel=0.05)


def test_a_config_lists_modules_by_its_own_familys_names(tmp_path):
    layers = {"model.layers.0.block_sparse_moe.experts": {"quant_algo": "NVFP4"}}
    stated = {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers}
    edit_json(save_family(tmp_path, "mixtral") / "config.json", quantization_config=stated)
    plan = ModelPlan.for_target(EngineConfig(str(tmp_path), load_format="dummy"))
    first, second = plan.load(CpuBackend(1)).decoder.layers
    assert first.mlp.gate_up.nbytes < second.mlp.gate_up.nbytes / 2
    assert any("nvfp4" in check.name for check in plan.shapes.expert_checks())


@pytest.mark.parametrize("rate", [0, 0.3, 0.8, 1])
def test_synthetic_acceptance_holds_whatever_the_drafter_guesses(shape, rate):
    rig = Rig(shape, load_format="dummy", spec_method="draft_model", spec_model=shape, spec_tokens=1)
    rig.engine.runner.impose_acceptance(rate)
    rig.one([5], max_tokens=1500, ignore_eos=True)
    assert rig.stats().accepted_tokens / rig.stats().draft_tokens == pytest.approx(rate, abs=0.04 * (0 < rate < 1))


def test_only_bench_offers_it_and_says_so_and_the_gate_judges_no_random_weights(shape):
    def run(command, *flags):
        return CliRunner().invoke(app, [command, shape, "--load-format", "dummy", *flags])

    report = run("bench", "--workload", "chat", "--max-tokens", "4", "--synthetic-acceptance", "0.8", "--json")
    assert json.loads(report.stdout)["target"].endswith("random weights, synthetic acceptance 0.8")
    assert "from 0 to 1" in run("bench", "--synthetic-acceptance", "nan").stderr
    assert "No such option" in run("serve", "--synthetic-acceptance", "0.8").stderr
    assert "random weights" in run("serve", "--require-gate").stderr


@pytest.mark.slow
def test_the_step_table_has_every_figure(shape, tiny_heads, capsys, monkeypatch):
    monkeypatch.setattr(step_table, "CONTEXT", 40)
    monkeypatch.setattr(step_table, "_REPLY", 8)
    monkeypatch.setattr(step_table, "_typical", lambda measure: measure())
    step_table.main([shape, shape, tiny_heads[0], "--mixture", shape])
    heading, *lines = capsys.readouterr().out.splitlines()
    assert "random weights" in heading
    assert len(lines) == 12 + 15
    assert all(float(line.split()[-1]) > 0 for line in lines)


@pytest.mark.parametrize(
    ("name", "billions"),
    [("llama-3.1-8b", 8.03), ("llama-3.2-1b", 1.24), ("llama-3.1-70b", 70.55), ("qwen3-30b-a3b", 30.52)],
)
def test_the_bundled_shapes_have_their_models_sizes(name, billions):
    shape = read_model_config(Path(__file__).parents[1] / "configs" / "shapes" / name)
    assert round((shape.layer_parameters + shape.vocab_parameters) / 1e9, 2) == billions


def test_the_memory_plan_of_a_70b_model(capsys):
    memory_table.main([str(Path(__file__).parents[1] / "configs" / "shapes" / "llama-3.1-70b")])
    assert "| 16-bit | 1 | 131.4 | 320 | does not fit |\n| 16-bit | 2 | 65.7 | 160 | " in capsys.readouterr().out
