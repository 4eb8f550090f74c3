"""Adapters' folders as trainers save and publish them."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import constants

from specserve import quantize
from specserve.checkpoint.peft import find_adapter, read_adapter
from specserve.checkpoint.peft_config import base_model
from specserve.config.engine import EngineConfig
from specserve.doctor.random_model import ConfigOnly
from specserve.models.checkpoint import Checkpoint
from specserve.models.precision import Precision
from specserve.startup import known_drafters
from tests.support.adapters import save_adapter
from tests.support.engines import Rig
from tests.support.hubs import local_hub
from tests.support.tiny_models import edit_json, save_tiny_model

TEMPLATE = "tuned: {{ messages[0].content }}"


@pytest.fixture
def adapter(adapters, tmp_path):
    return Path(shutil.copytree(adapters["attention"], tmp_path / "adapter"))


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))


@pytest.mark.parametrize(
    "options",
    [
        {"enable_lora": None, "merge_weights": True},
        {"loftq_config": {"loftq_bits": 4, "loftq_iter": 1}},
        {"init_lora_weights": "nora"},
        {"revision": "unsloth"},
    ],
    ids=lambda options: next(iter(options)),
)
def test_options_that_change_nothing(adapter, options):
    expected = read_adapter(adapter).digest, base_model(adapter)
    edit_json(adapter / "adapter_config.json", **options)
    assert (read_adapter(adapter).digest, base_model(adapter)) == expected


def test_a_trainers_empty_model_file_hides_no_adapter(adapter):
    torch.save({}, adapter / "pytorch_model.bin")
    assert Checkpoint(str(adapter)).is_adapter


@pytest.mark.parametrize(
    ("name", "content"),
    [("chat_template.jinja", f"\ufeff{TEMPLATE}"), ("tokenizer_config.json", json.dumps({"chat_template": TEMPLATE}))],
    ids=["file", "key"],
)
def test_a_template_without_a_vocabulary_is_used_and_quantized(adapter, tmp_path, name, content):
    (adapter / name).write_text(content)
    out = quantize(adapter, tmp_path / "out", method="int8", use_tqdm=False).path
    assert [Checkpoint(str(folder)).tokenizer.templates for folder in (adapter, out)] == [TEMPLATE, TEMPLATE]


def test_beside_the_weights_an_unused_template_is_reported(tiny, adapter, caplog):
    (adapter / "chat_template.jinja").write_text(TEMPLATE)
    Rig(tiny, lora_modules={"a": adapter}, chat_template=TEMPLATE)
    assert "another chat template" not in caplog.text
    Rig(tiny, lora_modules={"a": adapter})
    assert "The adapter a was saved with another chat template" in caplog.text


def test_a_head_that_an_adapter_unties_is_counted_and_written_as_untied(tmp_path):
    model = save_tiny_model(tmp_path / "model", tie_word_embeddings=True)
    table = 320 * 64 * 2
    for target, is_tied in [("lm_head", False), ("q_proj", True)]:
        adapter = save_adapter(model, tmp_path / target, target_modules=[target])
        merged, base = (Checkpoint(str(one)).weight_bytes(Precision(torch.bfloat16)) for one in (adapter, model))
        assert merged - base == (0 if is_tied else table)
        out = quantize(adapter, tmp_path / f"{target}-int8", method="int8", use_tqdm=False).path
        assert json.loads((out / "config.json").read_text())["tie_word_embeddings"] is is_tied


def test_the_doctor_examines_the_base_model(tiny, adapter):
    assert ConfigOnly(EngineConfig(str(adapter))).config == Checkpoint(str(tiny)).config


def test_a_drafter_is_found_by_the_name_of_the_base_model(tiny, adapter, tmp_path):
    base = shutil.copytree(tiny, tmp_path / "Tiny-Coder")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    assert known_drafters._fits({"name-has": "coder"}, Checkpoint(str(adapter)))


def test_an_adapter_on_the_hub_is_found_again_offline(tiny, adapter, hub_cache, monkeypatch):
    shutil.copy(Path(tiny, "config.json"), adapter)
    with local_hub(adapter, monkeypatch):
        assert Checkpoint("org/adapter").is_adapter
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint("org/adapter").is_adapter
    assert find_adapter("org/adapter").digest == read_adapter(adapter).digest


def test_a_merged_model_on_the_hub_may_have_kept_its_adapters_config(tiny, adapter, hub_cache, monkeypatch):
    shutil.copytree(tiny, adapter, dirs_exist_ok=True)
    (adapter / "adapter_model.safetensors").unlink()
    with local_hub(adapter, monkeypatch):
        assert not Checkpoint("org/merged").is_adapter
