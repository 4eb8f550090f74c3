"""Runs in the oracles' own environment: autoawq and auto-gptq unpack our checkpoints, and pack some of their own.

usage: oracle.py JOBS.json     each job is [function, folder, result file, settings]
"""

import json
import sys
from pathlib import Path

import torch
from auto_gptq.nn_modules.qlinear.qlinear_cuda import QuantLinear
from awq.modules.linear.gemm import WQLinear_GEMM
from awq.utils.packing_utils import dequantize_gemm
from safetensors.torch import load_file, save_file


def gptq_weight(layer):
    return layer(torch.eye(layer.infeatures)).T


def unpack(folder):
    """Each matrix, by its layer's name."""
    tensors = load_file(folder / "model.safetensors")
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    weights = {}
    for name in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        qweight, qzeros, scales = (tensors[f"{name}.{part}"] for part in ("qweight", "qzeros", "scales"))
        if config["quant_method"] == "awq":
            weights[name] = dequantize_gemm(qweight, qzeros, scales.float(), 4, config["group_size"]).T
        else:
            layer = QuantLinear(4, config["group_size"], 8 * len(qweight), qweight.shape[1], bias=False)
            layer.load_state_dict({part: tensors[f"{name}.{part}"] for part in layer.state_dict()})
            weights[name] = gptq_weight(layer.float())
    return weights


def pack(folder, method, bits, group_size, shuffled):
    """The model's tensors with random matrices, and under "expected." the weights that were packed."""
    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name in [name.removesuffix(".weight") for name in tensors if name.endswith("_proj.weight")]:
        outputs, inputs = tensors.pop(f"{name}.weight").shape
        size = inputs if group_size == -1 else group_size
        groups = (torch.randperm(inputs) if shuffled else torch.arange(inputs)) // size
        scales = ((1 + torch.rand(outputs, inputs // size)) / 2 ** (bits + 3)).half().float()
        zeros = torch.randint(int(method == "gptq"), 2**bits, scales.shape).float()  # auto-gptq cannot write a 0
        linear = torch.nn.Linear(inputs, outputs, bias=False)
        linear.weight.data = (torch.randint(2**bits, (outputs, inputs)) - zeros[:, groups]) * scales[:, groups]
        tensors[f"expected.{name}"] = linear.weight.data.clone()
        if method == "awq":
            layer = WQLinear_GEMM.from_linear(
                linear, bits, size, scales=scales.T.contiguous(), zeros=zeros.T.contiguous()
            )
        else:
            layer = QuantLinear(bits, group_size, inputs, outputs, bias=False)
            layer.pack(linear, scales, zeros, groups.int())
        tensors |= {f"{name}.{part}": tensor for part, tensor in layer.state_dict().items()}
    return tensors


if __name__ == "__main__":
    for function, folder, result, settings in json.loads(Path(sys.argv[1]).read_text()):
        with torch.no_grad():
            found = {"pack": pack, "unpack": unpack}[function](Path(folder), **settings)
        save_file({name: tensor.contiguous() for name, tensor in found.items()}, result)
