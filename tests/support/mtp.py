"""Tiny models with an MTP layer under its published names, and that layer as transformers runs it."""

import json

import torch
from transformers import AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.shrunk import save_shrunk, split_experts
from tests.support.tiny_models import edit_tensors


def save_with_mtp(folder, name, **changes):
    """The layer has the tensors of the model's last, with other values. Its experts are not stacked, as published."""
    config = json.loads((save_shrunk(folder, name, **changes) / "config.json").read_text())
    config, is_qwen = config.get("text_config", config), name.startswith("qwen")
    count, hidden = config["num_hidden_layers"], config["hidden_size"]
    if is_qwen:
        last, own = f"model.language_model.layers.{count - 1}.", "mtp.layers.0."
        fc, norms = "mtp.fc", ["mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"]
    else:
        last, own = f"model.layers.{count - 1}.", f"model.layers.{count}."
        fc, norms = f"{own}eh_proj", [f"{own}enorm", f"{own}hnorm", f"{own}shared_head.norm"]

    def add(tensors):
        shapes = {key.replace(last, own): tensor.shape for key, tensor in tensors.items() if key.startswith(last)}
        shapes |= {f"{fc}.weight": (hidden, 2 * hidden)} | {f"{norm}.weight": (hidden,) for norm in norms}
        layer = {}
        for key, size in shapes.items():
            mean, spread = (float(not is_qwen), 0.2) if "norm" in key else (0, 0.1)  # Qwen adds 1 to its norms
            layer[key] = torch.empty(size).normal_(mean, spread).bfloat16()
        split_experts(layer)
        tensors |= layer
        if not is_qwen:
            tensors[f"{own}embed_tokens.weight"] = tensors["model.embed_tokens.weight"].clone()
            tensors[f"{own}shared_head.head.weight"] = tensors["lm_head.weight"].clone()

    edit_tensors(folder, add)
    return folder


def announce_mtp(model):
    """transformers has the layer for any family, but its configs of Qwen3.5 do not ask for it."""
    model.config.num_mtp_layers = 1
    if getattr(model.config, "layer_types", None):
        model.config.mtp_layer_types = ["full_attention"]
    else:  # it expects the published number of layers
        model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{model.config.num_hidden_layers}.*"]
    return model


def load_reference(folder):
    model = announce_mtp(AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32))
    return model, MtpModel.from_pretrained(model).eval()


def run_mtp(mtp, tokens, hidden):
    """Each token goes with the hidden state of the position before it. Both are batches."""
    positions = torch.arange(1, 1 + tokens.shape[1]).expand(len(tokens), -1)
    return mtp.forward_layer(0, hidden, positions, None, input_ids=tokens)


@torch.no_grad()
def reference_logits(model, mtp, committed, drafted):
    """For the token after the drafted ones. For each of those, the layer's own output stands in for the target's."""
    tokens = torch.tensor([committed + drafted])
    hidden = model.model(tokens[:, : len(committed) - 1], use_cache=False).last_hidden_state
    for _ in range(1 + len(drafted)):
        hidden = torch.cat([hidden, run_mtp(mtp, tokens[:, 1 : 1 + hidden.shape[1]], hidden)[:, -1:]], dim=1)
    return model.lm_head(hidden[0, -1])
