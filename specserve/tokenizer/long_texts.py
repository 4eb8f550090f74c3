"""Tokenizes a long text in overlapping pieces. At once, that would take 500 bytes for each token."""

from specserve.process.abandonment import stop_if_abandoned
from specserve.tokenizer.tokenizer import Tokenizer

PIECE_CHARACTERS = 1 << 17
_OVERLAP = 64  # tokens. A cut changes only those near it


def encode_in_pieces(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    """The tokens of `tokenizer.encode`, which takes over if two pieces disagree where they overlap."""
    if len(text) <= PIECE_CHARACTERS:
        return tokenizer.encode(text, add_special_tokens)
    tokens: list[int] = []
    piece = _located(tokenizer, text, start := 0)
    while start + PIECE_CHARACTERS < len(text):
        stop_if_abandoned()
        if len(piece) <= 3 * _OVERLAP:
            return tokenizer.encode(text, add_special_tokens)
        start, shared = piece[-3 * _OVERLAP][1], piece[-2 * _OVERLAP : -_OVERLAP]
        following = _located(tokenizer, text, start)
        joins = [place for place in range(4 * _OVERLAP) if following[place : place + _OVERLAP] == shared]
        if not joins:
            return tokenizer.encode(text, add_special_tokens)
        tokens += [token for token, _ in piece[: -2 * _OVERLAP]]
        piece = following[joins[0] :]
    tokens += [token for token, _ in piece]
    plain, framed = tokenizer.encode("a", False), tokenizer.encode("a", add_special_tokens)
    opening = framed.index(plain[0])
    return framed[:opening] + tokens + framed[opening + len(plain) :]


def _located(tokenizer: Tokenizer, text: str, start: int) -> list[tuple[int, int]]:
    """Each token of the piece, with its place in the whole text."""
    native = tokenizer.transformers.backend_tokenizer
    (encoding,) = native.encode_batch([text[start : start + PIECE_CHARACTERS]], add_special_tokens=False)
    return [(token, start + first) for token, (first, _) in zip(encoding.ids, encoding.offsets, strict=True)]
