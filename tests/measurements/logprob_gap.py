"""The mean gap in logprobs between two ways of running a checkpoint, on the first 400 tokens of a text.

python -m tests.measurements.logprob_gap CHECKPOINT TEXT ORIGINAL   us, without and with rounded activations, against
                                                                   transformers in FP32 on the same weights
python -m tests.measurements.logprob_gap CHECKPOINT TEXT URL        us against a vLLM server on that checkpoint
"""

import sys
from pathlib import Path

import httpx
import torch
from transformers import AutoModelForCausalLM

from specserve.models.checkpoint import Checkpoint
from tests.support.variants import dequantized, logprobs


def served_logprobs(url, folder, tokens):
    body = {"model": folder, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    (choice,) = httpx.post(f"{url}/v1/completions", json=body, timeout=600).raise_for_status().json()["choices"]
    steps = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
    return torch.tensor([step[str(token)]["logprob"] for token, step in steps])


@torch.no_grad()
def reference_logprobs(original, folder, tokens):
    model, ids = AutoModelForCausalLM.from_pretrained(original, dtype=torch.float32), torch.tensor(tokens)
    for name, weight in dequantized(folder).items():
        model.get_submodule(name).weight.data = weight
    return model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]


def main(folder, text, other):
    """The reference fits `rtn` and the 8-bit methods, which change no tensor but the matrices."""
    tokens = Checkpoint(folder).tokenizer.encode(Path(text).read_text()[:10_000], True)[:400]
    is_server, settings = other.startswith("http"), {"max_model_len": 512, "spec_method": "none"}
    theirs = (served_logprobs if is_server else reference_logprobs)(other, folder, tokens)
    for rounds in (False,) if is_server else (False, True):
        ours = logprobs(folder, tokens, quantize_activations=rounds, **settings)
        print(f"{float((ours - theirs).abs().mean()):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
