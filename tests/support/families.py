"""A tiny random model of each architecture beyond Llama's, and how to find out what transformers makes of it."""

import base64
import json

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import save_tiny_model

_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_LATENT = _EXPERTS | {
    **{"n_routed_experts": 6, "n_shared_experts": 2, "first_k_dense_replace": 1, "routed_scaling_factor": 1.5},
    **{"kv_lora_rank": 48, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 24, "num_key_value_heads": 4},
}
_YARN = {
    "rope_type": "yarn",
    "factor": 4.0,
    "original_max_position_embeddings": 128,
    "mscale": 0.7,
    "mscale_all_dim": 0.7,
}
GEMMA = {
    **{"head_dim": 32, "query_pre_attn_scalar": 20, "sliding_window": 19, "num_hidden_layers": 4},
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention", "sliding_attention"],
    "rope_parameters": {
        "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
        "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
    },
}
FAMILIES = {
    "mixtral": ("mixtral", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 37}),
    "qwen3-moe": (
        "qwen3_moe",
        _EXPERTS | {"num_experts": 8, "norm_topk_prob": True, "head_dim": 32, "mlp_only_layers": [0]},
    ),
    "deepseek-lite": ("deepseek_v2", _LATENT | {"q_lora_rank": None, "rope_parameters": _YARN | {"rope_theta": 1e4}}),
    "deepseek": ("deepseek_v2", _LATENT | {"q_lora_rank": 32}),
    "gemma3": ("gemma3_text", GEMMA),
}


def save_family(folder, name, **settings):
    family, shape = FAMILIES[name]
    return save_tiny_model(
        folder, family, **{"intermediate_size": 96, "spread": 0.1} | json.loads(json.dumps(shape)) | settings
    )


def as_first_qwen(qwen2, folder):
    """The same weights in the files of QWenLMHeadModel, with a tokenizer of bytes and a few words."""
    folder.mkdir()
    source, config = load_file(qwen2 / "model.safetensors"), json.loads((qwen2 / "config.json").read_text())
    tensors = {
        "transformer.wte.weight": source["model.embed_tokens.weight"],
        "lm_head.weight": source["lm_head.weight"],
    }
    tensors["transformer.ln_f.weight"] = source["model.norm.weight"]
    names = {"ln_1": "input_layernorm", "ln_2": "post_attention_layernorm", "attn.c_proj": "self_attn.o_proj"}
    names |= {"mlp.w1": "mlp.up_proj", "mlp.w2": "mlp.gate_proj", "mlp.c_proj": "mlp.down_proj"}
    for layer in range(config["num_hidden_layers"]):
        new, old = f"transformer.h.{layer}", f"model.layers.{layer}"
        tensors |= {f"{new}.{theirs}.weight": source[f"{old}.{ours}.weight"] for theirs, ours in names.items()}
        for kind in ("weight", "bias"):
            tensors[f"{new}.attn.c_attn.{kind}"] = torch.cat(
                [source[f"{old}.self_attn.{x}_proj.{kind}"] for x in "qkv"]
            )
    save_file(tensors, folder / "model.safetensors")
    stated = {
        name: config[name] for name in ("vocab_size", "hidden_size", "num_hidden_layers", "num_attention_heads")
    } | {
        **{"architectures": ["QWenLMHeadModel"], "model_type": "qwen", "auto_map": {"AutoConfig": "absent.QWenConfig"}},
        **{"intermediate_size": 2 * config["intermediate_size"], "kv_channels": 16, "seq_length": 400, "no_bias": True},
        **{"layer_norm_epsilon": 1e-6, "rotary_emb_base": 10000, "rotary_pct": 1.0, "use_dynamic_ntk": True},
    }
    (folder / "config.json").write_text(json.dumps(stated))
    pieces = [*(bytes([byte]) for byte in range(256)), b"he", b" t", b" the", b"th", b"er", b"her", b"12", b"\xc3\xa9"]
    lines = (f"{base64.b64encode(piece).decode()} {rank}\n" for rank, piece in enumerate(pieces))
    (folder / "qwen.tiktoken").write_text("".join(lines))
    return folder
