"""FP4 checkpoints, as the compressed-tensors library writes and decompresses them."""

from functools import cache

import pytest
import torch
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.mx_utils import decompress_mx_scale
from compressed_tensors.compressors.nvfp4.helpers import unpack_fp4_from_uint8
from compressed_tensors.quantization import (
    QuantizationConfig,
    QuantizationStatus,
    apply_quantization_config,
    dequantize,
    preset_name_to_scheme,
)
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from specserve import LLM, CheckpointError
from specserve.checkpoint.formats.mxfp4 import Mxfp4
from specserve.checkpoint.tensors import TensorReader
from specserve.models.sharding import can_shard_inputs, shard_inputs
from specserve_kernels.quantized import FLOAT8
from tests.quant.test_formats import DOWN, assert_same_weights, change
from tests.support.engines import Rig
from tests.support.schedules import check_random_schedules
from tests.support.tiny_models import edit_tensors, linked_copy
from tests.support.variants import dequantized, logprobs, logprobs_in_transformers, matrices

MIXED = {"NVFP4": "re:.*(up|gate)_proj", "MXFP4A16": "re:.*down_proj", "FP8_DYNAMIC": "re:.*self_attn"}
KINDS = {name: {name: "Linear"} for name in ("NVFP4", "NVFP4A16", "MXFP4", "MXFP4A16")} | {"mixed": MIXED}


def calibrate(module):
    arguments, weight, global_scale = module.quantization_scheme.weights, module.weight, None
    if hasattr(module, "weight_global_scale"):
        global_scale = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
    if hasattr(module, "input_global_scale"):
        module.input_global_scale.fill_(300)
    groups = weight.unflatten(1, (-1, arguments.group_size or weight.shape[1]))
    module.weight_scale.copy_(calculate_qparams(groups.amin(2), groups.amax(2), arguments, global_scale)[0])
    module.quantization_status = QuantizationStatus.FROZEN


@pytest.fixture(scope="module")
def written(original, tmp_path_factory):
    """Gives a checkpoint's folder, and the model as the library has decompressed it."""

    @cache
    @torch.no_grad()
    def write(kind):
        model, folder = AutoModelForCausalLM.from_pretrained(original), tmp_path_factory.mktemp(kind)
        groups = {name: preset_name_to_scheme(name, [target]) for name, target in KINDS[kind].items()}
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
        for module in model.modules():
            if hasattr(module, "weight_scale"):
                calibrate(module)
        compressor = ModelCompressor.from_pretrained_model(model)
        compressor.compress_model(model)
        model.save_pretrained(folder)
        compressor.update_config(folder)
        for path in original.glob("tokenizer*"):
            (folder / path.name).symlink_to(path)
        compressor.decompress_model(model)
        return folder, model

    return write


@pytest.mark.parametrize("kind", KINDS)
def test_the_values_are_those_of_the_librarys_decompression(written, original, kind):
    folder, model = written(kind)
    ours = dequantized(folder)
    # The library rounds its result to BF16.
    theirs = {name: model.get_submodule(name).weight for name in ours}
    assert_same_weights({name: weight.bfloat16() for name, weight in ours.items()}, theirs)

    expected = logprobs_in_transformers(original, ours)
    isa = "portable" if kind == "mixed" else None  # AVX-512 BF16 always rounds what FP8 weights multiply
    exact = logprobs(folder, dtype="float32", quantize_activations=False, cpu_isa=isa)
    rounded = logprobs(folder, dtype="float32")
    torch.testing.assert_close(exact, expected, atol=1e-4, rtol=0)
    assert 1e-4 < (rounded - expected).abs().mean() < 0.02


@pytest.mark.slow
def test_replies_are_bit_identical_under_random_schedules(written, original):
    folder = str(written("mixed")[0])
    seen = check_random_schedules({folder: Rig(folder, spec_method="none", threads=1)}, [str(original)], range(3))
    assert min(seen[event] for event in ("accepted", "rejected", "cached")) > 0, seen


def by_the_library(codes, scales, global_scale=None):
    """In FP32."""
    values = unpack_fp4_from_uint8(codes, len(codes), 2 * codes.shape[1], torch.float32)
    arguments = preset_name_to_scheme("NVFP4" if values.shape[1] == 16 * scales.shape[1] else "MXFP4", []).weights
    return dequantize(values, scales.float(), args=arguments, global_scale=global_scale, dtype=torch.float32)


def test_dividing_by_the_global_scale_gives_the_librarys_bits_in_fp32(written):
    folder, _ = written("NVFP4")
    stored, ours = load_file(folder / "model.safetensors"), dequantized(folder)
    suffixes = "packed", "scale", "global_scale"
    theirs = {name: by_the_library(*(stored[f"{name}.weight_{suffix}"] for suffix in suffixes)) for name in ours}
    assert_same_weights(ours, theirs)
    assert len({matrix.global_scale for matrix in matrices(folder).values()}) > 3


def test_gpt_oss_experts_are_read_one_by_one(tmp_path):
    generator, name = torch.Generator().manual_seed(0), "model.layers.0.mlp.experts.gate_up_proj"
    blocks = torch.randint(256, (3, 10, 2, 16), dtype=torch.uint8, generator=generator)
    scales = torch.randint(110, 130, (3, 10, 2), dtype=torch.uint8, generator=generator)
    save_file({f"{name}_blocks": blocks, f"{name}_scales": scales}, tmp_path / "model.safetensors")
    tensors = TensorReader(tmp_path)
    experts = Mxfp4({}).stacked_matrices(tensors, name, 3, 10, 64)
    tensors.refuse_unread()
    for matrix, codes, own in zip(experts, blocks, scales, strict=True):
        assert torch.equal(matrix.dequantize(), by_the_library(codes.flatten(1), decompress_mx_scale(own)))
    with pytest.raises(CheckpointError, match="has 80 inputs, and mxfp4 needs a multiple of 32"):
        Mxfp4({}).stacked_matrices(tensors, name, 3, 10, 80)


@pytest.mark.parametrize(("kind", "sizes"), [("NVFP4", [2, 3, 4, 6, 12]), ("MXFP4", [2, 3, 6])])
def test_inputs_are_sharded_only_between_groups(written, kind, sizes):
    matrix = matrices(written(kind)[0])[DOWN]
    assert [ranks for ranks in (2, 3, 4, 6, 8, 12) if can_shard_inputs(matrix, None, ranks)] == sizes
    shard = shard_inputs(matrix, None, slice(64, 128), torch.device("cpu"))
    assert torch.equal(shard.dequantize(), matrix.dequantize()[:, 64:128])


@pytest.mark.parametrize(
    ("kind", "edit", "message"),
    [
        ("NVFP4", change("weight_scale", lambda tensor: (-tensor.float()).to(FLOAT8)), "weight_scale .* negative"),
        ("NVFP4", change("weight_scale", lambda tensor: tensor.fill_(torch.nan)), "weight_scale .* not finite"),
        ("NVFP4", change("weight_scale", torch.Tensor.float), "weight_scale .* is float32"),
        ("NVFP4", change("weight_global_scale", torch.zeros_like), "weight_global_scale .* positive"),
        ("NVFP4", lambda tensors: tensors.pop(f"{DOWN}.weight_global_scale"), "lacks the tensor .*global_scale"),
        ("MXFP4", change("weight_scale", lambda tensor: tensor.fill_(255)), "weight_scale .* not finite"),
        ("MXFP4", change("weight_packed", lambda tensor: tensor[:, 1:]), r"weight_packed .* has shape \[64, 95\]"),
    ],
)
def test_a_damaged_tensor_is_named(written, tmp_path, kind, edit, message):
    edit_tensors(linked_copy(written(kind)[0], tmp_path), edit)
    with pytest.raises(CheckpointError, match=message):
        LLM(str(tmp_path))
