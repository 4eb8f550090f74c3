"""The three standard workloads, from the bundled prompts or from Spec-Bench and HumanEval."""

import re
from dataclasses import dataclass
from importlib import resources
from pathlib import Path

import yaml

from specserve.bench.prompt_file import Messages, as_chat
from specserve.config import refuse_unknown
from specserve.errors import ConfigError
from specserve.record_files import read_records

# name: (requests, max_tokens, concurrency)
STANDARD = {"chat": (10, 96, 1), "edit": (3, 160, 1), "load": (20, 100, 20)}
PROMPT_FILE_MAX_TOKENS = 128

_CHAT_CATEGORIES = "writing roleplay reasoning math coding stem humanities qa math_reasoning translation"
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


def standard_workload(name: str, data_dir: Path | None = None) -> Workload:
    refuse_unknown("workload", [name], STANDARD)
    count, max_tokens, concurrency = STANDARD[name]
    if data_dir is None:
        texts = yaml.safe_load((resources.files("specserve.bench") / "prompts.yaml").read_bytes())[name]
    else:
        try:
            texts = _public_texts(name, data_dir)[:count]
        except (LookupError, TypeError) as error:
            raise ConfigError(f"{data_dir} does not hold Spec-Bench and HumanEval as published: {error!r}") from error
        if len(texts) < count:
            raise ConfigError(f"{data_dir} has {len(texts)} of the {count} prompts of the workload {name}")
    instruct = {"edit": _rename_function, "load": _continue_article}.get(name, str)
    return Workload(name, [as_chat(instruct(text)) for text in texts], max_tokens, concurrency)


def _public_texts(name: str, data_dir: Path) -> list[str]:
    if name == "edit":
        prompts = [record["prompt"] for _, record in read_records(data_dir / "humaneval" / "prompts.jsonl")]
        return [prompt for prompt in prompts if len(prompt) in _EDIT_CHARACTERS]
    by_category: dict[str, list[str]] = {}
    for _, record in read_records(data_dir / "spec_bench" / "question.jsonl"):
        by_category.setdefault(record["category"], []).append(record["turns"][0])
    if name == "chat":
        return [by_category[category][0] for category in _CHAT_CATEGORIES.split()]
    articles = [text.removeprefix("Summarize: ").split() for text in by_category["summarization"]]
    return [" ".join(words[:_ARTICLE_WORDS]) for words in articles if len(words) >= _ARTICLE_WORDS]


def _rename_function(code: str) -> str:
    old = re.findall(r"def (\w+)", code)[-1]
    return f"Repeat this code exactly, but rename the function `{old}` to `{old}_v2`.\n\n```python\n{code.strip()}\n```"


def _continue_article(opening: str) -> str:
    return f"Continue this news article.\n\n{opening}"
