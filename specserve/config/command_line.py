"""vLLM's ways of writing a command line, for our commands and for the argument parser of offline scripts."""

import json
import re
from collections.abc import Callable, Container, Sequence
from itertools import islice
from typing import Any

from specserve.config.dotted_keys import with_entry
from specserve.errors import ConfigError

_FLAG = re.compile(r"(?P<flag>--?[A-Za-z][\w-]*)(?:\.(?P<path>[^=\s]*))?(?:=(?P<value>.*))?", re.DOTALL)


def flag_for(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def plain_words(words: Sequence[str], resolve: Callable[[str], str] = str, valued: Container[str] = ()) -> list[str]:
    """Writes flags with hyphens, `-O3` in full, and the dotted keys of a flag as one JSON value.

    `resolve` gives a flag's usual spelling. The word after a flag in `valued` is left alone, whatever it looks like.
    """
    plain: list[str] = []
    entries: list[tuple[str, str, str]] = []
    remaining, after_the_flags = iter(words), []
    for word in remaining:
        if word == "--":
            after_the_flags = [word, *remaining]
        elif match := _FLAG.fullmatch(_with_long_level(word)):
            flag, path, value = match.groups()
            flag = resolve(flag.replace("_", "-") if flag.startswith("--") else flag)
            if path is not None:
                value = next(remaining, None) if value is None else value
                if value is None:
                    raise ConfigError(f"{word} needs a value")
                entries.append((flag, path, value))
            elif value is not None:
                plain.append(f"{flag}={value}")
            else:
                plain += [flag, *islice(remaining, 1 if flag in valued else 0)]
        else:
            plain.append(word)

    objects: dict[str, dict[str, Any]] = {}
    for flag, path, value in entries:
        objects[flag] = with_entry(flag, objects.get(flag) or _last_value(plain, flag), path, value)
    # They come last, because both parsers keep the last value of a flag.
    return [*plain, *(f"{flag}={json.dumps(value)}" for flag, value in objects.items()), *after_the_flags]


def _with_long_level(word: str) -> str:
    """Earlier releases of vLLM also took the compilation config after -O."""
    if word.startswith("-O."):
        return f"--compilation-config{word[2:]}"
    if word.startswith("-O"):
        level = word[2:].removeprefix("=")
        return f"--optimization-level={level}" if level else "--optimization-level"
    return word


def _last_value(words: Sequence[str], flag: str) -> str | None:
    value = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        if word == flag:
            value = following
        elif word.startswith(f"{flag}="):
            value = word.removeprefix(f"{flag}=")
    return value
