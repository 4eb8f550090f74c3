"""Logprobs against transformers in FP32."""

import random
from importlib import resources

import pytest
import torch
import yaml
from safetensors.torch import load_file

from specserve import LLM
from specserve_eval.agreement import logprob_gaps
from tests.support.tiny_models import edit_json, edit_tensors, save_tiny_model

LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 256}
ROPES = {
    "default": {},
    "linear": {"factor": 4.0},
    "dynamic": {"factor": 2.0},
    "llama3": LLAMA3,
    "yarn": {"factor": 8.0, "original_max_position_embeddings": 256},
}


def gaps(folder, length=200, **settings):
    rng = random.Random(0)
    return logprob_gaps(LLM(str(folder), **settings), str(folder), [rng.randrange(290) for _ in range(length)])


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"num_key_value_heads": 4}),
        ("llama", {"tie_word_embeddings": True, "head_dim": 24}),
        ("llama", {"attention_bias": True, "mlp_bias": True}),
        ("mistral", {"sliding_window": None, "head_dim": 32}),
        ("mistral", {"sliding_window": 37}),
        ("qwen2", {"sliding_window": 9, "use_sliding_window": False}),
        ("qwen2", {"sliding_window": 21, "use_sliding_window": True, "max_window_layers": 1}),
        ("qwen3", {"head_dim": 32, "tie_word_embeddings": True}),
        ("qwen3", {"head_dim": 8, "attention_bias": True, "num_key_value_heads": 1}),
    ],
)
def test_architectures(tmp_path, family, settings):
    save_tiny_model(tmp_path, family, **settings)
    assert gaps(tmp_path, dtype="float32").max() < 1e-3
    assert gaps(tmp_path).mean() < 0.05


@pytest.mark.parametrize("spelling", ["rope_parameters", "rope_scaling"])
@pytest.mark.parametrize("kind", ROPES)
def test_rope_types_at_2000_tokens(tmp_path, kind, spelling):
    rope = {"rope_type": kind, "rope_theta": 777.0, **ROPES[kind]}
    save_tiny_model(tmp_path, dtype=torch.float32, max_position_embeddings=2048, rope_parameters=dict(rope))
    if spelling == "rope_scaling":
        scaling = None if kind == "default" else {"type": kind, **ROPES[kind]}
        edit_json(tmp_path / "config.json", drop=["rope_parameters"], rope_theta=777.0, rope_scaling=scaling)
    assert gaps(tmp_path, 2000).max() < 2e-3


@pytest.mark.parametrize("family", ["mistral", "qwen2", "qwen3"])
def test_yarn_in_the_other_families(tmp_path, family):
    rope = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0, "original_max_position_embeddings": 512}
    save_tiny_model(tmp_path, family, torch.float32, rope_parameters=rope)
    assert gaps(tmp_path, 700).max() < 2e-3  # past max_position_embeddings, which YaRN extends


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
def test_sharded_checkpoints_of_each_type(tmp_path, dtype):
    save_tiny_model(tmp_path, dtype=dtype, shard_size="40KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert gaps(tmp_path).mean() < {torch.bfloat16: 0.05, torch.float16: 0.005, torch.float32: 1e-4}[dtype]


def test_pickled_weights(tmp_path):
    path = save_tiny_model(tmp_path, dtype=torch.float32) / "model.safetensors"
    torch.save(load_file(path), tmp_path / "pytorch_model.bin")
    path.unlink()
    assert gaps(tmp_path).max() < 1e-3


def test_a_tied_config_whose_file_has_its_own_head(tmp_path):
    save_tiny_model(tmp_path, dtype=torch.float32, tie_word_embeddings=True)
    edit_tensors(tmp_path, lambda tensors: tensors.update({"lm_head.weight": torch.randn(320, 64) / 5}))
    assert gaps(tmp_path).max() < 1e-3


def test_smollm2_at_1000_tokens(smol_135m):
    llm = LLM(smol_135m)
    articles = yaml.safe_load((resources.files("specserve.bench") / "prompts.yaml").read_bytes())["load"]
    tokens = llm.get_tokenizer().encode("\n\n".join(articles))[:1000]
    assert len(tokens) == 1000
    assert logprob_gaps(llm, smol_135m, tokens).mean() < 0.05
