"""Recipes and calibration data, as people really save them."""

import json
from importlib import resources

import datasets
import pytest
import torch
from typer.testing import CliRunner

from specserve import ConfigError, quantize
from specserve.cli import app
from specserve.models.checkpoint import Checkpoint
from specserve.process import host
from specserve.quantization.calibration import read_calibration
from specserve.quantization.own_text import write_calibration
from specserve.quantization.recipe import Recipe
from tests.support.variants import quantization_config

CHAT = [{"role": "user", "content": "the fox?"}, {"role": "assistant", "content": "a lazy dog"}]
FILES = {
    "notes.txt": "the quick brown fox\n  jumps over\na lazy dog",
    "notes.jsonl": "\n".join(map(json.dumps, [{"text": "red green"}, {"messages": CHAT}, "blue pink"])),
    "notes.json": json.dumps([{"text": "red green"}, {"messages": CHAT}], indent=1),
}
SAVINGS = {
    "bom": lambda text: "\ufeff" + text,
    "crlf": lambda text: text.replace("\n", "\r\n") + "\r\n",
    "blank lines": lambda text: "\n" + text.replace("\n", "\n \n\n") + "\n\n",
}


@pytest.fixture(scope="module")
def checkpoint(original):
    return Checkpoint(str(original))


def text_of(checkpoint, path, content, samples=1, length=500):
    if content is not None:
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return checkpoint.tokenizer.decode(read_calibration(str(path), checkpoint, samples, length).flatten().tolist())


@pytest.mark.parametrize("saving", SAVINGS.values(), ids=SAVINGS)
@pytest.mark.parametrize("name", FILES)
def test_calibration_files_read_alike_however_they_were_saved(checkpoint, tmp_path, name, saving):
    clean = text_of(checkpoint, tmp_path / name, FILES[name])
    assert text_of(checkpoint, tmp_path / name.upper(), saving(FILES[name])) == clean


@pytest.mark.parametrize(
    "record",
    [
        {"messages": CHAT},
        CHAT,
        {"Messages": [{"Role": "User", "Content": [{"type": "text", "text": "the fox?"}]}, CHAT[1]]},
        {"conversations": [{"from": "human", "value": "the fox?"}, {"from": "gpt", "value": "a lazy dog"}]},
    ],
)
def test_chats_go_through_the_template(checkpoint, tmp_path, record):
    expected = "<s>user: the fox?</s><s>assistant: a lazy dog</s>"
    assert text_of(checkpoint, tmp_path / "chat.jsonl", json.dumps(record)) == expected


def test_text_is_cut_into_the_first_windows(checkpoint, tmp_path, caplog):
    path = tmp_path / "digits.txt"
    assert text_of(checkpoint, path, "0123456789", samples=2, length=3) == "012345"
    assert not caplog.messages
    assert text_of(checkpoint, path, None, samples=9, length=4) == "01234567"
    assert "only 8 of the 36" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("missing.txt", None, "No such file"),
        ("empty.txt", " \n\n", "no text to calibrate on"),
        ("wide.txt", "text".encode("utf-16"), "UTF-8"),
        ("table.csv", "text\nfox", "is a table"),
        ("broken.jsonl", '{"text": "a"}\n{"text"', "line 2 is not valid JSON"),
        ("other.jsonl", '{"body": "a"}', 'line 1 needs "text"'),
        ("half.jsonl", '{"text": "a \\ud83d"}', "line 1 is not valid Unicode"),
        ("role.jsonl", '{"messages": [{"role": "robot", "content": "a"}]}', "role is 'robot'"),
        ("image.jsonl", '{"messages": [{"role": "user", "content": [{"image_url": "a"}]}]}', "content is not text"),
    ],
)
def test_bad_calibration_names_its_cause(checkpoint, tmp_path, name, content, message):
    with pytest.raises(ConfigError, match=message):
        text_of(checkpoint, tmp_path / name, content)


def test_a_hub_data_set(checkpoint, tmp_path, monkeypatch):
    """The real library reads it, from a folder that stands in for the hub."""
    for split in ("train", "test"):
        (tmp_path / f"{split}.jsonl").write_text(f'{{"Text": ""}}\n{{"Text": "{split} fox"}}\n')
    asked, load = [], datasets.load_dataset

    def from_folder(name, config, **options):
        asked.append((name, config))
        return load(str(tmp_path), cache_dir=str(tmp_path / "cache"), **options)

    monkeypatch.setattr(datasets, "load_dataset", from_folder)
    assert text_of(checkpoint, "tp_group/notes", None) == "train fox"
    assert text_of(checkpoint, "tp_group/notes:en:test", None) == "test fox"
    assert asked == [("tp_group/notes", None), ("tp_group/notes", "en")]
    with pytest.raises(ConfigError, match="its splits are train, test"):
        text_of(checkpoint, "tp_group/notes::dev", None)


def test_the_model_writes_its_own_text_from_the_seed(checkpoint):
    first, again, other = (write_calibration(checkpoint, 5, 200, seed) for seed in (0, 0, 1))
    assert (first[0].shape, first[1]) == ((5, 200), "written by the model")
    assert torch.equal(first[0], again[0]) and not torch.equal(first[0], other[0])


def test_bundled_text_stands_in_where_the_model_does_not_fit(checkpoint, monkeypatch):
    monkeypatch.setattr(host, "available_memory", lambda: 1 << 20)
    tokens, source = write_calibration(checkpoint, 5, 200, 0)
    assert (tokens.shape, source) == ((5, 200), "bundled text")


@pytest.mark.parametrize("saving", [*SAVINGS.values(), str.upper], ids=[*SAVINGS, "capitals"])
def test_recipes_read_alike_however_they_were_saved(tmp_path, saving):
    path = tmp_path / "recipe.yaml"
    path.write_bytes(saving("version: 1\nmethod: gptq\ngroup-size: 32\nsymmetric: true\ndamping: 5e-2").encode())
    assert Recipe.read(str(path), {}) == Recipe("gptq", group_size=32, symmetric=True, damping=0.05)


def test_flags_beat_the_recipe(original, tmp_path):
    arguments = ["quantize", str(original), "--out", str(tmp_path), "--recipe", "gptq", "--method", "rtn"]
    assert CliRunner().invoke(app, [*arguments, "--group-size", "32"]).exit_code == 0
    assert [quantization_config(tmp_path)[key] for key in ("quant_method", "group_size")] == ["gptq", 32]
    assert json.loads((tmp_path / "specserve_quantization.json").read_text())["recipe"]["method"] == "rtn"


def test_the_bundled_recipes_are_valid():
    names = [path.name.removesuffix(".yaml") for path in (resources.files("specserve") / "configs/recipes").iterdir()]
    assert {Recipe.read(name, {}).method for name in names} == {"auto", "awq", "gptq", "int8", "fp8"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"method": "gtpq"}, "did you mean gptq"),
        ({"groupsize": 32}, "did you mean group_size"),
        ({"group_size": 128}, r"does not divide the model's widths \(64, 192\); 64 fits"),
        ({"group_size": 0}, "multiple of 16"),
        ({"method": "none"}, "needs kv_cache_dtype fp8"),
        ({"method": "int8", "format": "awq"}, "needs the format compressed-tensors"),
        ({"method": "fp8", "group_size": 32}, "has no groups"),
        ({"format": "gptq", "kv_cache_dtype": "fp8"}, "cannot hold KV scales"),
        ({"format": "awq", "symmetric": True}, "cannot be symmetric"),
        ({"seq_len": 513}, "512 positions"),
        ({"num_samples": 0}, "num_samples must be"),
        ({"num_samples": 60000}, "the limit is"),
        ({"damping": "nan"}, "damping must be"),
        ({"recipe": "missing.yaml"}, "cannot use the recipe missing.yaml"),
    ],
)
def test_bad_settings_are_refused_before_anything_is_written(original, tmp_path, settings, message):
    with pytest.raises(ConfigError, match=message):
        quantize(original, tmp_path / "out", **settings)
    assert not (tmp_path / "out").exists()
