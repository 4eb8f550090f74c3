"""vLLM's settings that have no counterpart here: accepted where they cannot change an output, else refused by name."""

import logging
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from specserve.config.checks import mapping
from specserve.config.dotted_keys import typed
from specserve.config.vllm_options import FLAGS, OPTIONS, REPLACEABLE_TEMPLATES, SUBSTITUTES, VllmOption
from specserve.errors import ConfigError
from specserve.files.records import read_text

logger = logging.getLogger(__name__)

NAMES = tuple(FLAGS)
# They are settings of our server, but vLLM's offline engine takes them too.
OF_A_SERVER = ("served_model_name", "reasoning_parser", "shutdown_timeout", "otlp_traces_endpoint", "disable_log_stats")
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "max_new_tokens")
_WITH_LISTED_KEYS = dict.fromkeys(name.partition(".")[0] for name in OPTIONS if "." in name)
_EXAMPLE_TEMPLATE = re.compile(r"(.*/)?examples/(?P<file>[\w.-]+\.jinja)")
_NONE_THAT_ASKS = ("fingerprint_mode", "none")  # it would hide system_fingerprint

# A setting, and why it has no effect.
Note = tuple[str, str]


def translate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are ours, of those that `respell` gives. One line of the log names the others."""
    ours = _with_keys_apart({name: value for name, value in settings.items() if value is not None})
    _read_generation_folder(ours)
    notes = [*_drop_options(ours), *_substitute_values(ours), *_drop_example_template(ours)]
    notes += [(name, "only a server uses this") for name in OF_A_SERVER if ours.pop(name, None)]
    by_reason: dict[str, list[str]] = {}
    for name, reason in notes:
        by_reason.setdefault(reason, []).append(name)
    if by_reason:
        listed = "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
        logger.warning("Accepted, but without effect here: %s", listed)
    return ours


def _with_keys_apart(settings: dict[str, Any]) -> dict[str, Any]:
    """Each key of a JSON option that the table lists becomes a setting of its own."""
    for name in _WITH_LISTED_KEYS:
        entries = mapping(name, settings.pop(name, None))
        # With no requests to remember, vLLM drafts nothing from other requests' text.
        if name == "speculative_config" and entries.get("suffix_decoding_max_cached_requests") == 0:
            del entries["suffix_decoding_max_cached_requests"]
            entries["suffix_decoding_corpus_tokens"] = 0
        settings |= {f"{name}.{key}": entries.pop(key) for key in list(entries) if f"{name}.{key}" in OPTIONS}
        if entries:
            settings[name] = entries
    return settings


def _drop_options(settings: dict[str, Any]) -> Iterator[Note]:
    for option in [OPTIONS[name] for name in settings if name in OPTIONS]:
        value = settings.pop(option.name)
        if option.outcome == "ignored":
            yield option.name, option.text
        elif not _is_off(value) or (option.name, str(value)) == _NONE_THAT_ASKS:
            if not _is_allowed(option, value, settings):
                allowed = [one for one in option.allowed if one != "auto"] or option.allowed
                support = f"is supported only as {' or '.join(allowed)}" if allowed else "is not supported"
                # The value is not shown, since it may be a secret.
                raise ConfigError(f"{option.name} {support}: {option.text}")
            yield option.name, "the value changes nothing"


def _is_off(value: object) -> bool:
    if isinstance(value, list | tuple | set):
        return all(map(_is_off, value))
    return str(value).strip().lower() in ("", "false", "none", "null", "{}", "[]")


def _is_allowed(option: VllmOption, value: object, settings: Mapping[str, Any]) -> bool:
    if option.same_as and str(value) == str(settings.get(option.same_as)):
        return True
    values = _media_counts(value) if option.name == "limit_mm_per_prompt" else [value]
    allowed = [typed(one.lower()) for one in option.allowed]
    return all(typed(str(one).lower()) in allowed for one in values)


def _media_counts(limits: object) -> list[object]:
    """From `{"image": 0}`, `{"video": {"count": 0}}` or the older `image=0,video=0`."""
    if isinstance(limits, str) and not limits.lstrip().startswith("{"):
        return [entry.rpartition("=")[2] for entry in limits.split(",")]
    entries = mapping("limit_mm_per_prompt", limits).values()
    return [entry.get("count") if isinstance(entry, Mapping) else entry for entry in entries]


def _substitute_values(settings: dict[str, Any]) -> Iterator[Note]:
    for (name, theirs), ours in SUBSTITUTES.items():
        if str(settings.get(name)).lower() == theirs:
            settings[name] = ours
            yield f"{name}={theirs}", f"{ours} is used instead"


def _drop_example_template(settings: dict[str, Any]) -> Iterator[Note]:
    """Published commands name templates in vLLM's repository, which a user of specserve has not cloned."""
    path = str(settings.get("chat_template"))
    match = _EXAMPLE_TEMPLATE.fullmatch(path)
    if match and not os.path.exists(os.path.expanduser(path)):  # noqa: PTH110, PTH111  Path raises on odd names
        if match["file"] not in REPLACEABLE_TEMPLATES:
            raise ConfigError(
                f"the chat template {path} does not exist, and the model's own would not do the same; "
                "copy the file from the examples in vLLM's source, or leave chat_template out"
            )
        del settings["chat_template"]
        yield "chat_template", f"vLLM's {match['file']} is not here, so the model's own template is used"


def _read_generation_folder(settings: dict[str, Any]) -> None:
    """The defaults in a folder's generation_config.json act as overrides of none."""
    source = str(settings.get("generation_config", "auto"))
    if source in ("auto", "vllm") or not os.path.isfile(f"{source}/generation_config.json"):  # noqa: PTH113
        return
    stated = mapping(f"generation_config.json in {source}", read_text(Path(source, "generation_config.json")))
    overrides = mapping("override_generation_config", settings.get("override_generation_config"))
    settings["generation_config"] = "vllm"
    settings["override_generation_config"] = {key: stated[key] for key in SAMPLING_KEYS if key in stated} | overrides
