"""What a checkpoint states is either honoured or refused by name."""

import json
import logging
import pickle

import pytest
import torch
from transformers import AutoTokenizer

from specserve import LLM, CheckpointError, RequestError, SamplingParams
from tests.support.engines import HI, LOOP, Rig, visible
from tests.support.tiny_models import (
    byte_level_tokenizer,
    edit_json,
    edit_tensors,
    linked_copy,
    save_tiny_model,
)

UP = "model.layers.1.mlp.up_proj.weight"
LONGROPE = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 8, "long_factor": [2.0] * 8}


@pytest.fixture
def copy(tiny, tmp_path):
    return linked_copy(tiny, tmp_path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2"}, "GPT2LMHeadModel"),
        ({"architectures": ["LlamaForSequenceClassification"]}, "LlamaForSequenceClassification"),
        ({"architectures": None, "model_type": "mamba"}, "mamba"),
        ({"rope_parameters": {"rope_type": "spiral", "rope_theta": 1e4}}, "spiral"),
        ({"rope_parameters": LONGROPE}, "longrope"),
        ({"rope_parameters": {"rope_type": "linear", "rope_theta": 1e4}}, "factor"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "bitsandbytes"),
        ({"hidden_act": "gelu"}, "gelu"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_hidden_layers": 0}, "num_hidden_layers"),
        ({"intermediate_size": 128}, r"down_proj.weight .* shape \[64, 136\]"),
        ({"num_hidden_layers": 1}, "does not account for, such as model.layers.1"),
        ({"attention_bias": True}, "lacks the tensor model.layers.0.self_attn.q_proj.bias"),
    ],
)
def test_a_config_that_we_would_run_wrongly_is_refused(copy, changes, named):
    edit_json(copy / "config.json", **changes)
    with pytest.raises(CheckpointError, match=named):
        LLM(copy)


@pytest.mark.parametrize(
    ("edit", "named"),
    [
        (lambda tensors: tensors.pop("lm_head.weight"), "lacks the tensor lm_head.weight"),
        (lambda tensors: tensors.pop("model.norm.weight"), "lacks the tensor model.norm.weight"),
        (lambda tensors: tensors.update({UP: tensors[UP].to(torch.int8)}), "up_proj.weight .* is int8"),
        (lambda tensors: tensors[UP].mul_(1e6), "up_proj has values beyond the range of float16"),
    ],
)
def test_an_unfilled_or_unusable_tensor_stops_start_up(copy, edit, named):
    edit_tensors(copy, edit)
    with pytest.raises(CheckpointError, match=named):
        LLM(copy, dtype="float16")


@pytest.mark.parametrize("name", ["config.json", "model.safetensors", "tokenizer.json"])
@pytest.mark.parametrize("damage", ["missing", "cut"])
def test_a_missing_or_cut_file_is_named(copy, name, damage):
    content = (copy / name).read_bytes()
    (copy / name).unlink()
    if damage == "cut":
        (copy / name).write_bytes(content[: len(content) // 2])
    with pytest.raises(CheckpointError, match=name.removesuffix(".json")):
        LLM(copy)


def test_a_path_that_is_not_there_is_not_sought_on_the_hub(tmp_path):
    with pytest.raises(CheckpointError, match="is not a folder"):
        LLM(tmp_path / "absent")


def test_a_pickle_cannot_run_code(copy):
    class Payload:
        def __reduce__(self):
            return (copy / "ran").touch, ()

    (copy / "model.safetensors").unlink()
    torch.save({"weight": Payload()}, copy / "pytorch_model.bin", pickle_module=pickle)
    with pytest.raises(CheckpointError, match=r"pytorch_model\.bin"):
        LLM(copy)
    assert not (copy / "ran").exists()


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "chat_template.jinja"])
def test_configs_saved_on_windows_read_the_same(tiny, copy, name):
    text = (copy / name).read_text()
    (copy / name).unlink()
    (copy / name).write_text(text, encoding="utf-8-sig", newline="\r\n")
    assert visible(Rig(copy).one(HI, logprobs=0)) == visible(Rig(tiny).one(HI, logprobs=0))


def test_stock_smollm2_has_its_head_tied_and_answers(smol_135m):
    reply = Rig(smol_135m).one(HI, max_tokens=30)
    assert reply.text.startswith("Hello")
    assert reply.finish_reason == "stop"


def test_a_chat_gets_one_bos_when_template_and_tokenizer_would_each_add_it(smol_135m, tmp_path):
    copy = linked_copy(smol_135m, tmp_path)
    bos = {"SpecialToken": {"id": "<|im_start|>", "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    processor = {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, second],
        "special_tokens": {"<|im_start|>": {"id": "<|im_start|>", "ids": [1], "tokens": ["<|im_start|>"]}},
    }
    edit_json(copy / "tokenizer.json", post_processor=processor)
    llm, params = LLM(copy), SamplingParams(max_tokens=1)
    assert llm.generate("Hi", params)[0].prompt_token_ids[0] == 1
    expected = AutoTokenizer.from_pretrained(copy).apply_chat_template(HI, add_generation_prompt=True)["input_ids"]
    assert llm.chat(HI, params)[0].prompt_token_ids == expected
    assert expected[0] == 1 != expected[1]


def test_a_byte_level_tokenizer_under_llamas_class_name_keeps_its_spaces_and_its_bos(tiny, copy):
    edit_json(copy / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast", add_bos_token=True)
    text = "the quick\n fox"
    assert list(Rig(copy).request(text).prompt) == [1, *Rig(tiny).request(text).prompt]


def test_a_drafter_may_name_its_added_tokens_differently(tiny, copy):
    renamed = (copy / "tokenizer.json").read_text().replace("<unk>", "<reserved>")
    (copy / "tokenizer.json").unlink()
    (copy / "tokenizer.json").write_text(renamed)
    rig = Rig(tiny, spec_method="draft_model", spec_model=copy, spec_tokens=2)
    rig.one(LOOP)
    assert rig.stats().accepted_tokens > 0


def test_a_model_without_a_chat_template_says_so(copy):
    (copy / "chat_template.jinja").unlink()
    with pytest.raises(RequestError, match="no chat template"):
        LLM(copy).chat(HI)


def test_the_models_sampling_defaults_apply_and_are_logged(copy, caplog, monkeypatch):
    edit_json(copy / "generation_config.json", top_k=1, temperature=0.6, max_new_tokens=5)
    monkeypatch.setattr(logging.getLogger("specserve"), "propagate", True)
    with caplog.at_level(logging.INFO, "specserve"):
        llm = LLM(copy, override_generation_config={"temperature": 0.9})
    assert "temperature=0.9, top_k=1, max_tokens=5" in caplog.text
    greedy = llm.chat(HI, SamplingParams(temperature=0, max_tokens=5))[0].outputs[0]
    assert llm.chat(HI)[0].outputs[0] == greedy
    assert LLM(copy, generation_config="vllm").get_default_sampling_params() == SamplingParams()


def test_every_end_token_of_the_generation_config_ends_a_reply(tiny, copy):
    tokens = Rig(tiny).one(LOOP).tokens
    edit_json(copy / "generation_config.json", eos_token_id=[2, tokens[3]])
    reply = Rig(copy).one(LOOP)
    assert (reply.tokens, reply.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")


@pytest.mark.parametrize("padded", ["drafter", "target"])
def test_differently_padded_embeddings_pair_and_no_padding_id_is_emitted(smol_135m, tmp_path, padded):
    copy, name = linked_copy(smol_135m, tmp_path), "model.embed_tokens.weight"
    edit_json(copy / "config.json", vocab_size=49280)
    # Rows that would win if they were allowed to.
    edit_tensors(copy, lambda tensors: tensors.update({name: torch.cat([tensors[name], 9 * tensors[name][200:328]])}))
    target, drafter = (smol_135m, copy) if padded == "drafter" else (copy, smol_135m)
    rig = Rig(target, spec_method="draft_model", spec_model=drafter, spec_tokens=4)
    reply = rig.one(LOOP, temperature=1, seed=0, logprobs=5)
    assert reply.tokens == Rig(smol_135m, spec_method="none").one(LOOP, temperature=1, seed=0).tokens
    assert max(token for score in reply.scores for token, _ in score.top) < 49152
    assert rig.stats().accepted_tokens > 0


def test_a_drafter_with_another_tokenizer_is_refused(tiny, tmp_path):
    save_tiny_model(tmp_path, tokenizer=byte_level_tokenizer(json.dumps(list(range(999)))))
    with pytest.raises(CheckpointError, match="tokenizers differ"):
        LLM(tiny, spec_model=tmp_path)
