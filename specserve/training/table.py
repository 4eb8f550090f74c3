"""Compares drafters on prompts of your choice: `python -m specserve.training.table MODEL DRAFTER... --prompts FILE`.

For each it prints the acceptance of greedy chains by depth, as the trainer predicts it and as the engine counts it, and
the speed beside lookup alone. The engines take turns, one request at a time, and must give the same replies.
"""

import argparse
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import torch

from specserve.bench.prompt_file import read_prompts
from specserve.bench.race import race
from specserve.bench.workloads import standard_workload
from specserve.config.engine import EngineConfig
from specserve.engine.input_processor import InputProcessor
from specserve.sampling_params import SamplingParams
from specserve.startup.drafter_choice import plan_named_drafter
from specserve.startup.model_plan import ModelPlan
from specserve.startup.start import start_engine
from specserve.training.acceptance import model_of, predict_acceptance
from specserve.training.generation import Generator, Lengths
from specserve.training.loss import OutputHead
from specserve.training.progress import acceptance_text
from specserve.training.prompts import GivenPrompts, Prompt
from specserve.training.sources import CHAIN_DEPTH, source_of
from specserve.training.speedup import for_one_request, time_replies
from specserve_kernels.reference.autograd import AutogradBackend

_CONCURRENCY = 32


def trainers_acceptance(config: EngineConfig, drafter: str, prompts: list[Prompt], max_tokens: int) -> list[float]:
    target = ModelPlan.for_target(config)
    plan = plan_named_drafter(replace(config, spec_model=drafter), target)
    assert plan
    source, lengths = source_of(plan, target.checkpoint), Lengths(_longest(prompts), max_tokens, _CONCURRENCY)
    generator = Generator(config, source.hidden_layers, lengths, GivenPrompts(prompts))
    replies = [reply for _, reply in generator.answer(enumerate(prompts), lambda: False)]
    tensors = {name: one.float() if one.is_floating_point() else one for name, one in source.read().items()}
    loaded = source.loader(tensors, AutogradBackend(torch.device("cpu")))()
    head = OutputHead(model_of(loaded), torch.zeros(target.checkpoint.model_config.vocab_size))
    return predict_acceptance(loaded, head, replies, CHAIN_DEPTH)


def engines_acceptance(config: EngineConfig, drafter: str, prompts: list[Prompt], max_tokens: int) -> list[float]:
    engine = start_engine(replace(config, spec_method="draft_model", spec_model=drafter, spec_tokens=CHAIN_DEPTH))
    ask = InputProcessor(engine.info, engine.tokenizer).request
    requests = [ask(prompt.tokens, SamplingParams(temperature=0, max_tokens=max_tokens)) for prompt in prompts]
    race({drafter: (engine, requests)}, _CONCURRENCY)
    stats = engine.stats()
    accepted = stats.accepted_by_position[:CHAIN_DEPTH]
    return [
        right / max(1, tried) for right, tried in zip(accepted, [stats.drafted_by_position[0], *accepted], strict=False)
    ]


def speeds(config: EngineConfig, drafters: Sequence[str], prompts: list[Prompt], max_tokens: int) -> dict[str, float]:
    """In tokens a second, after one prompt to warm up."""
    config = for_one_request(config, ModelPlan.for_target(config), _longest(prompts) + max_tokens)
    engines = {"lookup alone": start_engine(replace(config, spec_method="ngram"))}
    weights = engines["lookup alone"].runner.model
    for name, changes in (
        {"no speculation": {"spec_method": "none"}} | {one: {"spec_model": one} for one in drafters}
    ).items():
        engines[name] = start_engine(
            EngineConfig.from_settings(config.settings() | changes), weights.backend, loaded=weights
        )
    time_replies(engines, prompts[-1:], max_tokens)
    for engine in engines.values():
        engine.reset_prefix_cache()
    seconds, num_tokens = time_replies(engines, prompts, max_tokens)
    return {name: num_tokens / own for name, own in seconds.items()}


def _longest(prompts: list[Prompt]) -> int:
    return max(len(prompt.tokens) for prompt in prompts)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafters", nargs="+")
    parser.add_argument("--prompts", type=Path, help="A file of prompts. Default: the workload chat.")
    parser.add_argument("--data-dir", type=Path, help="Where the workload's public prompts are.")
    parser.add_argument("--max-tokens", type=int)
    parser.add_argument("--only", choices=("acceptance", "speed"))
    given = parser.parse_args(arguments)

    config, workload = EngineConfig.from_settings({"model": given.model}), standard_workload("chat", given.data_dir)
    tokenizer = ModelPlan.for_target(config).checkpoint.tokenizer
    chats = read_prompts(given.prompts) if given.prompts else workload.prompts
    texts = [tokenizer.render_chat_repeatably(chat, add_generation_prompt=True) for chat in chats]
    prompts = [Prompt(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
    max_tokens = given.max_tokens or workload.max_tokens
    for drafter in given.drafters if given.only != "speed" else ():
        for name, measure in (("trainer", trainers_acceptance), ("engine", engines_acceptance)):
            print(f"{drafter}: {name:<8}{acceptance_text(measure(config, drafter, prompts, max_tokens))}", flush=True)
    if given.only != "acceptance":
        measured = speeds(config, given.drafters, prompts, max_tokens)
        for name, speed in measured.items():
            print(f"{name}: {speed:.1f} tokens/s, {speed / measured['lookup alone']:.3f}x")


if __name__ == "__main__":
    main()
