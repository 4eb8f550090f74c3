"""Usage: python -m tests.vllm_surface VLLM_PACKAGE_FOLDER [RECIPES.jsonl]

Each line of the recipes has a `model`, its `args`, and the names of its `speculation` methods.
It prints what does not get through, and exits with 1 if there is any.
"""

import json
import re
import sys
from collections import Counter
from pathlib import Path

from specserve.config.spelling import negations
from specserve.config.vllm_options import FLAGS, OPTIONS
from tests.vllm_surface.reading import read_command_line
from tests.vllm_surface.source import COMPUTED, Option, config_keys, read_options

# A recipe does not state its architecture, so these are the published models that have one of ours.
SERVED = re.compile(
    r"Qwen/Qwen(2\.5-\d|3-\d|3-Coder-\d|3Guard|3\.[568]-)|deepseek-ai/DeepSeek-(V3|V3\.1|R1)$|openai/gpt-oss"
    r"|meta-llama/Llama-3|google/(gemma-[34]|translategemma)|microsoft/Phi-4|openbmb/MiniCPM5|mistralai/"
)
# Errors that show that the command line was not understood, as opposed to a verdict on it.
NOT_UNDERSTOOD = re.compile(r"No such option|unexpected extra|requires an argument|not take a value|\bkey '")
_HEAD = {"model": "some/head", "num_speculative_tokens": 3}
_SPECULATIVE_CONFIGS = {
    "eagle3": {"method": "eagle3", "draft_tensor_parallel_size": 1, **_HEAD},
    "probabilistic": {"method": "mtp", "draft_sample_method": "probabilistic"},
    "block": {"method": "mtp", "rejection_sample_method": "block"},
}


def spellings(option: Option) -> list[list[str]]:
    name = option.flag[2:].replace("-", "_")
    if option.is_switch:
        others = [] if option.annotation == "store_true" else [f"--{one}" for one in negations(name)]
        return [[flag] for flag in (*option.flags, *others)]
    values = ["1", "2"] if option.annotation.startswith(("list[", "set[")) and "allowed_" not in name else ["1"]
    if option.annotation.endswith("Config") and name in FLAGS and FLAGS[name].outcome == "ignored":
        values = ['{"a": 1}']
    return [[flag, *values] for flag in option.flags] + [[f"--{name}={values[0]}"]]


def default_words(option: Option) -> list[str]:
    if option.default is None or option.default is COMPUTED or option.flag == "--model":
        return []
    if option.is_switch:
        return [option.flag if option.default else f"--no-{option.flag[2:]}"]
    return [option.flag, str(option.default)]


def check_options(package: Path) -> list[str]:
    faults, outcomes = [], Counter[str]()
    for option in read_options(package):
        listed = FLAGS.get(option.flag[2:].replace("-", "_"))
        for words in spellings(option):
            said = read_command_line(*([] if option.flag == "--model" else ["m"]), *words).said
            if NOT_UNDERSTOOD.search(said):
                faults.append(f"{' '.join(words)}: {NOT_UNDERSTOOD.search(said)[0]}")
            elif listed and listed.outcome == "ignored" and "without effect here" not in said:
                faults.append(f"{' '.join(words)} is not logged: {said}")
        if (words := default_words(option)) and (reading := read_command_line("m", *words)).engine is None:
            faults.append(f"the default {' '.join(words)}: {reading.said.strip()[-200:]}")
        outcome = listed.outcome if listed and listed.name != "hf_token" else None
        outcomes[{"ignored": "accepted", "refused": "refused"}.get(outcome, "work")] += 1
    for name, keys in config_keys(package).items():
        for key in keys:
            if NOT_UNDERSTOOD.search(read_command_line("m", f"--{name}.{key}=1").said):
                faults.append(f"--{name}.{key} is unknown")
    removed = sum(option.source == "removed" for option in OPTIONS.values())
    print(f"{outcomes.total()} options: {dict(outcomes)}. The table also has {removed} that vLLM has removed.")
    return faults


def check_recipes(path: Path) -> list[str]:
    faults, served, passed = [], 0, 0
    recipes = [json.loads(line) for line in path.read_text().splitlines()]
    for recipe in recipes:
        lines = [recipe["args"]]
        for method in recipe["speculation"]:
            usual = {"method": method, "num_speculative_tokens": 2} | ({} if method.endswith("mtp") else _HEAD)
            lines.append([*recipe["args"], "--speculative-config", json.dumps(_SPECULATIVE_CONFIGS.get(method, usual))])
        readings = [read_command_line(recipe["model"], *words) for words in lines]
        errors = [reading.said.strip()[-200:] for reading in readings if reading.engine is None]
        if SERVED.match(recipe["model"]):
            served, passed = served + 1, passed + (not errors)
        else:
            errors = [error for error in errors if NOT_UNDERSTOOD.search(error)]
        faults += [f"{recipe['model']}: {error}" for error in errors[:1]]
    print(f"{len(recipes)} recipes: {served} are for our architectures, and {passed} of those get past their flags.")
    return faults


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3):
        sys.exit(__doc__)
    found = check_options(Path(sys.argv[1])) + (check_recipes(Path(sys.argv[2])) if sys.argv[2:] else [])
    print(*found, sep="\n")
    sys.exit(1 if found else 0)
