"""How closely the engine's logprobs follow those of transformers in FP32."""

from collections.abc import Sequence

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from specserve.llm import LLM
from specserve.sampling_params import SamplingParams


def logprob_gaps(llm: LLM, reference: str, tokens: Sequence[int]) -> torch.Tensor:
    """For each token after the first, the absolute difference in nats. `reference` is a hub id or a folder."""
    (output,) = llm.generate(
        {"prompt_token_ids": tokens}, SamplingParams(max_tokens=0, prompt_logprobs=0), use_tqdm=False
    )
    scored = zip(tokens, output.prompt_logprobs or (), strict=True)
    ours = torch.tensor([logprobs[token].logprob for token, logprobs in scored if logprobs is not None])

    is_causal_lm = type(AutoConfig.from_pretrained(reference)) in MODEL_FOR_CAUSAL_LM_MAPPING  # Mistral 3 is none
    model = (AutoModelForCausalLM if is_causal_lm else AutoModelForImageTextToText).from_pretrained(
        reference, dtype=torch.float32
    )
    ids = torch.tensor(tokens)
    with torch.no_grad():
        theirs = -torch.nn.functional.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="none")
    return (ours - theirs).abs()
