"""The mean gap in logprobs between two ways of running a checkpoint, on the first 400 tokens of a text.

python -m tests.measurements.logprob_gap CHECKPOINT TEXT          with and without rounded activations
python -m tests.measurements.logprob_gap CHECKPOINT TEXT URL      specserve against a vLLM server on that checkpoint
"""

import sys
from pathlib import Path

import httpx
import torch

from specserve.models.checkpoint import Checkpoint
from tests.support.variants import logprobs


def served_logprobs(url, folder, tokens):
    body = {"model": folder, "prompt": tokens, "max_tokens": 1, "prompt_logprobs": 0}
    (choice,) = httpx.post(f"{url}/v1/completions", json=body, timeout=600).raise_for_status().json()["choices"]
    steps = zip(tokens[1:], choice["prompt_logprobs"][1:], strict=True)
    return torch.tensor([step[str(token)]["logprob"] for token, step in steps])


def main(folder, text, url=None):
    tokens = Checkpoint(folder).tokenizer.encode(Path(text).read_text()[:10_000], True)[:400]
    settings = {"max_model_len": 512, "spec_method": "none"}
    ours = logprobs(folder, tokens, quantize_activations=False, **settings)
    other = served_logprobs(url, folder, tokens) if url else logprobs(folder, tokens, **settings)
    print(f"{float((ours - other).abs().mean()):.4f}")


if __name__ == "__main__":
    main(*sys.argv[1:])
