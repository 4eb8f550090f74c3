from dataclasses import replace

import pytest
import torch

from tests.support.adapters import save_adapter

TOKENS = [3 + 11 * place % 280 for place in range(70)]


@pytest.fixture(scope="package")
def adapters(tiny, tmp_path_factory):
    """Of the tiny model, by name. They differ in rank and in the modules that they change."""
    options = {
        "wide": {"r": 24, "use_rslora": True, "lora_alpha": 4},
        "attention": {"r": 3, "target_modules": ["q_proj", "v_proj"]},
        "mixed": {"rank_pattern": {"up_proj": 5, r"layers\.0\.self_attn\.k_proj": 17}, "alpha_pattern": {"o_proj": 3}},
    }
    folder = tmp_path_factory.mktemp("adapters")
    return {name: save_adapter(tiny, folder / name, seed, **own) for seed, (name, own) in enumerate(options.items())}


def with_lora(rig, lora, prompt=TOKENS, **params):
    return replace(rig.request(prompt, **params), lora=lora)


def logprobs(rig, lora=None, tokens=TOKENS):
    ((reply,),) = rig.run([with_lora(rig, lora, tokens, max_tokens=0, prompt_logprobs=0)])
    return torch.tensor([score.logprob for score in reply.prompt_scores if score])
