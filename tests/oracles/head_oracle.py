"""Runs with the packages speculators and dflash on its path: what their heads guess, from transformers' features.

usage: head_oracle.py JOBS.json     each job is [target, head, result file, [[committed, drafted], ...]]
"""

import json
import sys
from pathlib import Path

import torch
from dflash.model import DFlashDraftModel, extract_context_feature
from safetensors.torch import load_file
from speculators import SpeculatorModel, SpeculatorModelConfig, models
from speculators.models.utils import resolve_target_layer_ids
from transformers import AutoModelForCausalLM


def speculators_head(model_class, stated, tensors, target):
    config = model_class.config_class(**stated)
    config.transformer_layer_config._attn_implementation = "eager"
    head = model_class(config).eval()
    tensors.setdefault("embed_tokens.weight", target.get_input_embeddings().weight)
    missing = head.load_state_dict(tensors, strict=False)
    assert not missing.unexpected_keys
    assert all(name.startswith("verifier_") for name in missing.missing_keys), missing
    return head


def spread(logits, head, vocab):
    own = torch.arange(logits.shape[-1])
    whole = torch.full((*logits.shape[:-1], vocab), -torch.inf)
    whole[..., own if head.d2t is None else own + head.d2t] = logits
    return whole


def eagle3(folder, stated, tensors, target, hidden_states):
    if "transformer_layer_config" not in stated:
        # SpecForge reads hidden_states[layer + 1], where speculators reads hidden_states[layer].
        taps = {key: [layer + 1 for layer in layers] for key, layers in stated.get("eagle_config", {}).items()}
        own = {"draft_vocab_size": stated["draft_vocab_size"], **taps}
        stated = own | {"transformer_layer_config": stated}
        tensors = {name.replace("midlayer.", "layers.0."): tensor for name, tensor in tensors.items()}
    if "speculators_config" in stated:  # it is whole, so the package loads it as its users would
        config = SpeculatorModelConfig.from_pretrained(folder)
        config.transformer_layer_config._attn_implementation = "eager"
        head = SpeculatorModel.from_pretrained(folder, config=config, dtype=torch.float32).float().eval()
    else:
        head = speculators_head(models.Eagle3DraftModel, stated, tensors, target)
    steps = []
    head.lm_head.register_forward_hook(lambda module, inputs, logits: steps.append(logits[0]))
    taps = resolve_target_layer_ids(head.config.eagle_aux_hidden_state_layer_ids, target.name_or_path)

    def guess(committed, drafted):
        # Its forward is teacher-forced: a row's later steps read the tokens of the rows after it.
        tokens, states = torch.tensor([committed[1:] + drafted]), hidden_states(committed[:-1] + [0] * len(drafted))
        head(
            torch.cat([states[tap] for tap in taps], dim=-1),
            tokens,
            torch.zeros_like(tokens),
            ttt_steps=len(drafted) + 1,
        )
        return spread(steps[-1][len(committed) - 2], head, target.config.vocab_size)[None]

    return guess


def dflash(folder, target, hidden_states):
    head = DFlashDraftModel.from_pretrained(folder).eval()

    def guess(committed, _):
        block = torch.tensor([[committed[-1], *[head.mask_token_id] * (head.block_size - 1)]])
        hidden = head(
            position_ids=torch.arange(len(committed) - 1 + head.block_size)[None],
            noise_embedding=target.get_input_embeddings()(block),
            target_hidden=extract_context_feature(hidden_states(committed[:-1]), head.target_layer_ids),
        )
        return head.compute_logits(hidden[0, 1:], target.lm_head)

    return guess


def speculators_dflash(stated, tensors, target, hidden_states):
    head = speculators_head(models.DFlashDraftModel, stated, tensors, target)

    def guess(committed, _):
        tokens = torch.tensor([committed + [0] * head.block_size])
        states, anchor = hidden_states(tokens[0].tolist()), torch.arange(tokens.shape[1])[None] == len(committed) - 1
        features = torch.cat([states[tap] for tap in head.target_layer_ids], dim=-1)
        logits = head._backbone_forward(features, tokens, anchor, states[-1], torch.zeros_like(tokens), max_anchors=1)[
            1
        ]
        return spread(logits[0, int(not head.config.sample_from_anchor) :], head, target.config.vocab_size)

    return guess


def answers(target_folder, folder, questions):
    target = AutoModelForCausalLM.from_pretrained(target_folder, dtype=torch.float32)
    stated, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")

    last = []
    target.model.norm.register_forward_pre_hook(lambda module, inputs: last.append(inputs[0]))

    def hidden_states(tokens):
        """As vLLM gives them to the package: the last is before the final norm."""
        return (*target(torch.tensor([tokens]), output_hidden_states=True).hidden_states[:-1], last[-1])

    if "dflash_config" in stated:
        guess = dflash(folder, target, hidden_states)
    elif "mask_token_id" in stated:
        guess = speculators_dflash(stated, tensors, target, hidden_states)
    else:
        guess = eagle3(folder, stated, tensors, target, hidden_states)
    return [guess(*question) for question in questions]


if __name__ == "__main__":
    for target_folder, head_folder, result, questions in json.loads(Path(sys.argv[1]).read_text()):
        with torch.no_grad():
            torch.save(answers(target_folder, Path(head_folder), questions), result)
