"""Each family whose published config is in `tests/support/shrunk.py`, in the files that its authors publish."""

import json

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from specserve import LLM
from specserve.checkpoint.formats import WRITERS
from specserve.checkpoint.scheme import Scheme, round_to_nearest
from specserve.errors import CheckpointError
from specserve.models.checkpoint import Checkpoint
from specserve.models.families import parse_model_config
from specserve.models.precision import Precision
from specserve_eval.agreement import logprob_gaps
from tests.engine.test_ranks import PROMPT, REPLY
from tests.engine.test_ranks import logprobs as reply_logprobs
from tests.models.test_agreement import gaps
from tests.support.engines import Rig
from tests.support.families import FAMILIES
from tests.support.schedules import check_random_schedules
from tests.support.shrunk import CONFIGS, as_mxfp4, save_shrunk, shrunk_config, split_experts
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy, save_tiny_model
from tests.support.variants import logprobs

EACH_CONFIG = pytest.mark.parametrize("name", CONFIGS)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {name: save_shrunk(tmp_path_factory.mktemp(name), name) for name in CONFIGS}


@EACH_CONFIG
def test_logprobs_agree_with_transformers_far_past_the_window(folders, name):
    assert gaps(folders[name], 200, dtype="float32", max_num_batched_tokens=48).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek-v3", {"rope_interleave": False, "q_lora_rank": None, "norm_topk_prob": False}),
        ("gemma4-moe", {"enable_moe_block": False, "num_kv_shared_layers": 0}),
        ("gemma4-moe", {"layer_types": ["sliding_attention", "full_attention"] * 2, "num_key_value_heads": 4}),
        ("ministral3", {"model_type": "mistral", "rope_parameters": {"rope_type": "default", "rope_theta": 1e9}}),
        ("phi4-mini", {"partial_rotary_factor": 1.0, "rope_scaling": None, "sliding_window": 21}),
    ],
)
def test_their_other_settings_agree_too(tmp_path, name, changes):
    assert gaps(save_shrunk(tmp_path, name, **changes), 60, dtype="float32").max() < 1e-3


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("ministral", {"head_dim": 16, "sliding_window": 9, "layer_types": ["full_attention", "sliding_attention"]}),
        ("gemma4_unified_text", {"head_dim": 16, "global_head_dim": 32, "sliding_window": 9, "spread": 0.1}),
        (
            "deepseek_v2",
            FAMILIES["deepseek"][1] | {"topk_method": "group_limited_greedy", "n_group": 3, "topk_group": 1},
        ),
    ],
)
def test_their_relatives_agree_too(tmp_path, family, settings):
    assert gaps(save_tiny_model(tmp_path, family, **settings), 60, dtype="float32").max() < 1e-3


def test_long_rope_takes_its_long_factors_only_if_a_long_context_is_asked_for(folders):
    assert Rig(folders["phi4-mini"]).engine.info.limits.max_model_len == 512
    assert gaps(folders["phi4-mini"], 600, dtype="float32", max_model_len=700, max_num_batched_tokens=48).max() < 1e-3


def test_gpt_oss_keeps_its_mxfp4_experts_packed_and_agrees_with_their_values(folders, tmp_path):
    packed, plain = (linked_copy(folders["gpt-oss"], tmp_path / name) for name in ("packed", "plain"))
    edit_tensors(packed, as_mxfp4)
    edit_json(packed / "config.json", quantization_config={"quant_method": "mxfp4"})
    stored = load_file(packed / "model.safetensors")

    def decompress(tensors):
        for name in (name for name in tensors if f"{name}_blocks" in stored):
            tensors[name] = convert_moe_packed_tensors(stored[f"{name}_blocks"], stored[f"{name}_scales"])

    edit_tensors(plain, decompress)
    llm = LLM(str(packed), dtype="float32", quantize_activations=False)
    assert logprob_gaps(llm, str(plain), PROMPT).max() < 1e-3
    packed_bytes, plain_bytes = (
        Rig(one).engine.runner.model.decoder.layers[0].mlp.down.nbytes for one in (packed, plain)
    )
    assert packed_bytes < 0.4 * plain_bytes


def test_gemma_4_without_experts_or_per_layer_embeddings_agrees_too(tmp_path):
    dense = save_shrunk(tmp_path, "gemma4-moe", enable_moe_block=False)
    assert gaps(dense, 200, dtype="float32", max_num_batched_tokens=48).max() < 1e-3


@EACH_CONFIG
@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(folders, tiny, tiny_heads, name):
    folder, first = str(folders[name]), 10 * list(CONFIGS).index(name)
    plain = {folder: Rig(folder, spec_method="none", threads=1)}
    seen = check_random_schedules(plain, [tiny], range(first, first + 3))
    assert min(seen[event] for event in ("accepted", "rejected")) > 0, seen


@EACH_CONFIG
def test_an_fp8_cache_and_quantization_at_load_stay_close(folders, name):
    exact, rounded = (
        reply_logprobs(Rig(folders[name], **settings).one(PROMPT, max_tokens=0, prompt_logprobs=0))
        for settings in ({"dtype": "float32"}, {"quantization": "int8", "kv_cache_dtype": "fp8"})
    )
    assert 0 < (exact - rounded).abs().mean() < 0.15


@EACH_CONFIG
def test_a_config_alone_starts_with_dummy_weights(tmp_path, name):
    (tmp_path / "config.json").write_text(json.dumps(shrunk_config(name)))
    reply = Rig(tmp_path, load_format="dummy").one(PROMPT, **REPLY)
    assert len(reply.tokens) == REPLY["max_tokens"]
    assert reply_logprobs(reply).isfinite().all()


@pytest.mark.parametrize("name", ["qwen3.5-moe", "deepseek-v3", "gemma4-moe", "gemma4-small", "gpt-oss", "phi4-mini"])
@pytest.mark.slow
def test_two_ranks_agree_with_one(folders, name):
    alone, shared = (
        Rig(folders[name], tensor_parallel_size=size, dtype="float32").one(PROMPT, **REPLY) for size in (1, 2)
    )
    assert shared.tokens == alone.tokens
    assert (reply_logprobs(shared) - reply_logprobs(alone)).abs().max() < 1e-3


@pytest.mark.parametrize("name", ["qwen3.5-moe", "gemma4-moe"])
def test_a_text_only_checkpoint_with_single_experts_gives_the_same_bits(folders, tmp_path, name):
    def take_out_the_text_model(tensors):
        split_experts(tensors)
        own = {name.replace("language_model.", ""): tensor for name, tensor in tensors.items() if "vis" not in name}
        tensors.clear()
        tensors.update(own)

    folder = linked_copy(folders[name], tmp_path / "text")
    edit_tensors(folder, take_out_the_text_model)
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(shrunk_config(name)["text_config"]))
    assert torch.equal(logprobs(folder), logprobs(folders[name]))


def test_packed_experts_give_the_same_bits_stacked_as_one_by_one(folders, tmp_path):
    scheme, writer = Scheme(4, 16, scale_dtype=torch.bfloat16), WRITERS["compressed-tensors"]
    stacked, single = (linked_copy(folders["gemma4-moe"], tmp_path / name) for name in ("stacked", "single"))

    def packed(matrix):
        return writer.tensors(round_to_nearest(matrix, scheme), scheme)

    def pack_stacks(tensors):
        for name in [name for name in tensors if ".experts." in name]:
            experts = [*map(packed, tensors.pop(name))]
            for kind in ("packed", "scale"):
                tensors[f"{name}_{kind}"] = torch.stack([expert[f"weight_{kind}"] for expert in experts])

    def pack_each(tensors):
        split_experts(tensors)
        for name in [name for name in tensors if ".experts." in name]:
            tensors |= {name.removesuffix("weight") + kind: part for kind, part in packed(tensors.pop(name)).items()}

    for folder, edit in [(stacked, pack_stacks), (single, pack_each)]:
        edit_tensors(folder, edit)
        edit_json(folder / "config.json", quantization_config=writer.config(scheme))
    assert torch.equal(logprobs(stacked), logprobs(single))

    edit_json(stacked / "config.json", quantization_config=writer.config(Scheme(4, 16, symmetric=False)))
    with pytest.raises(CheckpointError, match="only for symmetric integers"):
        Rig(stacked)


def test_an_image_encoder_may_be_nested_in_the_text_model(folders, tmp_path):
    def nest(tensors):
        for name in [name for name in tensors if name.startswith("model.visual.")]:
            tensors[name.replace("model.", "model.language_model.", 1)] = tensors.pop(name)

    edit_tensors(linked_copy(folders["qwen3.5"], tmp_path), nest)
    assert torch.equal(logprobs(tmp_path), logprobs(folders["qwen3.5"]))


def test_the_memory_plan_of_a_quantized_model_leaves_out_its_image_encoder(folders, tmp_path):
    edit_json(linked_copy(folders["qwen3.5"], tmp_path) / "config.json", quantization_config={"quant_method": "fp8"})
    before = Checkpoint(str(tmp_path)).weight_bytes(Precision(torch.bfloat16))
    edit_tensors(tmp_path, lambda tensors: tensors.update({"model.visual.large": torch.zeros(1 << 18)}))
    assert Checkpoint(str(tmp_path)).weight_bytes(Precision(torch.bfloat16)) == pytest.approx(before, abs=1000)


def test_the_memory_plan_of_random_quantized_weights_has_the_per_layer_embeddings(tmp_path):
    stated = shrunk_config("gemma4-small", vocab_size=8192, vocab_size_per_layer_input=8192)
    (tmp_path / "config.json").write_text(json.dumps(stated | {"quantization_config": {"quant_method": "fp8"}}))
    planned = Checkpoint(str(tmp_path), is_dummy=True).weight_bytes(Precision(torch.bfloat16))
    assert planned == pytest.approx(Rig(tmp_path, load_format="dummy").engine.runner.model.decoder.nbytes, rel=0.1)


def test_the_end_token_may_be_stated_for_the_text_model_alone(folders, tmp_path):
    edit_json(linked_copy(folders["qwen3.5"], tmp_path) / "config.json", **shrunk_config("qwen3.5", eos_token_id=77))
    assert 77 in Checkpoint(str(tmp_path)).eos_tokens()


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"head_dim": 12}, "partial_rotary_factor"),
        ("deepseek-v3", {"n_group": 5}, "n_group 5"),
        ("deepseek-v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("gemma4-small", {"num_kv_shared_layers": 5}, "no keys and values to share"),
        ("gemma4-small", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4-small", {"vocab_size_per_layer_input": 64}, "vocab_size_per_layer_input"),
        ("gemma4-moe", {"top_k_experts": None}, "top_k_experts"),
        ("ministral3", {"model_type": "mistral4"}, "mistral4"),
    ],
)
def test_what_would_run_wrongly_is_refused(tmp_path, name, changes, words):
    with pytest.raises(CheckpointError, match=words):
        parse_model_config(shrunk_config(name, **changes), tmp_path / "config.json")
