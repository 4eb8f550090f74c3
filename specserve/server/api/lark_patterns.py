"""Rewrites a Lark grammar as a regular expression.

A custom tool's input is a string inside a call, where JSON Schema can demand a pattern but not a grammar. Rules
that nest are unrolled to a limited depth, so that the pattern matches only what the grammar does, though not all of it.
"""

import json
import re
from dataclasses import dataclass

from specserve.errors import RequestError
from specserve.process.abandonment import stop_if_abandoned

MAX_PATTERN_CHARACTERS = 32 << 10
MAX_RECURSION = 8
_MAX_EXPANSIONS = 20_000

_STRING, _NAME = r'"(?:[^"\\\n]|\\.)*"', r"[A-Za-z_](?:\w|-(?!>))*"
_TOKEN = re.compile(
    rf"(?P<skipped>[ \t\r]+|(?://|#)[^\n]*|->[ \t]*{_NAME})|(?P<range>{_STRING}\.\.{_STRING})"
    rf"|(?P<string>{_STRING}i?)|(?P<regex>/(?:[^/\\\n]|\\.)+/[is]*)|(?P<repeat>[?*+]|~ *\d+(?:\.\.\d+)?|\{{\d+,?\d*\}})"
    rf"|(?P<name>{_NAME})|(?P<directive>%\w+)|(?P<mark>\n|\.\d+|[:|()\[\].,!])|(?P<other>.)"
)
_FLOAT = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)(?:[eE][+-]?[0-9]+)?|[0-9]+[eE][+-]?[0-9]+"
_COMMON = {
    **{"DIGIT": "[0-9]", "HEXDIGIT": "[0-9a-fA-F]", "INT": "[0-9]+", "SIGNED_INT": "[+-]?[0-9]+"},
    **{"DECIMAL": r"[0-9]+\.[0-9]*|\.[0-9]+", "FLOAT": _FLOAT, "SIGNED_FLOAT": f"[+-]?(?:{_FLOAT})"},
    **{"NUMBER": f"{_FLOAT}|[0-9]+", "SIGNED_NUMBER": f"[+-]?(?:{_FLOAT}|[0-9]+)"},
    **{"LCASE_LETTER": "[a-z]", "UCASE_LETTER": "[A-Z]", "LETTER": "[a-zA-Z]", "WORD": "[a-zA-Z]+"},
    **{"CNAME": "[a-zA-Z_][a-zA-Z_0-9]*", "ESCAPED_STRING": r'"(?:[^"\\\n]|\\.)*"'},
    **{"WS_INLINE": r"[ \t]+", "WS": r"[ \t\f\r\n]+", "CR": r"\r", "LF": r"\n", "NEWLINE": r"(?:\r?\n)+"},
}


@dataclass(frozen=True)
class _Item:
    """A pattern, the name of a rule, or alternatives in brackets."""

    repeat: str = ""
    pattern: str = ""
    name: str = ""
    alternatives: "_Alternatives" = ()


_Alternatives = tuple[tuple[_Item, ...], ...]
_Token = tuple[str, str]  # its kind and its text


class _TooLargeError(Exception):
    pass


def lark_pattern(grammar: str) -> str:
    try:
        rules, ignored = _read(grammar)
        pattern = None
        for depth in range(1, MAX_RECURSION + 1):
            try:
                unroller = _Unroller(rules, ignored, depth)
                pattern = unroller.whole()
            except _TooLargeError:
                break
            if not unroller.has_cut_a_rule:
                break
    except RecursionError:
        raise _unusable("is nested too deeply") from None
    if pattern is None:
        raise _unusable(f"matches nothing, or needs a pattern of over {MAX_PATTERN_CHARACTERS} characters")
    return pattern


def _unusable(why: str) -> RequestError:
    return RequestError(f"the Lark grammar of a custom tool {why}", "tools")


def _read(grammar: str) -> tuple[dict[str, _Alternatives], _Alternatives]:
    """Its rules and terminals, and what it ignores between terminals."""
    lines: list[list[_Token]] = [[]]
    for token in _TOKEN.finditer(grammar):
        stop_if_abandoned()
        if token.lastgroup == "other":
            raise _unusable(f"has syntax that is not supported: {grammar[token.start() :][:40]!r}")
        if token[0] == "|" and not lines[-1] and len(lines) > 1:
            lines.pop()  # it continues the rule above
        if token[0] == "\n":
            if lines[-1]:
                lines.append([])
        elif token.lastgroup != "skipped":
            lines[-1].append((token.lastgroup or "", token[0]))
    rules: dict[str, _Alternatives] = {}
    ignored: _Alternatives = ()
    for line in filter(None, lines):
        words = [text for _, text in line]
        if words[:2] == ["%import", "common"]:
            names = [word for word in words[2:] if word in _COMMON]
            rules |= {name: ((_Item(pattern=_COMMON[name]),),) for name in names}
        elif words[0] == "%ignore":
            ignored += _alternatives(list(reversed(line[1:])))
        elif head := re.match(rf"[?!]?({_NAME})(?:\.\d+)?:", "".join(words[:4])):
            if head[1] in rules:
                raise _unusable(f"defines {head[1][:40]!r} twice")
            alternatives = _alternatives(list(reversed(line[words.index(":") + 1 :])))
            rules[head[1]] = _with_loops(head[1], alternatives)
        else:
            raise _unusable(f"has a line that is not supported: {' '.join(words)[:80]!r}")
    return rules, ignored


def _with_loops(name: str, alternatives: _Alternatives) -> _Alternatives:
    """`a: a X | Y a | Z` is `a: Y* Z X*`. Lists and operators are written so, and a loop has no limit on its length."""
    itself, before, plain, after = _Item(name=name), [], [], []
    for sequence in alternatives:
        if sequence and sequence[0] == itself:
            after.append(sequence[1:])
        elif sequence and sequence[-1] == itself:
            before.append(sequence[:-1])
        else:
            plain.append(sequence)
    if not (before or after):
        return alternatives
    loop_before, loop_after = _Item("*", alternatives=tuple(before)), _Item("*", alternatives=tuple(after))
    return ((loop_before, _Item(alternatives=tuple(plain)), loop_after),)


def _alternatives(tokens: list[_Token], closer: str = "") -> _Alternatives:
    """Takes tokens from the end of the list, up to the closing bracket."""
    alternatives: list[list[_Item]] = [[]]
    while tokens:
        kind, text = tokens.pop()
        if text == closer:
            return tuple(map(tuple, alternatives))
        if text == "|":
            alternatives.append([])
        elif kind == "repeat" and alternatives[-1]:
            repeat = f"{{{text[1:].strip().replace('..', ',')}}}" if text[0] == "~" else text
            alternatives[-1][-1] = _Item(repeat, alternatives=((alternatives[-1][-1],),))
        elif text in ("(", "["):
            is_optional = text == "["
            inner = _alternatives(tokens, "]" if is_optional else ")")
            alternatives[-1].append(_Item("?" if is_optional else "", alternatives=inner))
        else:
            alternatives[-1].append(_Item(name=text) if kind == "name" else _Item(pattern=_terminal(kind, text)))
    if closer:
        raise _unusable(f"lacks a {closer}")
    return tuple(map(tuple, alternatives))


def _terminal(kind: str, text: str) -> str:
    if kind == "range":
        return "[{}-{}]".format(*map(_literal, re.findall(_STRING, text)))
    if kind not in ("string", "regex"):
        raise _unusable(f"has {text[:40]!r} where it is not supported")
    body, _, flags = text.rpartition(text[0])
    pattern = _literal(f'{body}"') if kind == "string" else body[1:]
    return f"(?{flags}:{pattern})" if flags or not pattern else pattern


def _literal(quoted: str) -> str:
    try:
        text: str = json.loads(quoted, strict=False)
    except ValueError:
        raise _unusable(f"has a string with an unknown escape: {quoted[:40]}") from None
    return re.sub(r"[\\.^$*+?()\[\]{}|-]", r"\\\g<0>", text)


class _Unroller:
    """None stands for a pattern that matches nothing, as that of a rule past the depth."""

    def __init__(self, rules: dict[str, _Alternatives], ignored: _Alternatives, depth: int) -> None:
        self._rules, self._depth = rules, depth
        self._uses = dict.fromkeys(rules, 0)
        self._num_expansions = 0
        self.has_cut_a_rule = False  # whether a greater depth would match more
        self._ignored = self._item(_Item("*", alternatives=ignored), "") or ""

    def whole(self) -> str | None:
        pattern = self._item(_Item(name="start"), self._ignored)
        return None if pattern is None else self._ignored + pattern

    def _item(self, item: _Item, after_terminal: str) -> str | None:
        self._num_expansions += 1
        if self._num_expansions > _MAX_EXPANSIONS:
            raise _TooLargeError
        if item.pattern:
            return f"(?:{item.pattern}){after_terminal}"
        if item.name:
            return self._rule(item.name, after_terminal)
        pattern = self._any_of(item.alternatives, after_terminal)
        if pattern is None:
            return "" if item.repeat in ("?", "*") or item.repeat.startswith("{0") else None
        return f"(?:{pattern}){item.repeat}"

    def _rule(self, name: str, after_terminal: str) -> str | None:
        stop_if_abandoned()
        if name not in self._rules:
            raise _unusable(f"does not define {name[:40]!r}")
        if self._uses[name] == self._depth:
            self.has_cut_a_rule = True
            return None
        self._uses[name] += 1
        is_terminal = name.isupper()  # nothing is ignored inside one
        pattern = self._any_of(self._rules[name], "" if is_terminal else after_terminal)
        self._uses[name] -= 1
        return None if pattern is None else f"(?:{pattern}){after_terminal if is_terminal else ''}"

    def _any_of(self, alternatives: _Alternatives, after_terminal: str) -> str | None:
        patterns, size = [], 0
        for sequence in alternatives:
            parts = []
            for item in sequence:
                if (part := self._item(item, after_terminal)) is None:
                    break
                parts.append(part)
                if (size := size + len(part)) > MAX_PATTERN_CHARACTERS:
                    raise _TooLargeError
            else:
                patterns.append("".join(parts))
        return "|".join(patterns) if patterns else None
