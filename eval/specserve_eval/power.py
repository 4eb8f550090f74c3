"""How often the gate's rule passes a harmless change, and one that loses exactly the margin. By simulation.

python -m specserve_eval.power
"""

from collections.abc import Mapping

import numpy as np

from specserve_eval.results import Verdict
from specserve_eval.rule import Rule
from specserve_eval.settings import RETRIEVAL, RETRIEVAL_ITEMS, GateSettings
from specserve_eval.statistics import Tally

# Of the splits that lm-eval scores.
ITEMS = {"arc_easy": 2376, "lambada_openai": 5153, "piqa": 1838, "hellaswag": 10042, "gsm8k": 1319}
_PRESETS = ("quick", "default", "strict")
_FLIP_RATES = (0.02, 0.05, 0.1, 0.2)
_PROMPTS = (100, 300, 1000)
_CHANGED_SHARES = (0.02, 0.05, 0.08)
_RUNS = 2000


def pass_rate(
    sizes: Mapping[str, int], rule: Mapping[str, object], gained: float, lost: float, runs: int, batch_items: int = 100
) -> float:
    """Each item is gained or lost with these chances. `rule` has the arguments of `Rule`."""
    random, passes = np.random.default_rng(0), 0
    turns = np.repeat(np.arange(len(sizes)), list(sizes.values()))
    for _ in range(runs):
        random.shuffle(turns)
        counts = np.zeros((-(-len(turns) // batch_items), len(sizes), 3), int)
        kinds = random.choice(3, len(turns), p=[1 - gained - lost, gained, lost])
        np.add.at(counts, (np.arange(len(turns)) // batch_items, turns, kinds), 1)
        test = Rule(**rule)  # type: ignore[arg-type]
        for look, so_far in enumerate(counts.cumsum(axis=0).tolist(), 1):
            tallies = {name: Tally(sum(own), *own[1:]) for name, own in zip(sizes, so_far, strict=True)}
            if test.look(tallies, is_last=look == len(counts)) != Verdict.INCONCLUSIVE:
                break
        passes += test.verdict == Verdict.PASS
    return passes / runs


def preset_pass_rate(preset: str, flip_rate: float, loss: float, has_lossy_cache: bool, runs: int = _RUNS) -> float:
    """`loss` is in margins. Optional tasks are taken to be in the plan."""
    settings = GateSettings.read(preset, {})
    sizes = {spec.name: ITEMS[spec.name] for spec in settings.all_tasks}
    sizes |= {RETRIEVAL: RETRIEVAL_ITEMS} if has_lossy_cache else {}
    margin = settings.margin / 100
    gained, lost = (flip_rate - loss * margin) / 2, (flip_rate + loss * margin) / 2
    rule = {"tasks": list(sizes), "margin": margin, "least_margins": {RETRIEVAL: settings.retrieval_margin / 100}}
    return pass_rate(sizes, rule, gained, lost, runs, settings.batch_items)


def unlabelled_pass_rate(prompts: int, changed: float, limit: float, runs: int = _RUNS) -> float:
    rule = {"tasks": [], "margin": 0.0, "unlabelled": ["prompts"], "max_changed": limit}
    return pass_rate({"prompts": prompts}, rule, 0.0, changed, runs)


def _main() -> None:
    print("Preset", *(f"harmless, {rate:.0%} flip" for rate in _FLIP_RATES), "loses the margin", sep=" | ")
    for preset in _PRESETS:
        for has_lossy_cache in (False, True):
            cases = [*((rate, 0) for rate in _FLIP_RATES), (0.1, 1)]
            rates = (f"{preset_pass_rate(preset, *case, has_lossy_cache):.1%}" for case in cases)
            print(f"{preset} with {RETRIEVAL}" if has_lossy_cache else preset, *rates, sep=" | ")
    limit = GateSettings.read(None, {}).max_changed / 100
    print("\nPrompts", *(f"{share:.0%} change" for share in (*_CHANGED_SHARES, limit)), sep=" | ")
    for prompts in _PROMPTS:
        rates = (f"{unlabelled_pass_rate(prompts, share, limit):.1%}" for share in (*_CHANGED_SHARES, limit))
        print(prompts, *rates, sep=" | ")


if __name__ == "__main__":
    _main()
