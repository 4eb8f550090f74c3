"""Published configs with their own keys and tiny sizes, and random checkpoints of them under the real tensor names."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from tests.support.tiny_models import VOCAB, byte_level_tokenizer

_SIZES = {"vocab_size": VOCAB, "hidden_size": 64, "num_attention_heads": 4, "max_position_embeddings": 512}

_QWEN_TEXT = _SIZES | {
    **{"attention_bias": False, "attn_output_gate": True, "dtype": "bfloat16", "eos_token_id": 2, "hidden_act": "silu"},
    **{"num_hidden_layers": 4, "full_attention_interval": 2, "layer_types": ["linear_attention", "full_attention"] * 2},
    **{"head_dim": 32, "num_key_value_heads": 2, "rms_norm_eps": 1e-6, "mlp_only_layers": []},
    **{"linear_conv_kernel_dim": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 16},
    **{"linear_num_key_heads": 2, "linear_num_value_heads": 4, "mamba_ssm_dtype": "float32"},
    **{"mtp_num_hidden_layers": 1, "mtp_use_dedicated_embeddings": False},
    "rope_parameters": {
        **{"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.25},
        **{"rope_type": "default", "rope_theta": 10_000_000},
    },
}
_QWEN_DENSE = _QWEN_TEXT | {"model_type": "qwen3_5_text", "intermediate_size": 96}
_QWEN_MOE = _QWEN_TEXT | {
    **{"model_type": "qwen3_5_moe_text", "num_experts": 8, "num_experts_per_tok": 3},
    **{"moe_intermediate_size": 32, "shared_expert_intermediate_size": 64},
}
_QWEN_VISION = {
    **{"deepstack_visual_indexes": [], "depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2},
    **{"num_position_embeddings": 4, "out_hidden_size": 64, "patch_size": 2},
}


def _qwen(architecture, text):
    model_type = text["model_type"].removesuffix("_text")
    return {
        **{"architectures": [architecture], "model_type": model_type, "tie_word_embeddings": False},
        **{"text_config": text, "vision_config": _QWEN_VISION | {"model_type": model_type}},
    }


CONFIGS = {
    "qwen3.5": _qwen("Qwen3_5ForConditionalGeneration", _QWEN_DENSE),
    "qwen3.5-moe": _qwen("Qwen3_5MoeForConditionalGeneration", _QWEN_MOE),
}


def shrunk_config(name, **changes):
    """`changes` are to the text model."""
    stated = json.loads(json.dumps(CONFIGS[name]))
    stated.get("text_config", stated).update(changes)
    return stated


def _randomize(model):
    """transformers starts norms and scalars at 1, biases at 0 and matrices so small that attention is uniform."""
    for name, tensor in model.state_dict().items():
        is_factor = "norm" in name or "scal" in name
        starts_at_one = bool((tensor == 1).all())
        tensor.normal_(*((float(starts_at_one), 0.2) if is_factor else (0, 0.1 if tensor.ndim > 1 else 0.5)))
        if name.endswith("A_log"):  # as in trained models, some heads remember hundreds of tokens
            tensor.copy_(torch.linspace(-5, 1, len(tensor)))
        elif name.endswith("conv1d.weight"):
            tensor.mul_(5)


def save_shrunk(folder, name, seed=0, **changes):
    folder, stated = Path(folder), shrunk_config(name, **changes)
    torch.manual_seed(seed)
    kind = AutoModelForImageTextToText if "text_config" in stated else AutoModelForCausalLM
    model = kind.from_config(AutoConfig.for_model(**json.loads(json.dumps(stated))), dtype=torch.float32)
    _randomize(model)
    tensors = {name: tensor.bfloat16() for name, tensor in model.state_dict().items()}
    if model.config.tie_word_embeddings:
        del tensors["lm_head.weight"]
    if stated["model_type"].startswith("qwen3_5"):
        tensors["mtp.norm.weight"] = torch.zeros(64)
    folder.mkdir(exist_ok=True)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    byte_level_tokenizer().save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(stated))
    return folder


def split_experts(tensors):
    """An edit of the tensors, from a stack of experts to one matrix each, as quantized checkpoints have them."""
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        module, _, kind = name.rpartition(".")
        kinds = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
        for expert, matrices in enumerate(tensors.pop(name)):
            for own, matrix in zip(kinds, matrices.chunk(len(kinds)), strict=True):
                tensors[f"{module}.{expert}.{own}.weight"] = matrix.clone()
