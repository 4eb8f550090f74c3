"""The three standard workloads, from the bundled prompts or from public data, the agent workload, and Spec-Bench."""

import re
from dataclasses import dataclass
from importlib import resources
from itertools import chain, zip_longest
from pathlib import Path

import yaml

from specserve.bench.agent import agent_prompts
from specserve.bench.prompt_file import Messages, as_chat
from specserve.config.checks import refuse_unknown
from specserve.errors import ConfigError
from specserve.files.records import read_records

# name: (requests, max_tokens, concurrency)
STANDARD = {"chat": (10, 96, 1), "edit": (3, 160, 1), "load": (20, 100, 20)}
PROMPT_FILE_MAX_TOKENS = 128
SPEC_BENCH = ("mt_bench", "translation", "summarization", "qa", "math_reasoning", "rag")

_CHAT_CATEGORIES = "writing roleplay reasoning math coding stem humanities qa math_reasoning translation"
_AGENT_MAX_TOKENS = 400  # enough to write its file whole
_EDIT_CHARACTERS = range(450, 601)
_ARTICLE_WORDS = 140  # about 190 tokens


@dataclass(frozen=True)
class Workload:
    name: str
    prompts: list[Messages]
    max_tokens: int
    concurrency: int
    temperature: float = 0.0
    ignore_eos: bool = False
    max_spec_tokens: int | None = None


def standard_workload(name: str, data_dir: Path | None = None) -> Workload:
    refuse_unknown("workload", [name], [*STANDARD, "agent", *SPEC_BENCH])
    if name == "agent":
        return Workload(name, agent_prompts(), _AGENT_MAX_TOKENS, 1)
    count, max_tokens, concurrency = STANDARD.get(name, (None, PROMPT_FILE_MAX_TOKENS, 1))
    if data_dir is None:
        if name in SPEC_BENCH:
            raise ConfigError(f"the workload {name} is Spec-Bench's, and needs the data_dir that holds it")
        texts = yaml.safe_load((resources.files("specserve.bench") / "prompts.yaml").read_bytes())[name]
    else:
        try:
            texts = _public_texts(name, data_dir)[:count]
        except (LookupError, TypeError) as error:
            raise ConfigError(f"{data_dir} does not hold Spec-Bench and HumanEval as published: {error!r}") from error
        if len(texts) < (count or 1):
            raise ConfigError(f"{data_dir} has {len(texts)} of the {count or 80} prompts of the workload {name}")
    instruct = {"edit": _rename_function, "load": _continue_article}.get(name, str)
    return Workload(name, [as_chat(instruct(text)) for text in texts], max_tokens, concurrency)


def _public_texts(name: str, data_dir: Path) -> list[str]:
    if name == "edit":
        prompts = [record["prompt"] for _, record in read_records(data_dir / "humaneval" / "prompts.jsonl")]
        return [prompt for prompt in prompts if len(prompt) in _EDIT_CHARACTERS]
    by_category: dict[str, list[str]] = {}
    for _, record in read_records(data_dir / "spec_bench" / "question.jsonl"):
        by_category.setdefault(record["category"], []).append(record["turns"][0])
    if name == "mt_bench":  # its eight subjects take turns
        subjects = (texts for category, texts in by_category.items() if category not in SPEC_BENCH)
        return [text for text in chain(*zip_longest(*subjects)) if text]
    if name in SPEC_BENCH:
        return by_category[name]
    if name == "chat":
        return [by_category[category][0] for category in _CHAT_CATEGORIES.split()]
    articles = [text.removeprefix("Summarize: ").split() for text in by_category["summarization"]]
    return [" ".join(words[:_ARTICLE_WORDS]) for words in articles if len(words) >= _ARTICLE_WORDS]


def _rename_function(code: str) -> str:
    old = re.findall(r"def (\w+)", code)[-1]
    return f"Repeat this code exactly, but rename the function `{old}` to `{old}_v2`.\n\n```python\n{code.strip()}\n```"


def _continue_article(opening: str) -> str:
    return f"Continue this news article.\n\n{opening}"
