"""The host's time and device calls for one step of the CUDA code path: `python -m specserve.bench.host_table`.

It needs no GPU, because the kernels do nothing. Every draft counts as accepted, which gives the host the most to do.
"""

import argparse
import gc
import random
import time
from importlib import resources
from statistics import median
from typing import Any

import numpy as np

from specserve.bench.null_device import NullDevice
from specserve.config.engine import EngineConfig
from specserve.engine.engine import Engine
from specserve.engine.input_processor import InputProcessor
from specserve.sampling_params import SamplingParams
from specserve.startup.start import start_engine
from specserve_kernels import records
from specserve_kernels.cuda.backend import CudaBackend

DRAFT_STEPS = 8
CALLS = ("uploads", "downloads", "graphs", "launches", "events", "waits")
_SHAPES = resources.files("specserve") / "configs" / "shapes"
MODES: dict[str, dict[str, Any]] = {
    "plain": {"spec_method": "none"},
    "eagle3": {"spec_method": "eagle3", "spec_model": str(_SHAPES / "tiny-eagle3"), "spec_tokens": DRAFT_STEPS},
    "lookup": {"spec_method": "ngram", "spec_tokens": DRAFT_STEPS},
}
_WARM_STEPS, _BATCH_TOKENS = 8, 4096


def _write_results(engine: Engine, depth: int) -> None:
    """What the kernels would leave after each step, in which a chain of this depth is accepted whole."""
    state = engine.runner.state
    results, nodes = state.results.on_host, state.nodes.on_host[:, 1 : 1 + depth]
    results["num_known"], results["num_sampled"] = 1, 1 + depth
    state.trees.on_host["num_nodes"] = 1 + depth
    drafter = len(engine.speculator.names) - 1
    nodes["depth"], nodes["drafter"] = np.arange(1, 1 + depth), drafter
    nodes["cell"], nodes["estimate"] = drafter * records.CELLS_PER_DRAFTER, 0.9
    nodes["outcome"] = records.VERIFIED | records.ACCEPTED | records.RIGHT


def measure(mode: str, num_requests: int, context: int, num_steps: int) -> tuple[float, dict[str, float]]:
    """The host's CPU milliseconds and the device calls of a step, once all requests are decoding."""
    gpu, longest = NullDevice.like_an_h100(), context + (DRAFT_STEPS + 1) * (num_steps + _WARM_STEPS + 2) + 16
    longest += num_requests * context // _BATCH_TOKENS * 2  # the first requests decode while the others are prefilled
    settings = {
        "model": str(_SHAPES / "tiny"),
        "load_format": "dummy",
        "hf_overrides": {"max_position_embeddings": longest},
        "max_num_seqs": 256,
        "max_num_batched_tokens": _BATCH_TOKENS,
        "kv_cache_memory_bytes": 2048 * (num_requests + 1) * longest,
    }
    engine = start_engine(EngineConfig.from_settings(settings | MODES[mode]), CudaBackend(gpu))
    processor, rng = InputProcessor(engine.info, engine.tokenizer), random.Random(0)
    params = SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)
    for _ in range(num_requests):
        engine.add(processor.request(rng.choices(range(engine.info.num_tokens), k=context), params))

    results = engine.runner.state.results.on_host
    _write_results(engine, 0)
    while not engine.scheduler.running.num_generated(engine.scheduler.running.rows).all() or engine.scheduler.waiting:
        engine.schedule()
        step = engine.scheduled
        if step:  # a prefill's results differ from step to step
            results["num_known"][: len(step.rows)] = step.num_tokens
        engine.step()
    _write_results(engine, 0 if mode == "plain" else DRAFT_STEPS)
    for _ in range(_WARM_STEPS):
        engine.step()

    gc.collect()
    gc.freeze()  # as the server does after start-up
    gpu.calls.clear()
    tokens_before, started = engine.stats().generated_tokens, time.process_time()
    for _ in range(num_steps):
        engine.step()
    milliseconds = 1000 * (time.process_time() - started) / num_steps
    gc.unfreeze()
    tokens_each = (engine.stats().generated_tokens - tokens_before) / num_steps / num_requests
    if tokens_each != (1 if mode == "plain" else 1 + DRAFT_STEPS):
        raise RuntimeError(f"a step gave each request {tokens_each} tokens, so it was not the step to be timed")
    return milliseconds, {call: gpu.calls[call] / num_steps for call in CALLS}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--modes", nargs="+", choices=MODES, default=[*MODES])
    parser.add_argument("--requests", nargs="+", type=int, default=[1, 32, 128, 256])
    parser.add_argument("--contexts", nargs="+", type=int, default=[512])
    parser.add_argument("--steps", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args(arguments)
    print(f"{'mode':<8}{'requests':>9}{'context':>9}{'host ms':>9}", *(f"{call:>10}" for call in CALLS))
    for mode in given.modes:
        for requests in given.requests:
            for context in given.contexts:
                runs = [measure(mode, requests, context, given.steps) for _ in range(given.repeats)]
                milliseconds, calls = median(run[0] for run in runs), runs[-1][1].values()
                print(
                    f"{mode:<8}{requests:>9}{context:>9}{milliseconds:>9.3f}",
                    *(f"{n:>10.1f}" for n in calls),
                    flush=True,
                )


if __name__ == "__main__":
    main()
