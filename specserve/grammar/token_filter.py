"""`allowed_token_ids` and `bad_words` as masks, which are made once for all sequences of a call."""

from array import array
from collections.abc import Iterable, Sequence

from specserve_kernels.sampling import mask_size


def token_bits(tokens: Iterable[int], vocab: int) -> int:
    mask = bytearray(mask_size(vocab))
    for token in tokens:
        mask[token >> 3] |= 1 << (token & 7)
    return int.from_bytes(mask, "little")


class TokenFilter:
    def __init__(self, vocab: int, allowed_tokens: Iterable[int] | None, bad_words: Iterable[Sequence[int]]) -> None:
        self._vocab = vocab
        self.longest_opening = 0
        # A word's last token is banned after the others, its opening. Openings are kept as bytes, which are quick
        # to send to the engine and to compare, under their own last token.
        self._banned_after: dict[int, dict[bytes, list[int]]] = {}
        always_banned = []
        for *opening, last in bad_words:
            if opening:
                by_opening = self._banned_after.setdefault(opening[-1], {})
                by_opening.setdefault(array("i", opening).tobytes(), []).append(last)
                self.longest_opening = max(self.longest_opening, len(opening))
            else:
                always_banned.append(last)
        allowed = (1 << vocab) - 1 if allowed_tokens is None else token_bits(map(int, allowed_tokens), vocab)
        self._allowed = allowed & ~token_bits(always_banned, vocab)

    def allowed_after(self, recent: Sequence[int]) -> int:
        """A bit for each token. `recent` is the end of the reply, with `longest_opening` tokens if it has so many."""
        if not recent or recent[-1] not in self._banned_after:
            return self._allowed
        ending = array("i", recent).tobytes()
        openings = self._banned_after[recent[-1]].items()
        banned = [token for opening, tokens in openings if ending.endswith(opening) for token in tokens]
        return self._allowed & ~token_bits(banned, self._vocab)
