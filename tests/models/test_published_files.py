"""Tokenizers, chat templates and folders in the forms that they are published in."""

import json
import random
import shutil

import pytest
from huggingface_hub import constants, snapshot_download
from safetensors.torch import load_file, save_file

from specserve import LLM, CheckpointError, SamplingParams, StructuredOutputsParams, quantize
from specserve.checkpoint.sources import Overrides
from specserve.checkpoint.tensors import TensorReader
from specserve.models.checkpoint import Checkpoint
from specserve.models.heads.config import read_head_config
from specserve.quantization.calibration import read_calibration
from specserve.tokenizer import long_texts
from specserve.tokenizer.tokenizer import Tokenizer
from tests.conformance.run import check_folder
from tests.conformance.tokenizers import check_tokenizer, transformers_tokenizer
from tests.support.engines import HI, Rig
from tests.support.heads import save_eagle3
from tests.support.hubs import local_hub
from tests.support.tiny_models import (
    TEMPLATE,
    byte_level_tokenizer,
    edit_json,
    linked_copy,
    save_tiny_model,
    sentencepiece_tokenizer,
)
from tests.support.tokenizer_files import gemma_like_tokenizer, remove_tokenizer, save_sentencepiece_model, save_tekken

TOOLS = [{"type": "function", "function": {"name": "look"}}]
PLAIN, FOR_TOOLS = f"plain {TEMPLATE}", "{{ tools | length }} tools " + TEMPLATE
ONE = SamplingParams(max_tokens=1)


@pytest.fixture
def copy(tiny, tmp_path):
    return linked_copy(tiny, tmp_path / "model")


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer, gemma_like_tokenizer])
def test_every_id_decodes_as_in_transformers(make, tmp_path):
    make().save_pretrained(tmp_path)
    assert "ids decode as in transformers" in check_tokenizer(tmp_path)


@pytest.mark.parametrize("make", [byte_level_tokenizer, sentencepiece_tokenizer, gemma_like_tokenizer])
def test_a_long_text_has_the_same_tokens_in_pieces(make, tmp_path, monkeypatch):
    tokenizer = Rig(save_tiny_model(tmp_path, tokenizer=make(), vocab_size=512)).input_processor.tokenizer
    monkeypatch.setattr(long_texts, "PIECE_CHARACTERS", 1500)
    whole, rng = tokenizer.encode, random.Random(0)
    parts = ["the", " fox", "ab", " a", "    ", "\n\n", "🦙", "é", "</s>", "1234"]
    for text in ["".join(rng.choices(parts, k=4000)) for _ in range(4)] + ["ab" * 5000]:
        with monkeypatch.context() as patch:  # so that it cannot fall back on the whole text
            patch.setattr(tokenizer, "encode", lambda text, special: whole(text[:9], special))
            in_pieces = long_texts.encode_in_pieces(tokenizer, text, True)
        assert in_pieces == whole(text, True)


def test_added_tokens_for_indentation_are_spaces_in_replies_and_in_grammars(tmp_path):
    rig = Rig(save_tiny_model(tmp_path, tokenizer=(tokenizer := gemma_like_tokenizer())))
    indent, bold = tokenizer.convert_tokens_to_ids(["▁▁▁▁", "<b>"])
    assert rig.one("a", max_tokens=2, logit_bias={indent: 100}).text == " " * 8
    form = StructuredOutputsParams(regex="a {1,4}(<b>|c)")
    reply = rig.one("a", structured_outputs=form, logit_bias={indent: 100, bold: 100})
    assert (reply.text, reply.tokens[1:3]) == ("a    <b>", [indent, bold])


@pytest.mark.parametrize("save", [save_sentencepiece_model, save_tekken])
def test_a_folder_with_only_the_original_tokenizer_file_loads_and_is_quantized(copy, save, tmp_path):
    save(remove_tokenizer(copy))
    assert check_tokenizer(copy)
    variant = quantize(copy, tmp_path / "variant", method="int8", use_tqdm=False).path
    before, after = (LLM(folder).chat(HI, ONE)[0].prompt_token_ids for folder in (copy, variant))
    assert (
        before == after == transformers_tokenizer(copy).apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    )


def test_a_mistral_folder_with_both_tokenizers_uses_the_one_that_has_the_template(tmp_path):
    folder = save_tiny_model(tmp_path, "mistral")
    expected = LLM(folder).chat(HI, ONE)[0].prompt_token_ids
    save_tekken(folder)
    assert LLM(folder).chat(HI, ONE)[0].prompt_token_ids == expected


def in_the_settings(folder):
    edit_json(folder / "tokenizer_config.json", chat_template=PLAIN)


def as_a_list_in_the_settings(folder):
    named = [{"name": "default", "template": PLAIN}, {"name": "tool_use", "template": FOR_TOOLS}]
    edit_json(folder / "tokenizer_config.json", chat_template=named)


def in_files(folder):
    (folder / "chat_template.jinja").write_text(PLAIN)
    (folder / "additional_chat_templates").mkdir()
    (folder / "additional_chat_templates/tool_use.jinja").write_text(FOR_TOOLS)


def in_the_processors_file(folder):
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": PLAIN}))


def in_the_processors_settings(folder):
    (folder / "processor_config.json").write_text(json.dumps({"chat_template": PLAIN}))


@pytest.mark.parametrize(
    ("place", "has_one_for_tools"),
    [
        (in_the_settings, False),
        (as_a_list_in_the_settings, True),
        (in_files, True),
        (in_the_processors_file, False),
        (in_the_processors_settings, False),
    ],
)
def test_templates_are_found_downloaded_and_carried_into_a_variant(
    copy, place, has_one_for_tools, tmp_path, monkeypatch
):
    (copy / "chat_template.jinja").unlink()
    place(copy)
    variant = quantize(copy, tmp_path / "variant", method="int8", use_tqdm=False).path
    with local_hub(copy, monkeypatch):
        rigs = [Rig(copy), Rig(variant), Rig("org/model", download_dir=str(tmp_path / "hub"))]
    for rig in rigs:
        assert rig.input_processor.render_chat(HI) == "plain <s>user: Hi</s>"
        assert (rig.input_processor.render_chat(HI, tools=TOOLS) == "1 tools <s>user: Hi</s>") == has_one_for_tools


def test_a_variant_keeps_no_template_of_the_one_that_it_overwrites(tiny, copy, tmp_path):
    (copy / "chat_template.jinja").unlink()
    in_files(copy)
    for model in (copy, tiny):
        variant = quantize(model, tmp_path / "variant", method="int8", overwrite=True, use_tqdm=False).path
    assert Checkpoint(str(variant)).tokenizer.templates == TEMPLATE


def test_a_cache_that_another_program_filled_works_offline(copy, tmp_path, monkeypatch):
    (copy / "params.json").write_text("{}")
    with local_hub(copy, monkeypatch):
        snapshot_download("org/model", cache_dir=tmp_path / "hub", ignore_patterns="params.json")
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Rig("org/model", download_dir=str(tmp_path / "hub")).one(HI).tokens == Rig(copy).one(HI).tokens


def save_indexed(folder, first, second):
    """In two files, of which the second has only the final norm. Returns the names of all tensors."""
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    files = dict.fromkeys(tensors, first) | {"model.norm.weight": second}
    for file in (first, second):
        save_file({name: tensor for name, tensor in tensors.items() if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return set(tensors)


@pytest.mark.parametrize(
    "files", [("model.safetensors", "model_mtp.safetensors"), ("model-00001-of-00001.safetensors", "mtp.safetensors")]
)
def test_every_file_that_the_index_lists_is_downloaded_and_read(copy, files, tmp_path, monkeypatch):
    names = save_indexed(copy, *files)
    with local_hub(copy, monkeypatch):
        assert set(Checkpoint("org/model", overrides=Overrides(download_dir=str(tmp_path / "hub"))).tensors) == names


def test_a_whole_file_beats_a_stale_index_and_needs_none_of_the_others(tiny, copy):
    names = save_indexed(copy, "model.safetensors", "model_visual.safetensors")
    (copy / "model_visual.safetensors").unlink()
    assert set(TensorReader(copy)) == names - {"model.norm.weight"}
    save_indexed(stale := linked_copy(tiny, copy / "stale"), "a.safetensors", "b.safetensors")
    shutil.copy(copy / "model.safetensors", stale)
    assert TensorReader(stale).files == [stale / "model.safetensors"]


def test_an_unsupported_modelopt_checkpoint_is_refused_before_its_weights_are_downloaded(copy, tmp_path, monkeypatch):
    (copy / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "W4A8_AWQ"}}')
    with local_hub(copy, monkeypatch) as downloads, pytest.raises(CheckpointError, match=r"w4a8_awq.* not supported"):
        LLM("org/model", download_dir=str(tmp_path / "hub"))
    assert "hf_quant_config.json" in downloads
    assert "model.safetensors" not in downloads


@pytest.mark.parametrize(
    ("name", "content", "given", "message"),
    [
        ("adapter_config.json", '{"base_model_name_or_path": "./gone"}', "", "PEFT adapter for ./gone.*not a folder"),
        ("model-Q4_K_M.gguf", "GGUF", "model-Q4_K_M.gguf", "is a GGUF file.*give the folder"),
        ("model-Q4_K_M.gguf", "GGUF", "", "is a GGUF file.*give the folder"),
        ("params.json", "{}", "", "Mistral's or Meta's own format"),
    ],
    ids=range(4),
)
def test_what_is_no_model_is_called_by_its_name(tmp_path, name, content, given, message):
    (tmp_path / name).write_text(content)
    with pytest.raises(CheckpointError, match=message):
        LLM(tmp_path / given)


def test_specforge_numbers_the_layers_by_their_outputs(tmp_path):
    target = Checkpoint(str(save_tiny_model(tmp_path / "target", num_hidden_layers=6))).model_config
    save_eagle3(head := tmp_path / "head")
    edit_json(head / "config.json", eagle_config={"eagle_aux_hidden_state_layer_ids": [1, 2, 4]})
    assert read_head_config(head, "eagle3", target).aux_layers == (2, 3, 5)
    edit_json(head / "config.json", drop=["eagle_config"], eagle_aux_hidden_state_layer_ids=[1, 2, 4])
    assert read_head_config(head, "eagle3", target).aux_layers == (1, 2, 4)


def test_a_calibration_text_that_opens_with_a_bos_gets_no_second(tmp_path):
    checkpoint = Checkpoint(str(save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer())))
    for text in ("ab", "<s>ab"):
        (tmp_path / "text.txt").write_text(text)
        (tokens,) = read_calibration(str(tmp_path / "text.txt"), checkpoint, 1, 100).tolist()
        assert (tokens[0], tokens.count(1)) == (1, 1)


def test_the_conformance_command_tells_agreement_refusal_and_failure_apart(tiny, tmp_path, monkeypatch):
    def statuses():
        return {(result.kind, result.name): result.status for result in check_folder(tmp_path)}

    model = save_tiny_model(tmp_path / "model", shard_size="50KB")
    edit_json(shutil.copytree(tiny, tmp_path / "other") / "config.json", architectures=["GPT2LMHeadModel"])
    save_eagle3(tmp_path / "head", taps=[1])
    (tmp_path / "head/source.json").write_text('{"target": "config.model", "taps": [1]}')
    checks = [
        ("tokenizer", "model"),
        ("template", "model/chat_template.jinja"),
        ("tensor names", "model"),
        ("head", "head"),
    ]
    expected = dict.fromkeys([*checks, ("config", "model"), ("start", "model")], "ok")
    assert (
        statuses().items() >= (expected | dict.fromkeys([("config", "other"), ("start", "other")], "refused")).items()
    )

    monkeypatch.setattr("specserve.tokenizer.tokenizer._token_bytes", lambda *arguments: b"?")
    monkeypatch.setattr(Tokenizer, "render_chat", lambda *arguments, **options: "?")
    edit_json(model / "config.json", num_hidden_layers=3)
    edit_json(tmp_path / "head/source.json", taps=[0])
    assert statuses().items() >= dict.fromkeys(checks, "FAIL").items()
