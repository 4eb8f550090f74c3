"""Whether a generated reply gives the expected answer."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

from specserve.errors import ConfigError

_GROUPED = r"[1-9]\d{0,2}(?:,\d{3})+(?!\d)(?:\.\d+)?"  # any other comma is a decimal one
_NUMBER = re.compile(rf"(?:(?<![\w)])-)?(?<!\d)(?:{_GROUPED}|\d+(?:[.,]\d+)?|(?<![\w.])\.\d+)(?:e[-+]?\d{{1,3}}\b)?")
_CAPITAL = re.compile(r"\b(?!I [a-z]|I')[A-Z]\b")
# Scripts that put no spaces between words: Thai to Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")


def is_match(method: str, reply: str, answers: Sequence[str]) -> bool:
    """Letter case, spacing and a closing full stop do not count, and numbers compare by value."""
    return any(
        _names_letter(reply, answer)
        if method == "contains" and re.fullmatch("[A-Za-z]", answer)
        else _matches(method, plain(reply), plain(answer))
        for answer in answers
    )


def check_answers(method: str, answers: Sequence[str], place: str) -> None:
    if method == "last_number" and None in map(last_number, answers):
        raise ConfigError(f"{place} has an answer without a number, and match is last_number")


def last_number(text: str) -> Decimal | None:
    return next(reversed(_numbers(text)), None)


def plain(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").casefold().split()
    return " ".join(words).rstrip(".") or text.strip()


def _numbers(text: str) -> list[Decimal]:
    found = _NUMBER.findall(text)
    return [Decimal(number.replace(",", "" if re.match(f"-?{_GROUPED}", number) else ".")) for number in found]


def _names_letter(reply: str, letter: str) -> bool:
    """The article in "a cat" is no answer, and a reply that lists all letters gives only its first."""
    first = _CAPITAL.search(reply)
    return (first[0] if first else reply.strip(" \n.()")).lower() == letter.lower()


def _matches(method: str, reply: str, answer: str) -> bool:
    if method == "last_number":
        return last_number(reply) == last_number(answer)
    if _NUMBER.fullmatch(answer):
        return (method == "contains" or bool(_NUMBER.fullmatch(reply))) and _numbers(answer)[0] in _numbers(reply)
    if method == "exact":
        return reply == answer
    before, after = (not _UNSPACED.match(edge) for edge in (answer[0], answer[-1]))
    is_whole = re.search(r"(?<!\w)" * before + re.escape(answer) + r"(?!\w)" * after, reply)
    return bool(is_whole) and set(_numbers(answer)) <= set(_numbers(reply))  # "5%" is not in "3.5%"
