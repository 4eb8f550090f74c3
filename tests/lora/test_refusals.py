"""Adapters that cannot be served are refused by name, before the weights are loaded."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from specserve import ConfigError, quantize
from specserve.config.engine import EngineConfig
from specserve.errors import CheckpointError
from specserve.startup.model_plan import ModelPlan
from tests.support.adapters import save_adapter
from tests.support.tiny_models import edit_json, save_tiny_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"


@pytest.fixture
def adapter(adapters, tmp_path):
    return shutil.copytree(adapters["attention"], tmp_path / "adapter")


def plan(model, **settings):
    return ModelPlan.for_target(EngineConfig(str(model), **settings))


def assert_refused(tiny, adapter, words):
    for model, settings in [(adapter, {}), (tiny, {"lora_modules": f"a={adapter}"})]:
        with pytest.raises(CheckpointError, match=words):
            plan(model, **settings)


@pytest.mark.parametrize(
    "option",
    [
        *({"use_dora": True}, {"lora_bias": True}, {"init_lora_weights": "pissa_niter_4"}, {"peft_type": "IA3"}),
        *({"target_parameters": ["mlp.experts.down_proj"]}, {"layer_replication": [[0, 2]]}, {"task_type": "SEQ_CLS"}),
        *({"alora_invocation_tokens": [5]}, {"trainable_token_indices": [5]}, {"next_years_option": 1}),
        {"init_lora_weights": "lora_ga"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_an_option_that_is_lacking(tiny, adapter, option):
    edit_json(adapter / "adapter_config.json", **option)
    assert_refused(tiny, adapter, f"option {next(iter(option))}=.*merge_and_unload")


@pytest.mark.parametrize(
    ("edit", "words"),
    [
        (lambda tensors: tensors.pop(f"{Q}.lora_B.weight"), "lacks a lora_A and a lora_B"),
        (lambda tensors: tensors[f"{Q}.lora_B.weight"].fill_(torch.nan), "not finite"),
        (lambda tensors: tensors.update({f"{Q}.lora_B.weight": torch.ones(60, 3)}), r"\[60, 64\].*another model"),
        (lambda tensors: tensors.update({k.replace(".0.", ".7."): v + 0 for k, v in tensors.items()}), "layers.7"),
        (lambda tensors: tensors.clear(), "holds no tensors"),
    ],
    ids=["half", "nan", "shape", "layer", "empty"],
)
def test_tensors_that_do_not_fit(tiny, adapter, edit, words):
    tensors = {name: tensor.clone() for name, tensor in load_file(adapter / "adapter_model.safetensors").items()}
    edit(tensors)
    save_file(tensors, adapter / "adapter_model.safetensors")
    assert_refused(tiny, adapter, words)


def test_a_pickle_of_something_else(tiny, adapter):
    (adapter / "adapter_model.safetensors").unlink()
    torch.save({"state": {"step": 3}}, adapter / "adapter_model.bin")
    assert_refused(tiny, adapter, "must hold only tensors")


def test_a_trainers_output_folder_names_its_last_checkpoint(tiny, adapter, tmp_path):
    for step in (500, 1000):
        shutil.copytree(adapter, tmp_path / "run" / f"checkpoint-{step}")
    assert_refused(tiny, tmp_path / "run", "such as .*checkpoint-1000")


def test_a_damaged_folder(tiny, adapter):
    edit_json(adapter / "adapter_config.json", r=4)
    assert_refused(tiny, adapter, "has the rank 3.*r=4")
    edit_json(adapter / "adapter_config.json", r=3, alpha_pattern={"(": 1})
    assert_refused(tiny, adapter, "cannot read lora_alpha")
    (adapter / "adapter_model.safetensors").write_bytes(b"version https://git-lfs")
    assert_refused(tiny, adapter, "cannot read the weights")
    (adapter / "adapter_model.safetensors").unlink()
    assert_refused(tiny, adapter, "has no adapter_model.safetensors")
    with pytest.raises(CheckpointError, match="not a PEFT adapter"):
        plan(tiny, lora_modules=f"a={tiny}")


@pytest.mark.parametrize(
    ("options", "words"),
    [({"modules_to_save": ["norm"]}, "modules_to_save"), ({"target_modules": ["lm_head"]}, "lm_head|target_modules")],
)
def test_what_only_merging_can_do_says_so(tiny, tmp_path, options, words):
    adapter = save_adapter(tiny, tmp_path, **options)
    with pytest.raises(CheckpointError, match=f"({words}).*give the adapter itself as the model"):
        plan(tiny, lora_modules=f"a={adapter}")


def test_the_rank_is_bounded_only_if_asked(tiny, adapters):
    assert plan(tiny, lora_modules=adapters).lora.limits == (3, 24)
    assert plan(tiny, enable_lora=True).lora.limits == (8, 16)
    with pytest.raises(ConfigError, match="the rank 24, and max_lora_rank is 16"):
        plan(tiny, lora_modules=adapters, max_lora_rank=16)


def test_a_base_model_that_is_gone_or_quantized(adapter, tmp_path):
    quantized = quantize(save_tiny_model(tmp_path / "in"), tmp_path / "out", method="int8", use_tqdm=False).path
    for base, words in [(quantized, "is quantized"), (tmp_path / "gone", "is not a folder"), (adapter, "whole model")]:
        edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
        with pytest.raises(CheckpointError, match=f"{words}.*base_model_name_or_path.*--lora-modules"):
            plan(adapter)
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(CheckpointError, match="names no base model"):
        plan(adapter)


@pytest.mark.parametrize("given", ["path/without/name", "=x", ["a=x", "a=y"], '{"name": "a"}', "a\nb=x", 5])
def test_a_malformed_list_of_adapters(given):
    with pytest.raises(ConfigError, match="lora_modules"):
        EngineConfig("model", lora_modules=given)


def test_vllms_ways_of_listing_adapters():
    given = ["a=x=1", '{"name": "b", "path": "y", "base_model_name": "model"}', {"name": "c", "path": "z"}]
    assert EngineConfig("model", lora_modules=given).lora_modules == {"a": "x=1", "b": "y", "c": "z"}
