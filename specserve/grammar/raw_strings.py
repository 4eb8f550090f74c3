"""A string's schema as regular expressions, for a string that is written without JSON's quotes and escapes."""

import re

from specserve.errors import RequestError
from specserve.grammar.json_schema import Schema, values_of

_ANY = "(?s:.*)"
_LEAP_YEAR = "([0-9]{2}(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DAY = "((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"([1-9][0-9]{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]{{1,9}})?(Z|[+-]{_CLOCK})"
_HOST = r"[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*(\.[a-zA-Z0-9]+(-+[a-zA-Z0-9]+)*)*"
_OCTET = "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_URI_TEXT = "([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "email": rf"[a-zA-Z0-9_%+-]+(\.[a-zA-Z0-9_%+-]+)*@{_HOST}",
    "hostname": _HOST,
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "uri": f"[a-z][a-z0-9+.-]*:{_URI_TEXT}(#{_URI_TEXT})?",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
}


def exactly(text: str) -> str:
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):x}}}" for char in text)


def string_patterns(schema: Schema, is_lenient: bool) -> list[str]:
    """The whole string has to match all of them."""
    patterns = []
    if (values := values_of(schema)) is not None:
        patterns.append("|".join(exactly(value) for value in values if isinstance(value, str)))
    if "minLength" in schema or "maxLength" in schema:
        least, most = schema.get("minLength", 0), schema.get("maxLength", "")
        if not re.fullmatch(r"\d+,\d*", f"{least},{most}"):
            raise RequestError("minLength and maxLength must be counts", "tools")
        patterns.append(f"(?s:.{{{least},{most}}})")
    if isinstance(pattern := schema.get("pattern"), str):
        # A pattern may match anywhere in the string, unless it is anchored.
        before = "" if "^" in pattern.replace("[^", "") else _ANY
        patterns.append(f"{before}(?:{pattern}){'' if '$' in pattern else _ANY}")
    if isinstance(name := schema.get("format"), str):
        if name in _FORMATS:
            patterns.append(_FORMATS[name])
        elif not is_lenient:
            raise RequestError(f"the format {name[:40]!r} cannot be enforced in this model's tool calls", "tools")
    return patterns
