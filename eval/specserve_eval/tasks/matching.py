"""Whether a generated reply gives the expected answer."""

import re
import unicodedata
from collections.abc import Sequence
from decimal import Decimal

_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?<![\d.,])(?:\d{1,3}(?:,\d{3})+(?!\d)(?:\.\d+)?|\d+(?:[.,]\d+)?)")
_THOUSANDS = re.compile(r",(?=\d{3}(?!\d))")
# Scripts that put no spaces between words: Thai to Myanmar, Khmer, kana and Han.
_UNSPACED = re.compile("[\u0e00-\u109f\u1780-\u17ff\u3040-\u9fff]")


def is_match(method: str, reply: str, answers: Sequence[str]) -> bool:
    """Letter case, spacing and a closing full stop do not count, and numbers compare by value."""
    return any(_matches(method, _plain(reply), _plain(answer)) for answer in answers)


def last_number(text: str) -> Decimal | None:
    return next(reversed(_numbers(text)), None)


def _plain(text: str) -> str:
    words = unicodedata.normalize("NFKC", text).replace("\N{MINUS SIGN}", "-").casefold().split()
    return " ".join(words).rstrip(".") or text.strip()


def _numbers(text: str) -> list[Decimal]:
    return [Decimal(_THOUSANDS.sub("", found).replace(",", ".")) for found in _NUMBER.findall(text)]


def _matches(method: str, reply: str, answer: str) -> bool:
    if method == "last_number":
        return last_number(reply) == last_number(answer)
    if _NUMBER.fullmatch(answer):
        return (method == "contains" or bool(_NUMBER.fullmatch(reply))) and _numbers(answer)[0] in _numbers(reply)
    if method == "exact":
        return reply == answer
    before, after = (not _UNSPACED.match(edge) for edge in (answer[0], answer[-1]))
    return bool(re.search(r"(?<!\w)" * before + re.escape(answer) + r"(?!\w)" * after, reply))
