"""Adapters beside the weights, and merged into them, against PEFT."""

import json

import pytest
import torch
from safetensors.torch import load_file

from specserve import quantize
from specserve.checkpoint.peft import read_adapter
from tests.lora.conftest import TOKENS, logprobs
from tests.support.adapters import peft_logprobs, save_adapter
from tests.support.engines import Rig
from tests.support.families import save_family
from tests.support.shrunk import CONFIGS, save_shrunk
from tests.support.tiny_models import byte_level_tokenizer, save_tiny_model

EXACT = {"dtype": "float32", "spec_method": "none", "max_num_batched_tokens": 48}


def gap(actual, expected):
    return float((actual - expected).abs().max())


def test_each_of_several_adapters_gives_pefts_logprobs(tiny, adapters):
    exact, narrow = Rig(tiny, lora_modules=adapters, **EXACT), Rig(tiny, lora_modules=adapters)
    for name, folder in adapters.items():
        expected = peft_logprobs(tiny, folder, TOKENS)
        assert gap(logprobs(exact, name), expected) < 1e-3 < 0.3 < gap(logprobs(exact), expected)
        assert (logprobs(narrow, name) - expected).abs().mean() < 0.05


@pytest.mark.parametrize("name", [*CONFIGS, "gemma3", "qwen3-moe", "deepseek", "phi3"])
@pytest.mark.slow
def test_every_family_agrees_with_peft_beside_the_weights_and_merged(name, tmp_path):
    if name in CONFIGS:
        model = save_shrunk(tmp_path / "model", name)
    elif name == "phi3":  # it stores queries, keys and values as one matrix, and so does its adapter
        model = save_tiny_model(tmp_path / "model", name, pad_token_id=0, spread=0.1)
    else:
        model = save_family(tmp_path / "model", name)
    without = ("lm_head", "kv_b_proj", "shared_expert_gate", "router.proj", "per_layer_model_projection", "mlp.gate")
    adapter = save_adapter(model, tmp_path / "adapter", without=without)
    expected, rig = peft_logprobs(model, adapter, TOKENS), Rig(model, lora_modules={"a": adapter}, **EXACT)
    assert gap(logprobs(rig, "a"), expected) < 2e-3 < 0.05 < gap(logprobs(rig), expected)
    assert (logprobs(Rig(adapter, **EXACT)) - expected).abs().median() < 0.03  # the merged weights are rounded to BF16


@pytest.mark.parametrize("tied", [False, True], ids=["untied", "tied"])
@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["embed_tokens", "k_proj"], "saving": {"save_embedding_layers": True}},
        {"target_modules": ["lm_head"]},
        {"target_modules": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "norm"], "bias": "all", "saving": {"safe_serialization": False}},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens", "lm_head"], "saving": {"save_embedding_layers": True}},
    ],
    ids=["embedding", "head", "tied embedding", "whole tensors", "whole tied embedding", "whole and original"],
)
def test_merging_takes_what_cannot_share_a_batch(tmp_path, tied, options):
    model = save_tiny_model(tmp_path / "model", dtype=torch.float32, tie_word_embeddings=tied, attention_bias=True)
    adapter = save_adapter(model, tmp_path / "adapter", **options)
    expected = peft_logprobs(model, adapter, TOKENS)
    assert gap(logprobs(Rig(adapter, **EXACT)), expected) < 1e-3 < 0.05 < gap(logprobs(Rig(model, **EXACT)), expected)


def test_an_adapter_is_quantized_as_its_merged_model_and_brings_its_own_template(tmp_path):
    model = save_tiny_model(tmp_path / "model", intermediate_size=128)
    adapter = save_adapter(model, tmp_path / "adapter")
    tokenizer = byte_level_tokenizer()
    tokenizer.chat_template = "tuned: {{ messages[0].content }}"
    tokenizer.save_pretrained(adapter)
    out = quantize(adapter, tmp_path / "out", method="int8", use_tqdm=False).path

    rig, expected = Rig(out, **EXACT), peft_logprobs(model, adapter, TOKENS)
    assert (logprobs(rig) - expected).abs().mean() < 0.1 < (logprobs(Rig(model)) - expected).abs().mean() / 3
    for served in (rig, Rig(adapter)):
        assert served.input_processor.render_chat([{"role": "user", "content": "Hi"}]) == "tuned: Hi"
    assert json.loads((out / "specserve_quantization.json").read_text())["source"]["model"] == adapter
    assert not any("lora" in name for name in load_file(out / "model.safetensors"))


def test_an_adapter_on_quantized_weights_adds_what_it_adds_to_the_original(tmp_path):
    model = save_tiny_model(tmp_path / "model", intermediate_size=128, spread=0.1)
    adapter = save_adapter(model, tmp_path / "adapter", strength=0.1)
    rig = Rig(model, quantization="int8", lora_modules={"a": adapter})
    expected = peft_logprobs(model, adapter, TOKENS)
    assert (logprobs(rig, "a") - expected).abs().mean() < 0.03 < (logprobs(rig) - expected).abs().mean() / 5


def test_the_digest_follows_the_scale_and_not_the_name_of_the_base_model(tiny, tmp_path):
    folder = tmp_path / "adapter"
    save_adapter(tiny, folder)
    stated, first = json.loads((folder / "adapter_config.json").read_text()), read_adapter(folder).digest
    for change, is_same in [({"base_model_name_or_path": "moved"}, True), ({"lora_alpha": 13}, False)]:
        (folder / "adapter_config.json").write_text("\ufeff" + json.dumps(stated | change, indent=1), newline="\r\n")
        assert (read_adapter(folder).digest == first) is is_same
