"""Checkpoints in the layout of NVIDIA's Model Optimizer."""

import json

import pytest
import torch

from specserve import LLM, CheckpointError, ConfigError
from specserve.checkpoint.formats import detect_format
from specserve.config.engine import EngineConfig
from specserve.startup.model_plan import ModelPlan
from specserve_eval.fingerprint import identify
from specserve_kernels.quantized import FLOAT8
from specserve_kernels.reference.backend import ReferenceBackend
from tests.quant.test_formats import assert_same_weights
from tests.quant.test_fp4 import by_the_library
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy
from tests.support.variants import dequantized, logprobs, logprobs_in_transformers

PRODUCER = {"producer": {"name": "modelopt", "version": "0.37.0"}}
SCALES = {"k": 0.125, "v": 0.0625}
LAYER_1 = "model.language_model.layers.1"  # as a multimodal model's config has it
MIXED = {
    "model.layers.0.self_attn.q_proj": {"quant_algo": "FP8"},
    "model.layers.0.mlp": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
    f"{LAYER_1}.mlp.up_proj": {"quant_algo": "MXFP4"},
    "lm_head": {"quant_algo": "W4A16_NVFP4", "group_size": 16},
}


def random_layer(algorithm, outputs, inputs):
    """Its tensors by their suffix, and the weights that they stand for."""
    if "FP4" in algorithm:
        codes = torch.randint(256, (outputs, inputs // 2), dtype=torch.uint8)
        if "MXFP4" in algorithm:
            scales = torch.randint(119, 123, (outputs, inputs // 32), dtype=torch.uint8)
            return {"weight": codes, "weight_scale": scales}, by_the_library(codes, 2.0 ** (scales.float() - 127))
        scales, factor = (448 * torch.rand(outputs, inputs // 16)).to(FLOAT8), (1 + torch.rand(())) / 20000
        tensors = {"weight": codes, "weight_scale": scales, "weight_scale_2": factor, "input_scale": torch.rand(())}
        return tensors, by_the_library(codes, scales.float() * factor)
    codes, blocks = (50 * torch.randn(outputs, inputs)).to(FLOAT8), (-(-outputs // 128), -(-inputs // 128))
    if algorithm in ("fp8_pb_wo", "FP8_BLOCK_SCALES"):
        scales = (1 + torch.rand(blocks)) / 1000
        weights = codes.float() * torch.kron(scales, torch.ones(128, 128))[:outputs, :inputs]
        stored = {"weight_scale": scales[:, None, :, None]} if algorithm.islower() else {"weight_scale_inv": scales}
        return {"weight": codes} | stored, weights
    scales = (1 + torch.rand(outputs if "CHANNEL" in algorithm else ())) / 1000
    return {"weight": codes, "weight_scale": scales, "input_scale": torch.rand(())}, codes.float() * scales[..., None]


def write(original, folder, algorithm_of, **quantization):
    """Returns the weights of the quantized matrices."""
    torch.manual_seed(0)
    weights = {}

    def quantize(tensors):
        for layer in [
            name.removesuffix(".weight") for name in tensors if name.endswith(("proj.weight", "head.weight"))
        ]:
            if algorithm := algorithm_of(layer):
                stored, weights[layer] = random_layer(algorithm, *tensors[f"{layer}.weight"].shape)
                tensors.update({f"{layer}.{suffix}": tensor for suffix, tensor in stored.items()})

    edit_tensors(linked_copy(original, folder), quantize)
    state(folder, **quantization)
    return weights


def state(folder, **quantization):
    (folder / "hf_quant_config.json").write_text(json.dumps(PRODUCER | {"quantization": quantization}))


def assert_serves(folder, original, weights, **settings):
    in_layers = {name: weight for name, weight in weights.items() if name != "lm_head"}
    assert_same_weights({name: weight for name, weight in dequantized(folder).items() if name in weights}, in_layers)
    actual = logprobs(folder, dtype="float32", quantize_activations=False, **settings)
    # With AVX-512 BF16, FP8 weights meet activations in BF16.
    assert (actual - logprobs_in_transformers(original, weights)).abs().mean() < 0.01


@pytest.mark.parametrize(
    "algorithm",
    [
        *("FP8", "W8A16_FP8", "FP8_PER_CHANNEL_PER_TOKEN", "fp8_pb_wo", "FP8_BLOCK_SCALES"),
        *("NVFP4", "W4A16_NVFP4", "MXFP4", "W4A8_MXFP4_FP8"),
    ],
)
def test_each_algorithm_agrees_with_transformers_on_the_same_weights(original, tmp_path, algorithm):
    def algorithm_of(layer):
        return None if layer.startswith(("lm_head", "model.layers.1.self_attn")) else algorithm

    excluded = ["lm_head", f"{LAYER_1}.self_attn*"]
    weights = write(original, tmp_path, algorithm_of, quant_algo=algorithm, exclude_modules=excluded)
    assert_serves(tmp_path, original, weights, quantization="modelopt_fp4" if "FP4" in algorithm else "modelopt")
    layout = detect_format(tmp_path)
    assert {name for name in [*dequantized(tmp_path), "lm_head"] if layout.expected_scheme(name)} == weights.keys()


def test_mixed_precision_with_a_quantized_head_and_only_config_json(original, tmp_path):
    def algorithm_of(layer):
        found = (own for name, own in MIXED.items() if layer.startswith(name.replace("language_model.", "")))
        return next(found, {}).get("quant_algo")

    weights = write(original, tmp_path, algorithm_of)
    assert len(weights) == 6
    (tmp_path / "hf_quant_config.json").unlink()
    stated = {"quant_method": "modelopt", "quant_algo": "MIXED_PRECISION", "quantized_layers": MIXED}
    edit_json(tmp_path / "config.json", quantization_config=stated)
    assert_serves(tmp_path, original, weights, quantization="modelopt_mixed")
    with pytest.raises(ConfigError, match="is quantized as modelopt"):
        LLM(str(tmp_path), quantization="mxfp4")


@pytest.mark.slow
def test_two_ranks_share_fp4_matrices_and_an_fp4_head(original, tmp_path):
    weights = write(original, tmp_path, lambda layer: "NVFP4", quant_algo="NVFP4")
    assert_serves(tmp_path, original, weights, tensor_parallel_size=2)


@pytest.mark.parametrize(
    ("in_config", "in_file", "expected"),
    [
        ({}, "FP8", FLOAT8),
        ({"kv_cache_scheme": "FP8"}, None, FLOAT8),
        ({"kv_cache_scheme": {"dynamic": False, "num_bits": 8, "type": "float"}}, None, FLOAT8),
        ({}, None, torch.bfloat16),
    ],
)
def test_either_file_turns_on_the_fp8_cache_with_the_checkpoints_scales(
    original, tmp_path, in_config, in_file, expected
):
    write(original, tmp_path, lambda layer: None, quant_algo="FP8", kv_cache_quant_algo=in_file)
    edit_json(tmp_path / "config.json", quantization_config=PRODUCER | {"quant_algo": "FP8"} | in_config)
    scales = {f"model.layers.0.self_attn.{kind}_proj.{kind}_scale": torch.tensor(size) for kind, size in SCALES.items()}
    edit_tensors(tmp_path, lambda tensors: tensors.update(scales))
    plan = ModelPlan.for_target(EngineConfig(str(tmp_path)))
    assert plan.kv_dtype == expected
    decoder = plan.checkpoint.load_weights(ReferenceBackend(), plan.precision)
    assert decoder.layers[0].mixer.kv_scales.tolist() == [[size] * 2 for size in SCALES.values()]


def mixed(**layer):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"model.layers.0.mlp": layer}}


@pytest.mark.parametrize(
    ("in_config", "in_file", "message"),
    [
        (None, {"quant_algo": "NVFP4_AWQ", "pre_quant_scale": True}, "quant_algo 'nvfp4_awq' is not supported"),
        (None, {"quant_algo": "NVFP4", "pre_quant_scale": True}, "pre_quant_scale True is not supported"),
        (None, {"quant_algo": "NVFP4", "group_size": 32}, "group_size 32 is not supported"),
        (None, {"quant_algo": "FP8", "kv_cache_quant_algo": "NVFP4"}, "kv_cache_quant_algo 'nvfp4' is not supported"),
        (None, {"quant_algo": "FP8", "exclude_modules": 3}, "exclude_modules must be a list"),
        (None, {}, "hf_quant_config.json: quant_algo None is not supported"),
        (None, {"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (None, {"quant_algo": "MIXED_PRECISION", "quantized_layers": ["a"]}, "hf_quant_config.json is malformed"),
        (None, mixed(quant_algo="MXFP8"), "for model.layers.0.mlp, quant_algo 'mxfp8' is not supported"),
        (None, mixed(quant_algo="NVFP4", weight_scale_encoding="csf"), "weight_scale_encoding 'csf' is not supported"),
        (None, mixed() | {"quantized_layers": {"model.embed_tokens": {}}}, "quantized embedding"),
        ({"quant_algo": "NVFP4"}, {"quant_algo": "FP8"}, "disagree about quant_algo: FP8 and NVFP4"),
        ({"kv_cache_scheme": {"num_bits": 4, "type": "float"}}, {"quant_algo": "FP8"}, "4 bits is not supported"),
    ],
    ids=lambda value: json.dumps(value)[:30],
)
def test_an_unsupported_setting_is_named_from_the_configs_alone(tmp_path, in_config, in_file, message):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": in_config}))
    state(tmp_path, **in_file)
    with pytest.raises(CheckpointError, match=message):
        detect_format(tmp_path)


def test_a_verdict_is_bound_to_the_side_file_only_where_it_is_read(original, variant, tmp_path):
    def fingerprints(folder):
        for excluded in (["lm_head"], ["lm_head", "mtp*"]):
            state(folder, quant_algo="NVFP4", exclude_modules=excluded)
            config = EngineConfig(str(folder))
            yield identify(config, ModelPlan.for_target(config)).fingerprint

    write(original, tmp_path / "fp4", lambda layer: "NVFP4")
    assert len(set(fingerprints(tmp_path / "fp4"))) == 2
    assert len(set(fingerprints(linked_copy(variant(method="fp8").path, tmp_path / "other")))) == 1
    plan = ModelPlan.for_target(EngineConfig(str(tmp_path / "fp4")))
    assert plan.rounds_activations
    assert not plan.narrows_activations
