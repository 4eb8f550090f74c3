"""Quantized checkpoints: the kinds that we write, and ways to look into one."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM

from specserve import LLM, SamplingParams
from specserve.models.checkpoint import Checkpoint
from specserve_kernels.quantized import QuantizedMatrix
from tests.support.tiny_models import edit_json

KINDS = {
    "auto": {},
    "auto-as-gptq": {"format": "gptq", "symmetric": False, "group_size": 32},
    "awq": {"method": "awq"},
    "gptq": {"method": "gptq", "format": "gptq"},
    "rtn-symmetric": {"method": "rtn", "symmetric": True, "group_size": 16},
    "int8": {"method": "int8"},
    "int8-asymmetric": {"method": "int8", "symmetric": False, "group_size": 32},
    "fp8": {"method": "fp8"},
    "nvfp4": {"method": "nvfp4"},
    "mxfp4": {"method": "mxfp4"},
    "awq-fp8-kv": {"method": "awq", "kv_cache_dtype": "fp8"},
    "fp8-kv": {"method": "none", "kv_cache_dtype": "fp8"},
}
EACH_KIND = pytest.mark.parametrize("settings", KINDS.values(), ids=KINDS)
TOKENS = [(7 * index**2 + 3) % 280 + 3 for index in range(150)]


def matrices(folder):
    """Every matrix of the layers, as the engine reads it."""
    checkpoint = Checkpoint(str(folder))
    return {
        (layer := f"model.layers.{index}.{name}"): checkpoint.format.matrix(checkpoint.tensors, layer, outputs, inputs)
        for index, shape in enumerate(checkpoint.model_config.layers)
        for name, (inputs, outputs, _) in shape.matrices.items()
    }


def dequantized(folder):
    found = matrices(folder)
    return {name: m.dequantize() if isinstance(m, QuantizedMatrix) else m.float() for name, m in found.items()}


def logprobs(folder, tokens=TOKENS, **settings):
    params = SamplingParams(max_tokens=0, prompt_logprobs=0)
    (output,) = LLM(str(folder), **settings).generate([tokens], params, use_tqdm=False)
    return torch.tensor(
        [step[token].logprob for token, step in zip(tokens[1:], output.prompt_logprobs[1:], strict=True)]
    )


def quantization_config(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_quantization(folder, **changes):
    edit_json(folder / "config.json", quantization_config=quantization_config(folder) | changes)


def weight_bytes(folder):
    return (folder / "model.safetensors").read_bytes()


@torch.no_grad()
def logprobs_in_transformers(original, weights):
    model = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32)
    for name, weight in weights.items():
        model.get_submodule(name).weight.copy_(weight)
    tokens = torch.tensor(TOKENS)
    return model(tokens[None]).logits[0, :-1].log_softmax(1).gather(1, tokens[1:, None])[:, 0]
