"""A user's own file of prompts with texts or choices as their answers, as an lm-eval task."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import definitions
from specserve_eval.tasks.answer_items import items_of
from specserve_eval.tasks.matching import check_answers, is_match
from specserve_eval.tasks.rows import Row

logger = logging.getLogger(__name__)

DEFAULT_MAX_TOKENS = 128


def load(path: Path, rows: Sequence[Row], spec: TaskSpec) -> Any:
    placed = items_of(rows)
    has_choices, match = "choices" in placed[0][1], spec.match or "contains"
    for place, item in () if has_choices else placed:
        check_answers(match, item["answers"], place)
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
