"""Whether speculation ever loses: `python -m specserve.bench.speculation_table MODEL DRAFTER`.

For each condition it prints the speed without speculation, and over that the speeds of the controller and of pinned
lengths. The engines take turns. They share the target's weights, so that where those lie in memory favours none.
"""

import argparse
from dataclasses import replace
from typing import Any

from specserve.bench.engine_target import EngineTarget
from specserve.bench.prompt_file import as_chat
from specserve.bench.race import race
from specserve.bench.workloads import Workload, standard_workload
from specserve.config.engine import EngineConfig
from specserve.models.loaded import LoadedModel
from specserve.speculation.tree_drafter import TreeDrafter

LONG_CONTEXT = 4000
REPLY, WAVE_REPLY = 96, 64


def _conditions(tokenizer: Any) -> dict[str, Workload]:
    chat, articles = standard_workload("chat").prompts, standard_workload("load").prompts
    usual = Workload("", chat[:4], REPLY, 1, ignore_eos=True)
    mixed = [*chat, *articles[:10]]
    text = "\n\n".join(str(messages[0]["content"]).partition("\n\n")[2] for messages in articles * 2)
    long = tokenizer.decode(tokenizer.encode(text, False)[:LONG_CONTEXT]) + "\n\nWrite another news article."
    return {
        "1 request": usual,
        "4 requests": replace(usual, prompts=chat[:8], concurrency=4),
        "20 requests": replace(usual, prompts=mixed, concurrency=20),
        "temperature 1": replace(usual, temperature=1.0),
        "long context": replace(usual, prompts=[as_chat(long)], max_tokens=2 * REPLY),
        "wrong drafter": usual,
        **{f"wave of {size}": Workload("", mixed[:size], WAVE_REPLY, size) for size in (2, 4, 8, 16)},
    }


def _misled(target: EngineTarget) -> EngineTarget:
    """Its draft model does all its work, is as sure as ever, and names another token."""
    drafter, vocab = target.engine.speculator.model, target.engine.info.num_tokens
    assert isinstance(drafter, TreeDrafter)
    tokens, grow = drafter.runner.batch.choices.on_host["token"], drafter.grow

    def grow_wrongly() -> None:
        outputs = slice(len(drafter.runner.batch.outputs))
        tokens[outputs] = (tokens[outputs] + 1) % vocab
        grow()

    drafter.grow = grow_wrongly
    return target


def _race(targets: dict[str, EngineTarget], workload: Workload) -> dict[str, float]:
    """The seconds that each takes."""
    entries = {}
    for name, target in targets.items():
        target.forget_prefixes()
        entries[name] = target.engine, [target.request(messages, workload) for messages in workload.prompts]
    return {name: finish.seconds for name, finish in race(entries, workload.concurrency).items()}


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("drafter")
    parser.add_argument("--pinned", type=int, nargs="*", default=[1, 2, 4])
    parser.add_argument("--repeats", type=int, default=2)
    parser.add_argument("--only", nargs="+", metavar="CONDITION")
    given = parser.parse_args(arguments)

    def start(method: str, tokens: int | None = None, loaded: LoadedModel | None = None) -> EngineTarget:
        settings = {"spec_method": method, "spec_model": given.drafter, "spec_tokens": tokens, "seed": 0}
        return EngineTarget(
            EngineConfig.from_settings({"model": given.model, "device": "cpu", **settings}), None, loaded
        )

    plain, lengths = start("none"), {"controller": None} | {f"pinned {count}": count for count in given.pinned}
    weights = plain.engine.runner.model
    honest = {name: start("auto", tokens, weights) for name, tokens in lengths.items()}
    print(f"{'':<16}{'tokens/s':>12}", *(f"{name:>11}" for name in lengths))
    for condition, workload in _conditions(plain.engine.tokenizer).items():
        if given.only and condition not in given.only:
            continue
        targets = {"none": plain, **honest}
        if condition == "wrong drafter":  # and no lookup, whose gains would hide the loss
            targets |= {name: _misled(start("draft_model", tokens, weights)) for name, tokens in lengths.items()}
        for _ in range(given.repeats):
            tokens_before = plain.engine.stats().generated_tokens
            seconds = _race(targets, workload)
            speed = (plain.engine.stats().generated_tokens - tokens_before) / seconds["none"]
            ratios = (f"{seconds['none'] / seconds[name]:>11.3f}" for name in lengths)
            print(f"{condition:<16}{speed:>12.2f}", *ratios, flush=True)


if __name__ == "__main__":
    main()
