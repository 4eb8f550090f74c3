"""Random draft heads for the tiny models, in each published layout."""

import json
from pathlib import Path

import torch
from safetensors.torch import save_file

from tests.support.tiny_models import VOCAB

HIDDEN, HEAD_DIM, MLP = 64, 16, 96
LAYERS = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": MLP,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": HEAD_DIM,
    "max_position_embeddings": 16,  # of its training; the target's count
    "rope_parameters": {"rope_type": "default", "rope_theta": 500.0},
}


def _layer(prefix, inputs, family, width=HIDDEN):
    shapes = {
        "self_attn.q_proj": (HIDDEN, inputs),
        "self_attn.k_proj": (2 * HEAD_DIM, inputs),
        "self_attn.v_proj": (2 * HEAD_DIM, inputs),
        "self_attn.o_proj": (width, HIDDEN),
        "mlp.gate_proj": (MLP, width),
        "mlp.up_proj": (MLP, width),
        "mlp.down_proj": (width, MLP),
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
    } | ({"self_attn.q_norm": (HEAD_DIM,), "self_attn.k_norm": (HEAD_DIM,)} if family == "qwen3" else {})
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _save(folder, config, shapes, draft_vocab, width=HIDDEN):
    torch.manual_seed(3)
    shapes |= {"norm": (width,)} | ({"lm_head": (draft_vocab, width)} if draft_vocab else {})
    tensors = {f"{name}.weight": torch.randn(shape) * 0.15 + (len(shape) == 1) for name, shape in shapes.items()}
    if draft_vocab and draft_vocab < VOCAB:
        tokens = torch.randperm(290)[:draft_vocab].sort().values
        tensors |= {"d2t": tokens - torch.arange(draft_vocab), "t2d": torch.isin(torch.arange(VOCAB), tokens)}
    Path(folder).mkdir(exist_ok=True)
    save_file(tensors, Path(folder) / "model.safetensors", {"format": "pt"})
    (Path(folder) / "config.json").write_text(json.dumps(config))
    return str(folder)


def save_eagle3(folder, layout="original", taps=None, family="llama", layers=1, draft_vocab=100, **switches):
    first, count = "midlayer" if layout == "original" else "layers.0", len(taps or range(3))
    shapes = _layer(first, 2 * HIDDEN, family) | {f"{first}.hidden_norm": (HIDDEN,), "fc": (HIDDEN, count * HIDDEN)}
    for layer in range(1, layers):
        shapes |= _layer(f"layers.{layer}", HIDDEN, family)
    shapes |= {"input_norm": (count * HIDDEN,)} if switches.get("norm_before_fc") else {}
    shapes |= {f"fc_norm.{tap}": (HIDDEN,) for tap in range(count) if switches.get("fc_norm")}
    own, key = LAYERS | {"model_type": family, "num_hidden_layers": layers}, "eagle_aux_hidden_state_layer_ids"
    if layout == "original":
        tapped = {"eagle_config": {key: [tap - 1 for tap in taps]}} if taps else {}
        config = own | {"architectures": ["LlamaForCausalLM"]} | tapped
    else:
        config = {"speculators_model_type": "eagle3", "transformer_layer_config": own, key: taps} | switches
        shapes["embed_tokens"] = (VOCAB, HIDDEN)
    return _save(folder, config | {"draft_vocab_size": draft_vocab}, shapes, draft_vocab)


def save_narrow_eagle3(folder, taps, width=32):
    shapes = _layer("layers.0", 2 * width, "llama", width) | {"layers.0.hidden_norm": (width,)}
    shapes |= {"fc": (width, len(taps) * HIDDEN), "embed_tokens": (VOCAB, width)}
    own = LAYERS | {"model_type": "llama", "num_hidden_layers": 1, "hidden_size": width}
    config = {"speculators_model_type": "eagle3", "transformer_layer_config": own, "target_hidden_size": HIDDEN}
    return _save(
        folder, config | {"eagle_aux_hidden_state_layer_ids": taps, "draft_vocab_size": 100}, shapes, 100, width
    )


def save_dflash(folder, target_layers, layout="original", taps=None, window=None, **more):
    shapes = _layer("layers.0", HIDDEN, "qwen3") | _layer("layers.1", HIDDEN, "qwen3")
    shapes |= {"fc": (HIDDEN, len(taps or range(2)) * HIDDEN), "hidden_norm": (HIDDEN,)}
    own = LAYERS | {"model_type": "qwen3", "num_hidden_layers": 2}
    if window:
        own |= {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": window}
        own["use_sliding_window"] = True
    if layout == "original":
        tapped = {"target_layer_ids": [tap - 1 for tap in taps]} if taps else {}
        config = own | {"architectures": ["DFlashDraftModel"], "num_target_layers": target_layers}
        config["dflash_config"] = {"mask_token_id": 299} | tapped
    else:
        config = {"speculators_model_type": "dflash", "transformer_layer_config": own, "mask_token_id": 299}
        config |= {"aux_hidden_state_layer_ids": taps, "draft_vocab_size": 100}
    return _save(folder, config | {"block_size": 5} | more, shapes, config.get("draft_vocab_size"))
