"""Mixtures of experts, latent attention, Gemma 3 and the first Qwen."""

import json

import pytest
import tiktoken
import torch
from safetensors import safe_open
from tiktoken.load import load_tiktoken_bpe

from specserve import LLM, quantize
from specserve.engine.logits import next_token_logits
from specserve.errors import CheckpointError
from specserve.models.checkpoint import Checkpoint
from specserve.models.precision import Precision
from specserve.quantization.run import held_out_tokens
from specserve.tokenizer import qwen
from specserve_kernels.reference.backend import ReferenceBackend
from specserve_quant.expert_pass import tokens_for
from tests.models.test_agreement import gaps
from tests.support.engines import Rig
from tests.support.families import FAMILIES, as_first_qwen, save_family
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import edit_tensors, save_tiny_model
from tests.support.variants import logprobs

EACH_FAMILY = pytest.mark.parametrize("name", FAMILIES)
QUICK = {"num_samples": 4, "seq_len": 128, "use_tqdm": False}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    found = {name: save_family(tmp_path_factory.mktemp(name), name) for name in FAMILIES}
    shape = {"num_key_value_heads": 4, "intermediate_size": 96, "spread": 0.1}
    qwen2 = save_tiny_model(tmp_path_factory.mktemp("qwen2"), "qwen2", **shape)
    return found | {"qwen2": qwen2, "qwen": as_first_qwen(qwen2, tmp_path_factory.mktemp("first") / "qwen")}


def served_kl(folder, source):
    def served(folder):
        engine = Rig(folder, dtype="float32", kv_cache_dtype="float16", quantize_activations=False).engine
        texts = held_out_tokens(Checkpoint(str(source))).tolist()
        return torch.cat([rows.log_softmax(dim=1) for text in texts for rows in next_token_logits(engine, text)])

    return float(torch.nn.functional.kl_div(served(folder), served(source), reduction="batchmean", log_target=True))


@EACH_FAMILY
def test_logprobs_agree_with_transformers_far_past_the_window(folders, name):
    assert gaps(folders[name], 300, dtype="float32", max_num_batched_tokens=48).max() < 1e-3
    assert gaps(folders[name]).mean() < 0.05


@EACH_FAMILY
@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(folders, tiny, tiny_heads, name):
    folder, first = str(folders[name]), 50 * list(FAMILIES).index(name)
    seeds = range(first, first + (24 if name == "gemma3" else 4))
    seen = check_random_schedules({folder: Rig(folder, spec_method="none", threads=1)}, [tiny, tiny_heads[0]], seeds)
    assert min(seen[event] for event in ("accepted", "rejected", "cached")) > 0, seen
    assert name != "gemma3" or min(seen["preempted"], seen["moved"]) > 0


@pytest.mark.parametrize(
    "settings",
    [{}, {"method": "awq", "kv_cache_dtype": "fp8"}, {"method": "gptq", "format": "gptq"}, {"method": "fp8"}],
    ids=["auto", "awq", "gptq", "fp8"],
)
@pytest.mark.parametrize("name", [*FAMILIES, "qwen"])
@pytest.mark.slow
def test_the_quantized_model_is_the_one_that_was_measured(folders, tmp_path, name, settings):
    source = str(folders[name])
    result = quantize(source, tmp_path / "out", **QUICK, **settings)
    assert 0 < result.kl < 0.05
    assert served_kl(result.path, source) == pytest.approx(result.kl, rel=0.15)
    assert (logprobs(result.path) - logprobs(source)).abs().mean() < 0.25
    if not settings:
        folder = str(result.path)
        assert check_random_schedules({folder: Rig(folder, spec_method="none", threads=1)}, [], range(2))


def test_an_expert_that_calibration_never_reaches_is_quantized_on_its_nearest_misses(folders, tmp_path):
    chances = torch.tensor([[0.6, 0.3, 0.1], [0.5, 0.1, 0.4], [0.1, 0.7, 0.2], [0.8, 0.15, 0.05]])
    assert [tokens.tolist() for tokens in tokens_for(chances, 1, 2)] == [[0, 1, 3], [2, 0], [1, 2]]

    def shut_out_the_last(tensors):
        """Every token gets a large first input, which counts against that expert alone."""
        tensors["model.embed_tokens.weight"][:, 0] = 2
        tensors["model.layers.0.block_sparse_moe.gate.weight"][:, 0] = torch.tensor([0, 0, 0, -4])

    source = save_family(tmp_path / "in", "mixtral", num_hidden_layers=1)
    edit_tensors(source, shut_out_the_last)

    def error_once_it_is_chosen(method):
        out = quantize(source, tmp_path / method, method=method, **QUICK).path
        for folder in (out, flipped):
            edit_tensors(folder, lambda tensors: tensors["model.layers.0.block_sparse_moe.gate.weight"][3, :1].abs_())
        return served_kl(out, flipped)

    flipped = save_family(tmp_path / "flipped", "mixtral", num_hidden_layers=1)
    edit_tensors(flipped, shut_out_the_last)
    assert max(map(error_once_it_is_chosen, ("awq", "gptq"))) < error_once_it_is_chosen("rtn")


def test_a_file_of_many_tensors_is_opened_once_and_not_for_each(folders, monkeypatch):
    checkpoint, opened = Checkpoint(str(folders["mixtral"])), []
    monkeypatch.setattr(
        "specserve.checkpoint.tensors.safe_open", lambda *given: opened.append(given) or safe_open(*given)
    )
    checkpoint.load_weights(ReferenceBackend(), Precision(torch.float32))
    assert len(opened) == 1


def test_a_latent_cache_holds_one_latent_and_one_rotated_key(folders):
    assert [cache.data[0].numel() for cache in Rig(folders["deepseek"]).engine.runner.model_runner.pool.caches] == [
        16 * 56
    ] * 2


def test_sliding_windows_free_their_blocks_and_a_prefix_hits_only_with_its_window(folders):
    rig = Rig(folders["gemma3"], max_num_batched_tokens=16, kv_cache_memory_bytes=64 * 16 * 256, spec_method="none")
    pool, prompt = rig.engine.scheduler.kv_cache.pool, [3 + 7 * place % 280 for place in range(480)]
    assert rig.engine.info.limits.max_model_len == 512  # with every layer kept whole, it would be 256
    rig.engine.add(request := rig.request(prompt, max_tokens=9))
    while not rig.step():
        pass
    assert pool.num_blocks - pool.num_available == 30 + 3 * 2
    rig.engine.cancel({request.id})
    assert rig.one([*prompt, 5], max_tokens=1).num_cached == 480
    early = rig.one([*prompt[:100], 5], max_tokens=4, logprobs=1)
    assert early.num_cached == 0  # those windows have made room
    again = rig.one([*prompt[:100], 5], max_tokens=4, logprobs=1)
    assert (again.num_cached, again.scores) == (96, early.scores)


@pytest.mark.parametrize("prefix", ["language_model.model.", "model.language_model."])
def test_the_text_model_within_a_gemma_with_images(folders, tmp_path, prefix):
    folder = save_family(tmp_path / "in", "gemma3")

    def wrap(tensors):
        tensors.update({name.replace("model.", prefix): tensors.pop(name) for name in list(tensors)})
        tensors["vision_tower.encoder.weight"] = torch.ones(3)

    edit_tensors(folder, wrap)
    text = json.loads((folder / "config.json").read_text())
    outer = {"architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3", "text_config": text}
    (folder / "config.json").write_text(json.dumps(outer))
    assert torch.equal(logprobs(folder), logprobs(folders["gemma3"]))
    out = quantize(folder, tmp_path / "out", method="int8", **QUICK).path
    assert "vision_tower.encoder.weight" in Checkpoint(str(out)).tensors
    assert (logprobs(out) - logprobs(folder)).abs().mean() < 0.03


def test_the_first_qwen_is_qwen2_under_other_names(folders):
    assert torch.equal(logprobs(folders["qwen"]), logprobs(folders["qwen2"]))
    llm = LLM(str(folders["qwen"]))
    (reply,) = llm.chat([{"role": "user", "content": "Hi"}], use_tqdm=False)
    assert reply.prompt.startswith("<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n<|im_start|>user\nHi")
    assert (reply.prompt_token_ids[0], llm._engine.info.eos_tokens, llm._engine.info.limits.max_model_len) == (
        265,
        {266},
        400,
    )


@pytest.mark.parametrize("saved", [lambda data: data, lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n\r\n")])
def test_its_tokens_are_those_of_tiktoken(folders, tmp_path, monkeypatch, saved):
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    table, text = folders["qwen"] / qwen.FILE, "Whether the 1234 others' caf\u00e9\n\n  there<|im_end|>"
    (tmp_path / table.name).write_bytes(saved(table.read_bytes()))
    theirs = tiktoken.Encoding(
        "qwen",
        pat_str=qwen._WORDS,
        mergeable_ranks=load_tiktoken_bpe(str(table)),
        special_tokens={"<|im_end|>": 266},
    )
    ours = qwen.load(tmp_path / table.name)
    assert ours.encode(text) == theirs.encode(text, allowed_special="all")
    assert ours.decode(ours.encode(text)) == text


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek", {"topk_method": "noaux_tc"}, "topk_method"),
        ("gemma3", {"final_logit_softcapping": 30.0}, "final_logit_softcapping"),
        ("mixtral", {"num_experts_per_tok": 5}, "5, of 4 experts"),
        ("qwen", {"rotary_pct": 0.25}, "rotary_pct"),
    ],
)
def test_what_would_run_wrongly_is_refused(folders, name, changes, words):
    with pytest.raises(CheckpointError, match=words):
        LLM(str(folders[name]), hf_overrides=changes)
