"""Which drafter an engine gets when none is named."""

import logging
import threading
from dataclasses import replace
from importlib import resources
from pathlib import Path
from types import SimpleNamespace

import pytest

from specserve.models.families import read_model_config
from specserve.startup import drafter_choice
from specserve.startup.known_drafters import known_drafters
from tests.support.engines import HI, TINY_KV_BYTES, Rig
from tests.support.heads import save_eagle3
from tests.support.hubs import local_hub
from tests.support.tiny_models import byte_level_tokenizer, edit_tensors, save_tiny_model

LOOKUP_ALONE = ["prediction", "lookup"]


def names(rig):
    return list(dict.fromkeys(name for name in rig.engine.speculator.names if name != "grammar"))


def lines(caplog):
    return [record.getMessage() for record in caplog.records if record.name == drafter_choice.__name__]


@pytest.fixture
def table(monkeypatch):
    """The known drafters of every target."""
    known = []
    monkeypatch.setattr(drafter_choice, "known_drafters", lambda target: [*map(str, known)])
    return known


def test_a_known_family_gets_its_draft_model_without_a_flag(smol_360m, smol_135m):
    rig = Rig(smol_360m).with_free_tokens()
    rig.one(HI)
    assert rig.stats().accepted["draft_model", 0] > 0
    assert names(Rig(smol_135m)) == LOOKUP_ALONE


@pytest.mark.parametrize(
    ("shape", "model_type", "changes", "name", "expected"),
    [
        ("llama-3.1-8b", "llama", {}, "", ["8B-Instruct-speculator.eagle3", "DFlash-UltraChat", "3.2-1B-Instruct"]),
        ("llama-3.1-8b", "llama", {"vocab_size": 32000}, "", ["TinyLlama-1.1B-Chat-v1.0"]),
        ("llama-3.2-1b", "llama", {}, "", []),
        ("qwen3-30b-a3b", "qwen3_moe", {}, "my/fine-tune", ["2507-speculator.eagle3"]),
        ("qwen3-30b-a3b", "qwen3_moe", {}, "/data/Qwen3-Coder-AWQ", ["Coder-30B-A3B-DFlash", "speculator.eagle3"]),
        ("llama-3.1-8b", "qwen3_5_text", {}, "", ["Qwen3.5-9B-DFlash"]),
    ],
)
def test_the_table_goes_by_shape_size_and_name(shape, model_type, changes, name, expected):
    config = replace(read_model_config(resources.files("specserve") / "configs" / "shapes" / shape), **changes)
    found = known_drafters(SimpleNamespace(config={"model_type": model_type}, model_config=config, base_name=name))
    assert [drafter[-len(ending) :] for drafter, ending in zip(found, expected, strict=True)] == expected


@pytest.mark.parametrize(
    "fault", ["is not a folder", "their tokenizers differ", "lacks the tensor", "cut the context to 64"]
)
def test_a_draft_model_that_cannot_be_had_costs_one_line(tiny, tmp_path, table, caplog, fault):
    tokenizer = byte_level_tokenizer("other words " * 9) if "tokenizers" in fault else None
    table.append(tmp_path / "absent" if "folder" in fault else save_tiny_model(tmp_path, tokenizer=tokenizer))
    if "tensor" in fault:
        edit_tensors(table[0], lambda tensors: tensors.pop("model.norm.weight"))
    rig = Rig(tiny, kv_cache_memory_bytes=(128 if "context" in fault else 1024) * TINY_KV_BYTES)
    (line,) = lines(caplog)
    assert fault in line
    assert "To decode faster" in line
    assert names(rig) == LOOKUP_ALONE
    assert rig.engine.info.limits.longest_sequence == (128 if "context" in fault else 1024)


def test_the_next_choice_replaces_one_that_is_absent_or_fails_to_load(tiny, tiny_heads, tmp_path, table, caplog):
    broken = Path(save_eagle3(tmp_path / "broken", taps=[0, 1]))
    edit_tensors(broken, lambda tensors: tensors.pop("fc.weight"))
    table += [tmp_path / "absent", broken, tiny_heads[1], tiny]
    rig = Rig(tiny).with_free_tokens()
    rig.one([5, 6, 7], ignore_eos=True)
    assert rig.stats().drafted["dflash", 0]
    assert rig.engine.info.limits == Rig(tiny, spec_model=tiny_heads[1]).engine.info.limits
    (line,) = lines(caplog)
    assert "is not a folder" in line
    assert "lacks the tensor fc.weight" in line
    assert "lookup alone" not in line


@pytest.mark.parametrize(
    ("settings", "endings"),
    [({}, ["--spec-method self"]), ({"quantization": "int8"}, ["its tokenizer"]), ({"spec_method": "ngram"}, [])],
)
def test_a_model_without_a_drafter_is_told_what_would_help(tiny, caplog, settings, endings):
    with caplog.at_level(logging.INFO, drafter_choice.__name__):
        Rig(tiny, **settings)
    assert [line[-len(ending) :] for line, ending in zip(lines(caplog), endings, strict=True)] == endings


def test_any_failure_of_a_download_leaves_lookup(tiny, table, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: 1 / 0)
    table.append("some/drafter")
    assert names(Rig(tiny)) == LOOKUP_ALONE


def test_a_silent_hub_is_asked_once_and_a_downloaded_drafter_does_not_need_it(
    tiny, tiny_heads, tmp_path, table, monkeypatch, caplog
):
    table.append("org/head")
    with local_hub(Path(tiny_heads[0]), monkeypatch):
        assert "eagle3" in names(Rig(tiny, download_dir=str(tmp_path)))

    asked, released = [], threading.Event()
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda name, **_: (asked.append(name), released.wait()))
    monkeypatch.setattr(drafter_choice, "ANSWER_SECONDS", 0.2)
    table[:0] = ["org/first", "org/second"]
    try:
        assert "eagle3" in names(Rig(tiny, download_dir=str(tmp_path)))
        assert asked == ["org/first"]
    finally:
        released.set()
    assert "org/first: it has not arrived" in lines(caplog)[0]
