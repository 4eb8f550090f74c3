"""A tiny Gemma 4 with a random assistant, and that assistant as transformers runs it."""

import json

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.tiny_models import VOCAB, save_tiny_model

WINDOW = 11
_SLIDING, _FULL = "sliding_attention", "full_attention"
_ATTENTION = {
    **{"head_dim": 16, "global_head_dim": 32, "num_key_value_heads": 2, "sliding_window": WINDOW},
    **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "max_position_embeddings": 512},
    "rope_parameters": {
        _FULL: {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 1000.0},
        _SLIDING: {"rope_type": "default", "rope_theta": 100.0},
    },
}
LARGE = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
# The last two layers share KV, so the assistant reads that of earlier ones.
SMALL = {"num_kv_shared_layers": 2, "hidden_size_per_layer_input": 16, "vocab_size_per_layer_input": VOCAB}


def save_gemma4(folder, layer_types=(_SLIDING, _FULL) * 3, **settings):
    shape = json.loads(json.dumps(_ATTENTION)) | {"intermediate_size": 96, "num_hidden_layers": len(layer_types)}
    return save_tiny_model(folder, "gemma4_text", spread=0.1, layer_types=list(layer_types), **shape | settings)


def save_assistant(folder, is_clustered=False, layer_types=(_SLIDING, _SLIDING, _FULL), **settings):
    text = json.loads(json.dumps(_ATTENTION)) | {"model_type": "gemma4_text", "vocab_size": VOCAB, "hidden_size": 32}
    text |= {"intermediate_size": 64, "num_attention_heads": 2}
    text |= {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)} | settings
    clusters = {"use_ordered_embeddings": is_clustered, "num_centroids": 20, "centroid_intermediate_top_k": 6}
    torch.manual_seed(4)
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model("gemma4_assistant", text_config=text, backbone_hidden_size=64, **clusters)
    )
    for name, tensor in model.state_dict().items():
        if name.endswith("token_ordering"):
            tensor.copy_(torch.randperm(VOCAB))
        else:
            tensor.normal_(*((1, 0.2) if tensor.ndim == 1 else (0, 0.1)))
    model.bfloat16().save_pretrained(folder)
    return folder


def load_reference(target, assistant):
    return [AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32) for folder in (target, assistant)]


@torch.no_grad()
def reference_logits(model, assistant, committed, drafted):
    """For the token after the drafted ones, by the loop of transformers' SinglePositionMultiTokenCandidateGenerator."""
    output = model.model(torch.tensor([committed[:-1]]), use_cache=False, return_shared_kv_states=True)
    hidden, states = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
    states[_SLIDING] = tuple(part[:, :, 1 - WINDOW :] for part in states[_SLIDING])  # what its sliding cache keeps
    for token in [committed[-1], *drafted]:
        output = assistant(
            inputs_embeds=torch.cat([model.get_input_embeddings()(torch.tensor([[token]])), hidden], dim=-1),
            position_ids=torch.tensor([[len(committed) - 1]]),
            shared_kv_states=states,
        )
        hidden = output.last_hidden_state
    logits = output.logits[0, 0]
    # It gives the tokens outside the chosen clusters a logit just below all others, and we rule them out.
    return logits.masked_fill(logits == logits.min(), -torch.inf) if assistant.masked_embedding else logits
