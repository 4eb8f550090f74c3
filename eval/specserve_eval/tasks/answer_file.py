"""A user's own file of prompts and expected answers, as an lm-eval task."""

import logging
import reprlib
import unicodedata
from collections.abc import Collection
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from specserve.errors import ConfigError
from specserve.record_files import JSON_SUFFIXES, read_records
from specserve.table_files import read_table
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import definitions
from specserve_eval.tasks.matching import is_match, last_number

logger = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
DEFAULT_MAX_TOKENS = 128
_PROMPT_KEYS = ("prompt", "question", "input")
_ANSWER_KEYS = ("answer", "expected", "expected_answer", "expected_output", "answers", "target", "output")
_WANTED = "a prompt (or question, input) and an answer (or expected, target, output)"


def load(path: Path, spec: TaskSpec) -> Any:
    is_json = path.suffix.lower() in JSON_SUFFIXES
    records = read_records(path) if is_json else read_table(path, _has_both, _WANTED)
    placed = [(place, _item(record, place)) for place, record in records]
    if not placed:
        raise ConfigError(f"{path} has no prompts")
    has_choices, match = "choices" in placed[0][1], spec.match or "contains"
    for place, item in placed:
        if ("choices" in item) != has_choices:
            raise ConfigError(f"{place}: either every item has choices, or none")
        if match == "last_number" and not has_choices and None in map(last_number, item["answers"]):
            raise ConfigError(f"{place} has an answer without a number, and match is last_number")
    items = list({repr(item): item for _, item in placed}.values())
    if len(items) < len(placed):
        logger.warning("%s repeats %d of its items; a repeat is no new evidence", path, len(placed) - len(items))

    # Functions, because lm-eval would take a string for a template.
    definition: dict[str, Any] = {
        "task": path.stem,
        "test_split": "test",
        "fewshot_split": "test",
        "doc_to_text": lambda item: item["prompt"],
    }
    if has_choices:
        definition |= {
            "output_type": "multiple_choice",
            "doc_to_choice": lambda item: item["choices"],
            "doc_to_target": lambda item: item["right"],
        }
    else:
        definition |= {
            "output_type": "generate_until",
            "doc_to_target": lambda item: item["answers"],
            "generation_kwargs": {"until": [], "max_gen_toks": DEFAULT_MAX_TOKENS},
            "metric_list": [{"metric": match, "aggregation": "mean", "higher_is_better": True}],
            "process_results": lambda item, replies: {match: int(is_match(match, replies[0], item["answers"]))},
        }
    return definitions.build(definition, {"test": items})[0]


def _spelled(key: str) -> str:
    return key.replace(" ", "_").replace("-", "_")


def _has_both(keys: Collection[str]) -> bool:
    found = set(map(_spelled, keys))
    return not found.isdisjoint(_PROMPT_KEYS) and not found.isdisjoint(_ANSWER_KEYS)


def _item(record: Any, place: str) -> dict[str, Any]:
    fields = {_spelled(key): value for key, value in record.items()} if isinstance(record, dict) else {}
    if not _has_both(fields):
        raise ConfigError(f"{place} needs {_WANTED}")
    prompt = _text(next(fields[key] for key in _PROMPT_KEYS if key in fields), place, "prompt")
    answer = next(fields[key] for key in _ANSWER_KEYS if key in fields)
    lettered = [fields[letter] for letter in ascii_lowercase[:8] if fields.get(letter) not in (None, "")]
    if "choices" not in fields and len(lettered) < 2:
        answers = answer if isinstance(answer, list) and answer else [answer]
        return {"prompt": prompt, "answers": [_text(entry, place, "answer") for entry in answers]}

    given = fields.get("choices", lettered)
    if not isinstance(given, list) or len(given) < 2:
        raise ConfigError(f"{place} needs two choices or more: a JSON list, or columns named A, B, C and so on")
    choices = [_text(choice, place, "choice") for choice in given]
    letters = (
        ascii_lowercase if "choices" in fields else [key for key in "abcdefgh" if fields.get(key) not in (None, "")]
    )
    # A number is never a position: nothing tells whether it counts from 0 or from 1.
    by_name = {name: index for index, name in enumerate(letters[: len(choices)])}
    by_name |= {choice.casefold(): index for index, choice in reversed(list(enumerate(choices)))}
    if (right := by_name.get(_text(answer, place, "answer").casefold())) is None:
        raise ConfigError(f"{place}: the answer {reprlib.repr(answer)} is neither one of the choices nor its letter")
    return {"prompt": prompt, "choices": choices, "right": right}


def _text(value: Any, place: str, what: str) -> str:
    text = str(value).strip() if isinstance(value, str | int | float) else ""
    if not text:
        raise ConfigError(f"{place} has an empty {what}, or one that is not text")
    if any(unicodedata.category(character) == "Cs" for character in text):
        raise ConfigError(f"{place} is not valid Unicode")
    return unicodedata.normalize("NFC", text.replace("\r\n", "\n"))
