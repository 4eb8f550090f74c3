"""Step times through the whole engine, on random weights: `python -m specserve.bench.step_table TARGET DRAFTER [HEAD]`.

Each argument is a folder with a config.json, such as those in `configs/shapes`.
"""

import argparse
import gc
import random
import time
from collections.abc import Callable, Iterator
from statistics import median
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from specserve.bench.engine_target import EngineTarget
from specserve.bench.matmul_table import matmul_figures
from specserve.config.engine import EngineConfig
from specserve.engine.input_processor import InputProcessor
from specserve.sampling_params import SamplingParams

CONTEXT = 512
PREFILL = 2048
ACCEPTANCE = 0.8
HEAD_STEPS = 8
_REPLY = 64
_SAMPLED = {"temperature": 0.7, "top_k": 20, "top_p": 0.8}  # Qwen's defaults
_SHORT_REQUESTS, _SHORT_PROMPT, _SHORT_REPLY = 20, 200, 100

Figure = tuple[str, float]


class _Subject:
    def __init__(self, model: str, acceptance: float | None = None, **settings: Any) -> None:
        gc.collect()  # the last engine holds the GPU's memory
        usual = {"load_format": "dummy", "spec_method": "none", "max_model_len": 2 * PREFILL, "max_num_seqs": 256}
        config = EngineConfig.from_settings({"model": model, "max_num_batched_tokens": PREFILL} | usual | settings)
        self.engine = EngineTarget(config, acceptance).engine
        self._input_processor, self._random = InputProcessor(self.engine.info, self.engine.tokenizer), random.Random(0)

    def _add(self, requests: int, prompt: int, reply: int, **sampling: Any) -> set[str]:
        params = SamplingParams(**dict[str, Any](temperature=0) | sampling, max_tokens=reply, ignore_eos=True)
        prompts = [self._random.choices(range(self.engine.info.num_tokens), k=prompt) for _ in range(requests)]
        added = [self._input_processor.request(tokens, params) for tokens in prompts]
        for request in added:
            self.engine.add(request)
        return {request.id for request in added}

    def whole_seconds(self, requests: int, prompt: int, reply: int) -> float:
        self._add(requests, prompt, reply)
        started = time.perf_counter()
        while not self.engine.is_idle:
            self.engine.step()
        return time.perf_counter() - started

    def milliseconds_a_token(self, requests: int, reply: int, **sampling: Any) -> float:
        """Of each request, once all are decoding. Their mean context is then CONTEXT, or a little more."""
        engine, lead = self.engine, 2 * requests * CONTEXT // PREFILL + 32
        head_start = min(requests * (CONTEXT - reply) // PREFILL // 2, CONTEXT // 4)  # while the others are prefilled
        added = self._add(requests, CONTEXT - reply // 2 - head_start, lead + reply, **sampling)
        while len(engine.step()) < requests:
            if engine.is_idle:
                raise MemoryError(f"the KV cache cannot hold {requests} requests at once")
        tokens, started = 0, time.perf_counter()
        while tokens < requests * reply:
            tokens += sum(len(update.tokens) for update in engine.step())
        seconds = time.perf_counter() - started
        engine.cancel(added)
        return 1000 * seconds * requests / tokens


def _typical(measure: Callable[[], float]) -> float:
    """The first run is for warming up."""
    return median([measure() for _ in range(4)][1:])


def _plain(target: str) -> Iterator[Figure]:
    started = time.perf_counter()
    subject = _Subject(target)
    start_seconds = time.perf_counter() - started
    print(f"{subject.engine.runner.backend.name}; random weights of {target}; milliseconds")
    yield "Start, with whatever is not compiled yet", 1000 * start_seconds
    yield "BF16 step, 1 request", _typical(lambda: subject.milliseconds_a_token(1, _REPLY))
    yield "The same with top-k 20 and top-p 0.8", _typical(lambda: subject.milliseconds_a_token(1, _REPLY, **_SAMPLED))
    for requests in (64, 256):
        limits = subject.engine.info.limits
        if requests * limits.blocks_for(2 * CONTEXT) > limits.num_blocks:
            print(f"The KV cache is too small for {requests} requests")
            continue
        yield f"BF16 step, {requests} requests", subject.milliseconds_a_token(requests, _REPLY)
    yield f"BF16 prefill of {PREFILL}", 1000 * _typical(lambda: subject.whole_seconds(1, PREFILL, 1))
    seconds = _typical(lambda: subject.whole_seconds(_SHORT_REQUESTS, _SHORT_PROMPT, _SHORT_REPLY))
    yield f"{_SHORT_REQUESTS} requests, {_SHORT_PROMPT} tokens in and {_SHORT_REPLY} out", 1000 * seconds


def _in_transformers(target: str) -> Iterator[Figure]:
    gc.collect()
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(target), dtype=torch.bfloat16).eval()
    prompts = torch.randint(model.config.vocab_size, (_SHORT_REQUESTS, _SHORT_PROMPT), device=model.device)

    def seconds() -> float:
        started = time.perf_counter()
        lengths = {"min_new_tokens": _SHORT_REPLY, "max_new_tokens": _SHORT_REPLY}
        model.generate(
            prompts, attention_mask=torch.ones_like(prompts), do_sample=False, pad_token_id=0, **lengths
        ).cpu()
        return time.perf_counter() - started

    yield "The same as one transformers batch", 1000 * min(seconds(), seconds())


def _one_request(label: str, target: str, acceptance: float | None = None, **settings: Any) -> Iterator[Figure]:
    subject = _Subject(target, acceptance, **settings)
    yield label, _typical(lambda: subject.milliseconds_a_token(1, 4 * _REPLY))


def _head_round(target: str, head: str | None) -> Iterator[Figure]:
    if head:
        # With every guess accepted a round has a known number of tokens, and the head has the most to read.
        subject = _Subject(target, 1.0, spec_method="eagle3", spec_model=head, spec_tokens=HEAD_STEPS)
        a_token = _typical(lambda: subject.milliseconds_a_token(1, 4 * _REPLY))
        yield f"BF16 round, EAGLE-3, {HEAD_STEPS} draft steps", (HEAD_STEPS + 1) * a_token


def _mixture(model: str | None) -> Iterator[Figure]:
    if model:
        subject = _Subject(model)
        model_config = subject.engine.runner.model.model_config
        label = f"BF16 step, 1 request, {2e-9 * model_config.active_parameters:.2f} GB of active weights"
        yield label, _typical(lambda: subject.milliseconds_a_token(1, _REPLY))


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target")
    parser.add_argument("drafter")
    parser.add_argument("head", nargs="?")
    parser.add_argument("--mixture", help="A further model, with experts.")
    given = parser.parse_args(arguments)
    drafted = {"spec_method": "draft_model", "spec_model": given.drafter}
    for part in (
        _plain(given.target),
        _in_transformers(given.target),
        _one_request("4-bit step, 1 request", given.target, quantization="rtn"),
        _one_request(f"BF16 token, drafted, synthetic acceptance {ACCEPTANCE}", given.target, ACCEPTANCE, **drafted),
        _head_round(given.target, given.head),
        matmul_figures(given.target),
        _mixture(given.mixture),
    ):
        for label, milliseconds in part:
            print(f"{label:<52}{milliseconds:>12.3f}", flush=True)


if __name__ == "__main__":
    main()
