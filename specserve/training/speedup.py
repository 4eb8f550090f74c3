"""Measures a drafter in the engine, beside what the server would draft with otherwise."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from specserve.bench.race import race
from specserve.config.engine import EngineConfig
from specserve.engine.engine import Engine
from specserve.engine.input_processor import InputProcessor
from specserve.errors import TrainingError
from specserve.process.logs import without_start_up_log
from specserve.sampling_params import SamplingParams
from specserve.startup.model_plan import ModelPlan
from specserve.startup.start import start_engine, start_engine_with_swapper
from specserve.training.prompts import Prompt

_WARM_UP_TOKENS = 64  # in which the controllers learn their drafters


class Speeds(NamedTuple):
    baseline: str
    baseline_source: str | None  # its folder or hub id
    baseline_tokens_per_second: float
    tokens_per_second: float
    num_prompts: int


def measure_speeds(
    config: EngineConfig, target: ModelPlan, drafter: Path, prompts: Sequence[Prompt], max_tokens: int, seconds: float
) -> Speeds:
    """One request at a time, prefill included, until the prompts or the seconds run out."""
    config = for_one_request(config, target, max(len(prompt.tokens) for prompt in prompts) + max_tokens)
    with without_start_up_log():
        baseline, swapper = start_engine_with_swapper(config)
        weights = baseline.runner.model
        trained = start_engine(replace(config, spec_model=str(drafter)), weights.backend, loaded=weights)
    engines, deadline = {"baseline": baseline, "trained": trained}, time.monotonic() + seconds

    warm_up_seconds, warm_up_tokens = time_replies(engines, prompts[-1:], min(_WARM_UP_TOKENS, max_tokens))
    for engine in engines.values():
        engine.reset_prefix_cache()
    # On a slow machine, several short replies say more than one long one.
    affordable = seconds / 4 * warm_up_tokens / sum(warm_up_seconds.values())
    max_tokens = min(max_tokens, max(_WARM_UP_TOKENS // 2, int(affordable)))
    totals, num_tokens, num_prompts = dict.fromkeys(engines, 0.0), 0, 0
    for prompt in prompts:
        times, count = time_replies(engines, [prompt], max_tokens)
        totals = {name: total + times[name] for name, total in totals.items()}
        num_tokens, num_prompts = num_tokens + count, num_prompts + 1
        if time.monotonic() + sum(times.values()) > deadline:
            break
    name, source = (swapper.plan.label, swapper.plan.source) if swapper.plan else ("lookup alone", None)
    return Speeds(name, source, num_tokens / totals["baseline"], num_tokens / totals["trained"], num_prompts)


def for_one_request(config: EngineConfig, target: ModelPlan, length: int) -> EngineConfig:
    """With a KV cache that leaves a GPU's memory to further engines."""
    model_config = target.checkpoint.model_config
    token_bytes = sum(spec.bytes_per_token for spec in model_config.cache_specs(target.kv_dtype))
    cache_bytes = 4 * length * (token_bytes + 16 * model_config.hidden_size) + (64 << 20)
    if model_config.recurrent_layers:
        cache_bytes += 2 << 30
    return replace(config, max_num_seqs=4, max_model_len=length, kv_cache_memory_bytes=cache_bytes)


def time_replies(
    engines: dict[str, Engine], prompts: Sequence[Prompt], max_tokens: int
) -> tuple[dict[str, float], int]:
    """The seconds that each engine takes, and how many tokens each writes."""
    entries = {}
    for name, engine in engines.items():
        ask = InputProcessor(engine.info, engine.tokenizer, seed=0).request
        asked = [ask(one.tokens, SamplingParams(temperature=one.temperature, max_tokens=max_tokens)) for one in prompts]
        entries[name] = engine, asked
    finishes = race(entries)
    first, *others = (finish.replies for finish in finishes.values())
    if any(replies != first for replies in others):
        raise TrainingError("the drafter has changed a reply, which must never happen; please run `specserve doctor`")
    return {name: finish.seconds for name, finish in finishes.items()}, sum(map(len, first))
