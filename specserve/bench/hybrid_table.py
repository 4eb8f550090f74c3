"""A hybrid model beside a Llama of its size and beside transformers: `python -m specserve.bench.hybrid_table SHAPE`.

SHAPE is a folder with a config.json, such as `configs/shapes/qwen3.5-2b`. All weights are random.
"""

import argparse
import gc
import json
import random
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import mean, median

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specserve.config.engine import EngineConfig
from specserve.engine.input_processor import InputProcessor
from specserve.models.config import ModelConfig
from specserve.models.families import read_model_config
from specserve.sampling_params import SamplingParams
from specserve.speculation.drafter import Draft, Drafter
from specserve.startup.start import start_engine
from specserve_kernels.chunks import CHUNK

_VERIFIED = (4, 5)  # tokens in a step, the last sampled one among them
_STEPS = 2 * CHUNK  # so that each round has its share of the steps that store a state
_ROUNDS = 3
_HEAD_DIM, _QUERIES_PER_KV_HEAD, _MLP_MULTIPLE = 64, 4, 128


def llama_of_equal_size(config: ModelConfig) -> dict[str, object]:
    """It has the same vocabulary, width and depth. Its MLP makes up the number of weights."""
    hidden, layers, heads = config.hidden_size, len(config.layers), max(4, config.hidden_size // _HEAD_DIM)
    attention = 2 * hidden * hidden * (1 + 1 / _QUERIES_PER_KV_HEAD)
    mlp_size = (config.layer_parameters / layers - attention) / (3 * hidden)
    return {
        "model_type": "llama",
        "dtype": "bfloat16",
        "vocab_size": config.vocab_size,
        "max_position_embeddings": config.rope.max_positions,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": max(1, round(mlp_size / _MLP_MULTIPLE)) * _MLP_MULTIPLE,
        "num_attention_heads": heads,
        "num_key_value_heads": heads // _QUERIES_PER_KV_HEAD,
        "tie_word_embeddings": config.tied_head,
    }


class _Chain(Drafter):
    length = 0

    def propose(self, drafts: Sequence[Draft]) -> None:
        for draft in drafts:
            guess = None
            for token in range(self.length):
                guess = draft.add(token + 10, guess, 1.0)


class _Subject:
    def __init__(self, folder: Path, prompt_tokens: int, quantization: str | None) -> None:
        self._chain, self._prompt_tokens, most = _Chain(), prompt_tokens, max(_VERIFIED)
        config = EngineConfig(
            str(folder),
            load_format="dummy",
            quantization=quantization,
            max_model_len=prompt_tokens + (most + 1) * _STEPS,
            spec_method="ngram",
            spec_tokens=most - 1,
        )
        self.engine = start_engine(config, drafters=[self._chain])
        self.engine.runner.impose_acceptance(1.0)
        self._input_processor = InputProcessor(self.engine.info, self.engine.tokenizer)

    def _first_token(self, num_drafts: int) -> str:
        prompt = random.Random(0).choices(range(self.engine.info.num_tokens), k=self._prompt_tokens)
        length = (num_drafts + 2) * _STEPS
        params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True, max_spec_tokens=num_drafts)
        self.engine.add(request := self._input_processor.request(prompt, params))
        while not self.engine.step():
            pass
        return request.id

    def prefill_seconds(self) -> float:
        self.engine.reset_prefix_cache()
        started = time.perf_counter()
        request = self._first_token(0)
        seconds = time.perf_counter() - started
        self.engine.cancel({request})
        return seconds

    def step_seconds(self, num_tokens: int) -> float:
        """Of whole engine steps, in which every draft token is accepted."""
        self._chain.length = num_tokens - 1
        request, seconds = self._first_token(num_tokens - 1), []
        for _ in range(_STEPS):
            started = time.perf_counter()
            (update,) = self.engine.step()
            seconds.append(time.perf_counter() - started)
            assert len(update.tokens) == num_tokens
        self.engine.cancel({request})
        return mean(seconds)


def _engine_figures(shape: Path, prompt_tokens: int, quantization: str | None) -> float:
    """Prints them, and returns the hybrid model's time for the prefill. The two models take turns."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama_of_equal_size(read_model_config(shape))))
        subjects = [_Subject(path, prompt_tokens, quantization) for path in (shape, Path(folder))]
    rounds = [
        [[subject.prefill_seconds(), *map(subject.step_seconds, (1, *_VERIFIED))] for subject in subjects]
        for _ in range(_ROUNDS)
    ]
    hybrid, llama = ([median(times) for times in zip(*own, strict=True)] for own in zip(*rounds, strict=True))
    print(f"{subjects[0].engine.runner.backend.name}; random weights; synthetic acceptance")
    print(f"{'':<40}{'Hybrid':>10}{'Llama':>10}")

    def row(label: str, *figures: float) -> None:
        print(f"{label:<40}" + "".join(f"{figure:>10.2f}" for figure in figures), flush=True)

    row("Weights, GB", *(subject.engine.runner.model_runner.weight_bytes / 1e9 for subject in subjects))
    row(f"Prefill of {prompt_tokens}, tokens/s", prompt_tokens / hybrid[0], prompt_tokens / llama[0])
    row("Decoding one request, tokens/s", 1 / hybrid[1], 1 / llama[1])
    for column, count in enumerate(_VERIFIED, 2):
        row(f"A step of {count} tokens, in plain steps", hybrid[column] / hybrid[1], llama[column] / llama[1])
    return float(hybrid[0])


@torch.inference_mode()
def _transformers_seconds(shape: Path, prompt_tokens: int, dtype: torch.dtype) -> float:
    gc.collect()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(shape), dtype=dtype).eval()
    prompt = torch.randint(model.get_input_embeddings().num_embeddings, (1, prompt_tokens), device=model.device)

    def seconds() -> float:
        started = time.perf_counter()
        model(prompt, logits_to_keep=1).logits.cpu()
        return time.perf_counter() - started

    return min(seconds(), seconds())


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", type=Path)
    parser.add_argument("--prompt-tokens", type=int, default=512)
    parser.add_argument("--quantization", choices=["rtn", "int8", "fp8"], help="transformers stays unquantized.")
    given = parser.parse_args(arguments)
    own = _engine_figures(given.shape, given.prompt_tokens, given.quantization)
    for name in ("bfloat16", "float32"):  # the second is faster on a processor without BF16 arithmetic
        peer = _transformers_seconds(given.shape, given.prompt_tokens, getattr(torch, name))
        speed = given.prompt_tokens / peer
        print(f"Prefill in transformers, {name}: {speed:.2f} tokens/s; specserve has {peer / own:.2f} times that")


if __name__ == "__main__":
    main()
