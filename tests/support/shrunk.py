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


_DEEPSEEK = _SIZES | {
    **{"architectures": ["DeepseekV3ForCausalLM"], "model_type": "deepseek_v3", "torch_dtype": "bfloat16"},
    **{"attention_bias": False, "ep_size": 1, "hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False},
    **{"num_hidden_layers": 2, "first_k_dense_replace": 1, "moe_layer_freq": 1, "num_nextn_predict_layers": 1},
    **{"intermediate_size": 96, "moe_intermediate_size": 32, "n_routed_experts": 12, "n_shared_experts": 1},
    **{"num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "norm_topk_prob": True, "routed_scaling_factor": 2.5},
    **{"scoring_func": "sigmoid", "topk_method": "noaux_tc", "num_key_value_heads": 4, "v_head_dim": 16},
    **{"kv_lora_rank": 48, "q_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "rope_theta": 10000},
    "rope_scaling": {
        **{"type": "yarn", "factor": 4, "original_max_position_embeddings": 128},
        **{"beta_fast": 32, "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    },
}

_SLIDING, _FULL = "sliding_attention", "full_attention"
_GEMMA_TEXT = _SIZES | {
    **{"model_type": "gemma4_text", "dtype": "bfloat16", "attention_bias": False, "rms_norm_eps": 1e-6},
    **{"hidden_activation": "gelu_pytorch_tanh", "intermediate_size": 96, "final_logit_softcapping": 3.0},
    **{"num_hidden_layers": 4, "layer_types": [_SLIDING] * 3 + [_FULL], "sliding_window": 9},
    **{"head_dim": 16, "num_key_value_heads": 2, "global_head_dim": 64, "num_global_key_value_heads": 1},
    **{"attention_k_eq_v": True, "num_kv_shared_layers": 0, "use_double_wide_mlp": False},
    **{"enable_moe_block": False, "num_experts": None, "top_k_experts": None},
    **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": VOCAB},
    **{"tie_word_embeddings": True, "use_bidirectional_attention": "vision"},
    "rope_parameters": {
        _FULL: {"partial_rotary_factor": 0.25, "rope_theta": 1000000.0, "rope_type": "proportional"},
        _SLIDING: {"rope_theta": 10000.0, "rope_type": "default"},
    },
}
_GEMMA_MOE = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 32}
_GEMMA_SMALL = {
    **{"num_hidden_layers": 5, "layer_types": [_SLIDING, _SLIDING, _FULL, _SLIDING, _FULL], "num_kv_shared_layers": 2},
    **{"attention_k_eq_v": False, "num_global_key_value_heads": None, "global_head_dim": 32},
    **{"hidden_size_per_layer_input": 16, "use_double_wide_mlp": True, "use_bidirectional_attention": None},
}
_ENCODER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 8}


def _gemma(**changes):
    return {
        **{"architectures": ["Gemma4ForConditionalGeneration"], "model_type": "gemma4", "dtype": "bfloat16"},
        **{"text_config": _GEMMA_TEXT | changes, "audio_config": None, "tie_word_embeddings": True},
        "vision_config": _ENCODER
        | {"model_type": "gemma4_vision", "num_key_value_heads": 2, "position_embedding_size": 4},
    }


_GPT_OSS = _SIZES | {
    **{"architectures": ["GptOssForCausalLM"], "model_type": "gpt_oss", "attention_bias": True, "hidden_act": "silu"},
    **{"num_hidden_layers": 2, "layer_types": [_SLIDING, _FULL], "sliding_window": 9, "rms_norm_eps": 1e-5},
    **{"head_dim": 32, "num_key_value_heads": 2, "initial_context_length": 128, "tie_word_embeddings": False},
    **{"intermediate_size": 64, "num_local_experts": 6, "num_experts_per_tok": 2, "experts_per_token": 2},
    **{"swiglu_limit": 1.0, "rope_theta": 150000},
    "rope_scaling": {
        **{"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128},
        **{"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False},
    },
}

_LLAMA_LIKE = _SIZES | {
    **{"hidden_act": "silu", "intermediate_size": 96, "num_hidden_layers": 2, "num_key_value_heads": 2},
    **{"rms_norm_eps": 1e-5, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0},
}
_MINISTRAL3 = _LLAMA_LIKE | {
    **{"model_type": "ministral3", "head_dim": 32, "sliding_window": None, "tie_word_embeddings": True},
    "rope_parameters": {
        **{"rope_type": "yarn", "type": "yarn", "factor": 16.0, "original_max_position_embeddings": 32},
        **{"beta_fast": 32.0, "beta_slow": 1.0, "mscale": 1.0, "mscale_all_dim": 1.0, "rope_theta": 1000000.0},
        "llama_4_scaling_beta": 0.1,
    },
}
_MISTRAL3 = {
    **{"architectures": ["Mistral3ForConditionalGeneration"], "model_type": "mistral3", "dtype": "bfloat16"},
    **{"text_config": _MINISTRAL3, "vision_config": _ENCODER | {"model_type": "pixtral", "patch_size": 2}},
}
_PHI4_MINI = _LLAMA_LIKE | {
    **{"architectures": ["Phi3ForCausalLM"], "model_type": "phi3", "torch_dtype": "bfloat16", "rope_theta": 10000.0},
    **{"max_position_embeddings": 2048, "original_max_position_embeddings": 512, "sliding_window": 4096},
    **{"partial_rotary_factor": 0.75, "tie_word_embeddings": True, "attention_bias": False, "lm_head_bias": False},
    "rope_scaling": {
        "type": "longrope",
        "short_factor": [1, 1, 1.1, 1.2, 1.3, 1.4],
        "long_factor": [1, 2, 3, 5, 8, 13],
    },
}
_SMOLLM3 = _LLAMA_LIKE | {
    **{"architectures": ["SmolLM3ForCausalLM"], "model_type": "smollm3", "torch_dtype": "bfloat16"},
    **{"attention_bias": False, "mlp_bias": False, "rope_scaling": None, "rope_theta": 5000000.0},
    **{"layer_types": [_FULL] * 2, "no_rope_layer_interval": 2, "no_rope_layers": [1, 0]},
    **{"sliding_window": None, "use_sliding_window": False},
}

CONFIGS = {
    "qwen3.5": _qwen("Qwen3_5ForConditionalGeneration", _QWEN_DENSE),
    "qwen3.5-moe": _qwen("Qwen3_5MoeForConditionalGeneration", _QWEN_MOE),
    "deepseek-v3": _DEEPSEEK,
    "gemma4-moe": _gemma(**_GEMMA_MOE),
    "gemma4-small": _gemma(**_GEMMA_SMALL),
    "gpt-oss": _GPT_OSS,
    "ministral3": _MISTRAL3,
    "phi4-mini": _PHI4_MINI,
    "smollm3": _SMOLLM3,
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
        elif name.endswith("k_norm.weight") and model.config.model_type == "gemma4":  # it alone scales the scores
            tensor.mul_(0.25)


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
    if stated["model_type"].startswith("deepseek"):
        split_experts(tensors)
    if stated.get("num_nextn_predict_layers"):
        tensors[f"model.layers.{stated['num_hidden_layers']}.enorm.weight"] = torch.ones(64)
    if stated["model_type"] == "mistral3":  # its authors publish the older names
        older = {
            name: name.removeprefix("model.").replace("language_model.", "language_model.model.") for name in tensors
        }
        tensors = {older[name].replace("lm_head", "language_model.lm_head"): tensor for name, tensor in tensors.items()}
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


def as_mxfp4(tensors):
    """An edit of gpt-oss's tensors: random experts in MXFP4 take the place of the plain ones."""
    generator = torch.Generator().manual_seed(0)
    for name in [name for name in tensors if name.endswith(("experts.gate_up_proj", "experts.down_proj"))]:
        count, inputs, outputs = tensors.pop(name).shape
        groups = (count, outputs, inputs // 32)
        tensors[f"{name}_blocks"] = torch.randint(256, (*groups, 16), dtype=torch.uint8, generator=generator)
        tensors[f"{name}_scales"] = torch.randint(121, 124, groups, dtype=torch.uint8, generator=generator)
