"""A random assistant for a tiny Gemma 4, and that assistant as transformers runs it."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.shrunk import shrunk_config
from tests.support.tiny_models import VOCAB

_SLIDING, _FULL = "sliding_attention", "full_attention"
_OWN = {
    **{"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "final_logit_softcapping": None},
    **{"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0, "num_kv_shared_layers": 0},
    **{"enable_moe_block": False, "use_double_wide_mlp": False},
}


def save_assistant(folder, target, is_clustered=False, layer_types=(_SLIDING, _SLIDING, _FULL), **changes):
    """`target` is the name of a shrunk Gemma 4."""
    text = shrunk_config(target, **changes)["text_config"]
    stated = {"backbone_hidden_size": text["hidden_size"], "use_ordered_embeddings": is_clustered}
    stated |= {"num_centroids": 20, "centroid_intermediate_top_k": 6}
    text |= _OWN | {"num_hidden_layers": len(layer_types), "layer_types": list(layer_types)}
    torch.manual_seed(4)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("gemma4_assistant", text_config=text, **stated))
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
    target = model.get_decoder()
    output = target(torch.tensor([committed[:-1]]), use_cache=False, return_shared_kv_states=True)
    hidden, states = output.last_hidden_state[:, -1:], dict(output.shared_kv_states)
    kept = target.config.sliding_window - 1  # by its sliding cache
    states[_SLIDING] = tuple(part[:, :, -kept:] for part in states[_SLIDING])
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
