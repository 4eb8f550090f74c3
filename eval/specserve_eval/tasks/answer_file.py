"""A user's own file of prompts and expected answers, as an lm-eval task."""

import logging
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import JSON_SUFFIXES
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import definitions
from specserve_eval.tasks.answer_items import read_items
from specserve_eval.tasks.matching import is_match, last_number

logger = logging.getLogger(__name__)

SUFFIXES = (".csv", ".tsv", *JSON_SUFFIXES)
DEFAULT_MAX_TOKENS = 128


def load(path: Path, spec: TaskSpec) -> Any:
    placed = read_items(path)
    has_choices, match = "choices" in placed[0][1], spec.match or "contains"
    for place, item in placed:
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
