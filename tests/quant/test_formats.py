"""Reading the layouts that other tools write, and refusing what is damaged."""

import json

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationStatus,
    apply_quantization_config,
    fake_quantize,
)
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from specserve import LLM, CheckpointError, ConfigError
from specserve.checkpoint.formats import words
from tests.support.tiny_models import edit_json, edit_tensors, linked_copy
from tests.support.variants import dequantized, edit_quantization, logprobs, matrices, quantization_config

UP, DOWN = "model.layers.1.mlp.up_proj", "model.layers.1.mlp.down_proj"
AWQ, GPTQ, PACKED, FP8 = {"method": "awq"}, {"method": "gptq", "format": "gptq"}, {}, {"method": "fp8"}


@pytest.fixture
def copy(variant, tmp_path):
    return lambda settings, name="copy": linked_copy(variant(**settings).path, tmp_path / name)


def assert_same_weights(actual, expected):
    assert actual.keys() == expected.keys()
    assert all(torch.equal(actual[name], expected[name]) for name in expected)


def test_codes_pack_lowest_first():
    codes = torch.arange(11, dtype=torch.uint8)[None]
    assert words.pack(codes, 4).tolist() == [[0x76543210, 0xA98]]
    assert words.pack(codes, 8)[0, 0] == 0x03020100
    assert all(torch.equal(words.unpack(words.pack(codes, bits), bits, 11), codes) for bits in (4, 8))


def test_gptq_versions_give_the_same_weights_even_with_a_zero_point_of_0(copy):
    expected = {}
    for name, config, store in [
        ("v2", {"checkpoint_format": "gptq_v2"}, lambda zeros: words.pack(zeros, 4)),
        ("v1", {}, lambda zeros: words.pack(zeros - 1 & 15, 4)),
        ("borrowing", {"meta": {"quantizer": ["gptqmodel:7.6.0"]}}, lambda zeros: words.pack(zeros, 4) - 0x11111111),
    ]:
        folder, zeros = copy(GPTQ, name), (torch.arange(192) * 7 % 16).byte()[None]
        edit_tensors(folder, lambda tensors, stored=store(zeros): tensors.update({f"{UP}.qzeros": stored}))  # noqa: B008
        edit_quantization(folder, sym=False, **config)
        assert torch.equal(matrices(folder)[UP].zeros, zeros.T)
        assert torch.equal(expected.setdefault(UP, dequantized(folder)[UP]), dequantized(folder)[UP])


@pytest.mark.parametrize("skipped", ["mlp.down_proj", "mlp.up_proj", "self_attn.k_proj"])
def test_layers_that_were_left_unquantized(copy, skipped):
    folder = copy(AWQ)
    plain = {name: weight for name, weight in dequantized(folder).items() if name.endswith(skipped)}
    expected = logprobs(folder, dtype="float32", quantize_activations=False)

    def restore(tensors):
        for name, weight in plain.items():
            tensors[f"{name}.weight"] = weight.contiguous()
            del tensors[f"{name}.qweight"], tensors[f"{name}.qzeros"], tensors[f"{name}.scales"]

    edit_tensors(folder, restore)
    edit_quantization(folder, modules_to_not_convert=[skipped.split(".")[1]])
    actual = logprobs(folder, dtype="float32", quantize_activations=False)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=0)


def test_gptq_settings_for_single_layers(copy, variant):
    folder, finer = copy({"method": "rtn", "format": "gptq"}), variant(method="rtn", format="gptq", group_size=16).path
    theirs = {name: tensor for name, tensor in load_file(finer / "model.safetensors").items() if "down_proj" in name}
    edit_tensors(folder, lambda tensors: tensors.update(theirs))
    edit_quantization(folder, dynamic={"-:lm_head": {}, r"+:.*\.down_proj": {"group_size": 16}})
    assert torch.equal(dequantized(folder)[DOWN], dequantized(finer)[DOWN])


def test_an_old_auto_gptq_folder(copy):
    folder = copy(GPTQ)
    expected = logprobs(folder)
    edit_tensors(folder, lambda tensors: tensors.update({f"{UP}.bias": torch.zeros(192, dtype=torch.float16)}))
    (folder / "model.safetensors").rename(folder / "gptq_model-4bit-64g.safetensors")
    edit_json(folder / "config.json", drop=["quantization_config"])
    edit_json(folder / "quantize_config.json", drop=["quant_method", "checkpoint_format"])
    assert torch.equal(logprobs(folder), expected)


def test_the_older_spellings_of_awq(copy):
    folder = copy(AWQ)
    expected = dequantized(folder)
    edit_json(
        folder / "config.json",
        quantization_config={"quant_method": "AWQ", "w_bit": 4, "q_group_size": 64, "version": "GEMM"},
    )
    assert_same_weights(dequantized(folder), expected)


@pytest.mark.parametrize(
    ("block", "weight_scale", "input_scale"),
    [
        (None, "weight_scale", "input_scale"),
        (None, "weight_scale_inv", "activation_scale"),
        ([48, 32], "weight_scale_inv", "input_scale"),
    ],
)
def test_quant_method_fp8(copy, block, weight_scale, input_scale):
    folder, expected = copy(FP8), {}

    def restate(tensors):
        for layer in [name.removesuffix(".weight_scale") for name in tensors if name.endswith(".weight_scale")]:
            codes = tensors[f"{layer}.weight"].float()
            del tensors[f"{layer}.weight_scale"]
            rows, columns = block or codes.shape
            scales = (1 + torch.rand(-(-len(codes) // rows), codes.shape[1] // columns)) / 2000
            tensors[f"{layer}.{weight_scale}"] = scales if block else scales[0, 0]
            tensors[f"{layer}.{input_scale}"] = torch.tensor(1.0)
            expected[layer] = codes * torch.kron(scales, torch.ones(rows, columns))[: len(codes)]

    edit_tensors(folder, restate)
    edit_json(folder / "config.json", quantization_config={"quant_method": "fp8", "weight_block_size": block})
    assert_same_weights(dequantized(folder), expected)
    assert logprobs(folder, quantization="fp8").isfinite().all()


@pytest.mark.parametrize(
    ("weights", "activations"),
    [
        ({"num_bits": 4, "symmetric": False, "strategy": "group", "group_size": 32}, None),
        ({"num_bits": 4, "strategy": "channel"}, None),
        ({"num_bits": 8, "strategy": "group", "group_size": 32}, None),
        ({"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "token", "dynamic": True}),
        ({"type": "float", "strategy": "tensor"}, {"type": "float", "strategy": "tensor"}),
        ({"type": "float", "strategy": "channel"}, {"type": "float", "strategy": "token", "dynamic": True}),
    ],
    ids=str,
)
@torch.no_grad()
def test_what_the_compressed_tensors_library_writes(original, tmp_path, weights, activations):
    model, expected = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32), {}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    apply_quantization_config(
        model, QuantizationConfig(config_groups={"all": group}, ignore=["lm_head", "re:.*k_proj"])
    )
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.uniform_(0.5 / 2 ** weights.get("num_bits", 10), 1 / 2 ** weights.get("num_bits", 10))
            if not weights.get("symmetric", True):
                module.weight_zero_point.random_(-8, 8)
            module.quantization_status = QuantizationStatus.FROZEN
            zeros = getattr(module, "weight_zero_point", None)
            expected[name] = fake_quantize(
                module.weight, module.weight_scale, zeros, module.quantization_scheme.weights
            )
        elif name.endswith("k_proj"):
            expected[name] = module.weight.clone()
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    for path in original.glob("tokenizer*"):
        (tmp_path / path.name).symlink_to(path)

    assert_same_weights(dequantized(tmp_path), expected)
    assert logprobs(tmp_path).isfinite().all()


def test_the_compressed_tensors_library_accepts_our_configs(variant):
    for settings in (PACKED, FP8, {"method": "none", "kv_cache_dtype": "fp8"}):
        parsed = QuantizationConfig.model_validate(quantization_config(variant(**settings).path))
        assert (parsed.kv_cache_scheme is not None) == ("kv_cache_dtype" in settings)


def change(suffix, function):
    return lambda tensors: tensors.update({f"{DOWN}.{suffix}": function(tensors[f"{DOWN}.{suffix}"]).contiguous()})


@pytest.mark.parametrize(
    ("settings", "edit", "message"),
    [
        (AWQ, lambda tensors: tensors.pop(f"{DOWN}.qzeros"), f"lacks the tensor {DOWN}.qzeros"),
        (AWQ, change("qweight", lambda tensor: tensor[1:]), rf"{DOWN}.qweight .* has shape \[191, 8\]"),
        (AWQ, change("qweight", torch.Tensor.float), f"{DOWN}.qweight .* is float32"),
        (AWQ, change("scales", lambda tensor: tensor / 0), f"{DOWN}.scales .* not finite"),
        (GPTQ, change("g_idx", lambda tensor: tensor + 1), f"{DOWN}.g_idx .* groups of 64"),
        (PACKED, change("weight_shape", lambda tensor: tensor + 1), rf"{DOWN}.weight_shape .* is \[65, 193\]"),
        (PACKED, lambda tensors: tensors.pop(f"{DOWN}.weight_zero_point"), f"lacks the tensor {DOWN}.weight_zero"),
        (FP8, lambda tensors: tensors.pop(f"{DOWN}.weight_scale"), f"lacks the tensor {DOWN}.weight_scale"),
        (FP8, change("weight", lambda tensor: tensor.fill_(torch.nan)), f"{DOWN}.weight .* not finite"),
        (
            FP8,
            lambda tensors: tensors.update({"model.layers.0.self_attn.k_scale": torch.zeros(1)}),
            "k_scale .* positive",
        ),
    ],
)
def test_a_damaged_tensor_is_named(copy, settings, edit, message):
    edit_tensors(folder := copy(settings), edit)
    with pytest.raises(CheckpointError, match=message):
        LLM(str(folder))


def group(**weights):
    return {"config_groups": {"all": {"targets": ["Linear"], "weights": {"num_bits": 4, "group_size": 64} | weights}}}


@pytest.mark.parametrize(
    ("settings", "changes", "message"),
    [
        (AWQ, {"quant_method": "bitsandbytes"}, "quant_method 'bitsandbytes' is not supported"),
        (AWQ, {"version": "gemv"}, "version 'gemv' is not supported"),
        (AWQ, {"bits": 3}, "bits 3 is not supported"),
        (AWQ, {"group_size": 32}, r"qzeros .* config.json implies \[2, 8\]"),
        (AWQ, {"group_size": "64"}, "group_size must be"),
        (GPTQ, {"bits": 2}, "bits 2 is not supported"),
        (GPTQ, {"checkpoint_format": "marlin"}, "checkpoint_format 'marlin' is not supported"),
        (GPTQ, {"checkpoint_format": "gptq_v2"}, "checkpoint_format names the wrong version"),
        (GPTQ, {"dynamic": {"(": {}}}, "dynamic has the bad pattern"),
        (PACKED, {"format": "mxfp6-pack-quantized"}, "format 'mxfp6-pack-quantized' is not supported"),
        (PACKED, {"format": "nvfp4-pack-quantized"} | group(), "type 'int' is not supported"),
        (PACKED, {"format": "nvfp4-pack-quantized"} | group(type="float"), "group_size 64 is not supported"),
        (PACKED, {"ignore": "lm_head"}, "ignore must be a list"),
        (PACKED, group(num_bits=3), "num_bits 3 is not supported"),
        (PACKED, group(strategy="tensor_group"), "strategy 'tensor_group' is not supported"),
        (PACKED, group(symmetric=False, actorder="group"), "lacks the tensor .*weight_g_idx"),
        (PACKED, group(symmetric=True), "weight_zero_point .* symmetric"),
        (PACKED, {"config_groups": ["all"]}, "quantization_config .* is malformed"),
        (PACKED, {"transform_config": {"config_groups": {"v": {}}}}, "transform_config"),
        (PACKED, {"kv_cache_scheme": {"num_bits": 4, "type": "int"}}, "kv_cache_scheme"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_an_unsupported_setting_is_named(copy, settings, changes, message):
    edit_quantization(folder := copy(settings), **changes)
    with pytest.raises(CheckpointError, match=message):
        LLM(str(folder))


def test_the_quantization_setting_is_checked_against_the_checkpoint(variant, original):
    awq = str(variant(**AWQ).path)
    assert LLM(awq, quantization="awq_marlin")
    with pytest.raises(ConfigError, match=r"quantization is gptq, but .* is quantized as awq"):
        LLM(awq, quantization="gptq")
    with pytest.raises(ConfigError, match=r"quantization is awq, but .* is not quantized"):
        LLM(str(original), quantization="awq")


@pytest.mark.parametrize("method", ["rtn", "int8", "fp8"])
def test_quantizing_at_load_equals_quantizing_beforehand(variant, original, method):
    assert torch.equal(logprobs(original, quantization=method), logprobs(variant(method=method).path))
