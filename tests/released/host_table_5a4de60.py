"""`specserve.bench.host_table` for the release 5a4de60. Run this file with the Python of an install of that release.

Every token that the null device samples is 0, so every draft is accepted, as in the current benchmark.
"""

import argparse
import gc
import random
import time
from collections import Counter
from pathlib import Path
from statistics import median

import torch
from specserve.engine.intake import Intake
from specserve.engine.startup import start_engine
from specserve_kernels.cuda.card import Card

from specserve import SamplingParams
from specserve.config import EngineConfig
from specserve_kernels.cuda.backend import CudaBackend
from specserve_kernels.ops import Memory, Stopwatch

SHAPES = Path(__file__).parents[2] / "configs" / "shapes"
CALLS = ("uploads", "downloads", "graphs", "launches", "events", "waits")
MODES = {
    "plain": {"spec_method": "none"},
    "eagle3": {"spec_method": "eagle3", "spec_model": str(SHAPES / "tiny-eagle3"), "spec_tokens": 8},
    "lookup": {"spec_method": "ngram", "spec_tokens": 8},
}
calls = Counter()


class NullCard(Card):
    def launch(self, *arguments, **constants):
        calls["launches"] += 1

    def record(self, step):
        return self._replay

    def _replay(self):
        calls["graphs"] += 1

    def zeros(self, *shape, dtype=torch.int32):
        return torch.zeros(shape, dtype=dtype) if dtype == torch.int32 else torch.empty(shape, dtype=dtype)

    def pinned(self, tensor):
        return tensor.clone()

    def send(self, values, into=None):
        calls["uploads"] += 1
        return super().send(values, into)

    def fetch(self, source, pinned):
        calls["downloads"] += 1
        pinned.copy_(source)
        return lambda: calls.update(["waits"])

    def stopwatch(self):
        calls["events"] += 2
        return Stopwatch()

    def wait_and_measure_memory(self):
        return Memory(1 << 40, 1 << 40)


def measure(mode, num_requests, context, num_steps):
    longest = context + 9 * (num_steps + 10) + 16 + 9 * (num_requests * context // 4096 * 2 + 2)
    settings = {
        "model": str(SHAPES / "tiny"),
        "load_format": "dummy",
        "hf_overrides": {"max_position_embeddings": longest},
        "max_num_seqs": 256,
        "max_num_batched_tokens": 4096,
        "kv_cache_memory_bytes": 2048 * (num_requests + 1) * longest,
    }
    backend = CudaBackend(NullCard("null device", 90, 132, 227 << 10, torch.device("cpu")))
    backend.score = lambda *_: []  # start-up would read logprobs that no kernel has written
    engine = start_engine(EngineConfig.from_settings(settings | MODES[mode]), backend)
    intake, rng = Intake(engine.info, engine.tokenizer), random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    for _ in range(num_requests):
        engine.add(intake.request(rng.choices(range(engine.info.num_tokens), k=context), params))
    while len(engine.step()) < num_requests:
        pass
    for _ in range(8):
        engine.step()

    gc.collect()
    gc.freeze()
    calls.clear()
    tokens_before, started = engine.stats().generated_tokens, time.process_time()
    for _ in range(num_steps):
        engine.step()
    milliseconds = 1000 * (time.process_time() - started) / num_steps
    gc.unfreeze()
    assert engine.stats().generated_tokens - tokens_before == num_steps * num_requests * (1 if mode == "plain" else 9)
    return milliseconds, [calls[call] / num_steps for call in CALLS]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=[*MODES])
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 32, 128, 256])
    parser.add_argument("--contexts", nargs="+", type=int, default=[512])
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    print(f"{'mode':<8}{'requests':>9}{'context':>9}{'host ms':>9}", *(f"{call:>10}" for call in CALLS))
    for mode in given.modes:
        for requests in given.requests:
            for context in given.contexts:
                runs = [measure(mode, requests, context, given.steps) for _ in range(given.repeats)]
                figures = (f"{count:>10.1f}" for count in runs[-1][1])
                print(f"{mode:<8}{requests:>9}{context:>9}{median(run[0] for run in runs):>9.3f}", *figures, flush=True)
