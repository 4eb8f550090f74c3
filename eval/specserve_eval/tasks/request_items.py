"""Makes requests of the rows of a task file, and of recorded traffic."""

import contextlib
import json
import logging
from collections.abc import Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from specserve.errors import ConfigError
from specserve.files.records import from_json_text
from specserve.files.traffic import SERVER_DEFAULTS, read_requests
from specserve_eval.settings import TaskSpec
from specserve_eval.tasks import rows as columns
from specserve_eval.tasks import structured
from specserve_eval.tasks.matching import check_answers
from specserve_eval.tasks.request_task import RequestItem
from specserve_eval.tasks.rows import Row

logger = logging.getLogger(__name__)

MAX_TRAFFIC_ITEMS = 10_000
_JSON_FIELDS = ("response_format", "guided_json")
# What any row may add to its prompt. A column of such a name that holds no JSON is the user's own.
_STRUCTURED_FIELDS = ("tools", "chat_template_kwargs", "structured_outputs", *_JSON_FIELDS)
# All else of a request that shapes a greedy reply.
_OTHER_FIELDS = (
    *("tool_choice", "parallel_tool_calls", "documents", "reasoning_effort"),
    *("add_generation_prompt", "continue_final_message", "add_special_tokens"),
    *("guided_regex", "guided_choice", "guided_grammar", "max_tokens", "max_completion_tokens", "min_tokens"),
    *("stop", "stop_token_ids", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "logit_bias", "allowed_token_ids", "bad_words"),
)
_TEXT_FIELDS = ("stop", "guided_regex", "guided_grammar")
_FIELDS = (*_STRUCTURED_FIELDS, *_OTHER_FIELDS)
_PROMPT_COLUMNS = (*columns.PROMPT_KEYS, *columns.CHAT_KEYS, *columns.SYSTEM_KEYS)


def are_requests(rows: Sequence[Row], spec: TaskSpec) -> bool:
    """Whether they are more than prompts with texts as their answers."""
    if spec.match in ("json", "tool_call") or spec.labels is False or not any(map(_has_label, rows)):
        return True
    as_text = (from_json_text(row.first(columns.ANSWER_KEYS)) for row in rows)
    if not (spec.match or spec.num_fewshot) and all(isinstance(answer, dict) for answer in as_text):
        return True
    return any(
        row.chat() or _structured_fields(row) or _holds_json(row.first((*columns.ANSWER_KEYS, *columns.CALL_KEYS)))
        for row in rows
    )


def items_of_rows(path: Path, rows: Sequence[Row], spec: TaskSpec, is_chat: bool) -> list[RequestItem]:
    if spec.labels is not False and any(map(_has_label, rows)):
        return [RequestItem(row.place, _body(row, is_chat), *_label(row, spec.match)) for row in rows]
    if spec.labels:
        raise ConfigError(f"{path} has no column of answers, such as {', '.join(columns.ANSWER_KEYS[:3])}")
    if spec.labels is None:
        unread = sorted({key for row in rows for key in row.fields} - {*_PROMPT_COLUMNS, *_FIELDS})
        listed = f" (its columns {', '.join(unread[:8])} are not read)" if unread else ""
        logger.warning("%s has no answers%s, so replies are compared with the baseline's", path, listed)
    return [RequestItem(row.place, _body(row, is_chat)) for row in rows]


def items_of_traffic(folder: Path) -> list[RequestItem]:
    """Backwards, since calibration reads from the front."""
    recorded = islice(read_requests(folder, backwards=True), MAX_TRAFFIC_ITEMS)
    return [RequestItem(place, _as_sent(record["request"])) for place, record in recorded]


def _as_sent(request: dict[str, Any]) -> dict[str, Any]:
    """Without the template arguments of the server that recorded it, since those under test take their place."""
    body = {key: value for key, value in request.items() if key in ("messages", "prompt", *_FIELDS)}
    if defaults := request.get(SERVER_DEFAULTS):
        body["chat_template_kwargs"] = {
            key: one for key, one in body["chat_template_kwargs"].items() if key not in defaults
        }
    return body


def _structured_fields(row: Row) -> dict[str, Any]:
    found = {key: row.strictly_structured(key) for key in _STRUCTURED_FIELDS}
    fields = {key: value for key, value in found.items() if value and isinstance(value, list | dict)}
    given = fields.pop("tools", [])
    tools = [given] if isinstance(given, dict) else given
    if tools and all(isinstance(tool, dict) for tool in tools):
        # Data sets often list the bare functions.
        fields["tools"] = [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]
    return fields


def _last_turn(row: Row) -> dict[str, Any] | None:
    """The assistant's message that ends a chat, unless the model is to continue it."""
    last = (row.chat() or [{}])[-1]
    return last if last.get("role") == "assistant" and not row.fields.get("continue_final_message") else None


def _has_label(row: Row) -> bool:
    return not row.fields.keys().isdisjoint((*columns.ANSWER_KEYS, *columns.CALL_KEYS)) or bool(_last_turn(row))


def _holds_json(answer: Any) -> bool:
    return any(isinstance(entry, dict) for entry in (answer if isinstance(answer, list) else [answer]))


def _body(row: Row, is_chat: bool) -> dict[str, Any]:
    chat, fields = row.chat(), _structured_fields(row)
    # Beside a plain prompt, a column such as `documents` or `stop` is likelier to be the user's own.
    others = _OTHER_FIELDS if chat else ("tool_choice", "parallel_tool_calls") if "tools" in fields else ()
    fields |= {key: _setting(row, key) for key in others if row.fields.get(key) not in (None, "")}
    if not is_chat:
        if chat or "tools" in fields:
            raise ConfigError(f"{row.place} has messages or tools, which need a model with a chat template")
        return {"prompt": "\n\n".join([*(one["content"] for one in row.system()), row.prompt()]), **fields}
    messages = (chat[:-1] if _last_turn(row) else chat) if chat else [{"role": "user", "content": row.prompt()}]
    if not messages:
        raise ConfigError(f"{row.place} has no message before the assistant's")
    return {"messages": messages if messages[0]["role"] == "system" else row.system() + messages, **fields}


def _setting(row: Row, key: str) -> Any:
    """A table holds numbers and switches as text too."""
    value = row.structured(key)
    if isinstance(value, str) and key not in _TEXT_FIELDS:
        with contextlib.suppress(ValueError):
            return json.loads(value.lower())
    return value


def _label(row: Row, asked: str | None) -> tuple[str, tuple[str, ...]]:
    """How to match it, and the answers that are right. Without a `match`, the kind of answer decides."""
    fields, turn = _structured_fields(row), _last_turn(row) or {}
    listed = next((row.structured(key) for key in columns.CALL_KEYS if row.fields.get(key) not in (None, "")), None)
    given = row.first(columns.ANSWER_KEYS)
    if (listed := listed or turn.get("tool_calls") or (listed if given is None else None)) is not None:
        return "tool_call", (_calls(row, listed),)
    answer = turn["content"] if given is None and turn else row.answer() if given is None else given
    value = from_json_text(answer)
    # Where a chat with tools ends in prose, what it shows is that no call is wanted.
    is_prose = turn and given is None and isinstance(value, str)
    if asked == "tool_call" or (asked is None and is_prose and "tools" in fields):
        return "tool_call", (_calls(row, [] if is_prose else value),)
    if asked is None and "tools" in fields and structured.read_calls(value) is not None:
        return "tool_call", (_calls(row, value),)
    is_json = _holds_json(value) or (isinstance(value, list) and not fields.keys().isdisjoint(_JSON_FIELDS))
    if asked == "json" or (asked is None and is_json):
        found = structured.json_in(answer, False) if isinstance(answer, str) else structured.canonical(answer)
        if found is None:
            raise ConfigError(f"{row.place} has an answer that is not valid JSON, and match is json")
        return "json", (found,)
    texts = row.answer_texts(answer)
    check_answers(asked or "contains", texts, row.place)
    return asked or "contains", tuple(texts)


def _calls(row: Row, value: Any) -> str:
    if (calls := structured.read_calls(value)) is None:
        raise ConfigError(f'{row.place} needs as its answer a call like {{"name": ..., "arguments": ...}}, or a list')
    return structured.canonical_calls(calls)
