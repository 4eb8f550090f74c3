"""A command that takes every option of `vllm serve`, written in any of vLLM's ways."""

import os
import re
from collections.abc import Iterator, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from typer.core import TyperCommand

from specserve.config.command_line import flag_for, plain_words
from specserve.config.spelling import negations
from specserve.config.vllm_options import FLAGS, SHORT_FLAGS
from specserve.errors import ConfigError

VLLM_OPTIONS = "specserve.vllm_options"  # their key in the context's `meta`
_HUB_ID = re.compile(r"[\w.-]+/[\w.-]+")


class VllmStyleCommand(TyperCommand):
    """It reads vLLM's other options itself. Declaring hundreds to Typer would slow the start of every command."""

    def flag_kinds(self) -> dict[str, str]:
        """Each flag in its usual spelling, and whether it is one of the switches, values or lists."""
        kinds = {"--model": "values", "--help": "switches"}
        for name, option in FLAGS.items():
            kinds[flag_for(name)] = option.kind
            if option.kind == "switches":
                kinds[flag_for(f"no_{name}")] = option.kind
        for own in self._own_options():
            kind = "switches" if own.is_flag else "lists" if own.multiple else "values"
            kinds |= dict.fromkeys([max(own.opts, key=len), *own.secondary_opts], kind)
        return kinds

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        kinds = self.flag_kinds()
        valued = [flag for flag, kind in kinds.items() if kind != "switches"]
        try:
            words = plain_words(_with_token_value(args), partial(_resolve, self._spellings(kinds)), valued)
            words, ctx.meta[VLLM_OPTIONS] = self._split(words, kinds)
        except ConfigError as error:
            ctx.fail(str(error))
        return super().parse_args(ctx, words)

    def _own_options(self) -> list[Any]:
        return [one for one in self.params if one.param_type_name == "option"]

    def _spellings(self, kinds: Mapping[str, str]) -> dict[str, str]:
        """The flag that each spelling stands for."""
        spellings = {short: flag_for(name) for short, name in SHORT_FLAGS.items()} | {"-h": "--help"}
        for flag in kinds:
            if flag.startswith("--no-"):
                switch = _name(flag).removeprefix("no_")
                spellings |= {flag_for(name): flag for name in negations(switch)}
                spellings |= {flag_for(f"no_{name}"): flag_for(switch) for name in negations(switch)[1:]}
        for own in self._own_options():
            spellings |= dict.fromkeys(own.opts, max(own.opts, key=len))
        return spellings | {flag: flag for flag in kinds}

    def _split(self, words: list[str], kinds: Mapping[str, str]) -> tuple[list[str], dict[str, Any]]:
        """Returns the words for Typer, and the values of vLLM's other options."""
        own_flags = {"--help", *(flag for own in self._own_options() for flag in (*own.opts, *own.secondary_opts))}
        takes_many_arguments = any(one.nargs == -1 for one in self.params)
        given = {word.partition("=")[0] for word in words}
        has_model = "--model" in given
        ours: list[str] = []
        theirs: dict[str, Any] = {}

        def continues(listed: str, word: str) -> bool:
            """After one of our own flags, a word stays an argument for as long as the command can take one."""
            if listed not in own_flags:
                return True
            # A config file may name the model. A second API key must not be looked up on the hub then.
            is_no_model = "--config" in given and not _looks_like_a_model(word)
            return not takes_many_arguments and (has_model or is_no_model)

        open_list = None  # the flag that may take the next word too
        for flag, value in _flags_and_values(words, kinds):
            if flag is None and open_list and continues(open_list, value or ""):
                flag = open_list
            if flag is None:
                ours.append(value or "")
                has_model = True
            elif flag == "--model":
                ours.insert(0, value or "")
            elif flag in own_flags or flag not in kinds:
                ours += [flag] if value is None else [flag, value]
            elif kinds[flag] == "lists":
                theirs.setdefault(_name(flag), []).append(value)
            elif kinds[flag] == "switches":
                theirs[_name(flag).removeprefix("no_")] = not flag.startswith("--no-")
            else:
                theirs[_name(flag)] = value
            open_list = flag if flag and kinds.get(flag) == "lists" else None
        return ours, theirs


def _flags_and_values(words: list[str], kinds: Mapping[str, str]) -> Iterator[tuple[str | None, str | None]]:
    """An argument has no flag, and a switch has no value."""
    remaining = iter(words)
    for word in remaining:
        flag, equals, attached = word.partition("=")
        if word == "--":
            yield word, None
            yield from ((None, argument) for argument in remaining)
        elif flag not in kinds:
            if word.startswith("--"):
                close = get_close_matches(flag, kinds, n=1)
                raise ConfigError(f"No such option: {flag}" + (f"; did you mean {close[0]}?" if close else ""))
            yield (word, None) if word.startswith("-") else (None, word)  # Typer reads or refuses -qawq
        elif kinds[flag] == "switches":
            if equals and flag != "--help":  # vLLM's help takes a topic
                raise ConfigError(f"{flag} does not take a value")
            yield flag, None
        else:
            value = attached if equals else next(remaining, None)
            # Left without its value by an empty variable, a flag must not swallow --require-gate or --api-key=KEY.
            if value is None or (not equals and re.match("--[a-z]", value)):
                raise ConfigError(f"{flag} requires an argument")
            yield flag, value


def _looks_like_a_model(word: str) -> bool:
    is_path = word.startswith((".", "/", "~")) or os.path.isdir(word)  # noqa: PTH112  Path raises on odd names
    return is_path or _HUB_ID.fullmatch(word) is not None


def _name(flag: str) -> str:
    return flag.removeprefix("--").replace("-", "_")


def _resolve(spellings: Mapping[str, str], flag: str) -> str:
    """As in vLLM, the start of a flag is enough if no other flag starts so: `--tensor-parallel`."""
    if flag in spellings:
        return spellings[flag]
    meant = {usual for spelling, usual in spellings.items() if flag.startswith("--") and spelling.startswith(flag)}
    return meant.pop() if len(meant) == 1 else flag


def _with_token_value(words: list[str]) -> list[str]:
    """`--hf-token` may have no value. It then asks for the token of the last login."""
    return [
        "--hf-token=True" if word in ("--hf-token", "--hf_token") and following.startswith("-") else word
        for word, following in zip(words, [*words[1:], "-"], strict=False)
    ]
