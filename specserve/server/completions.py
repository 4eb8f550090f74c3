"""/v1/completions."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

from specserve.engine.messages import Update
from specserve.errors import RequestError
from specserve.server.calls import Call, Context, Json, finite
from specserve.server.schemas import CompletionBody
from specserve_kernels.sampling import TokenScore

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES_PER_CALL = 2048


def _characters(raw: bytes) -> int:
    """How many characters begin in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


class CompletionCall(Call):
    ID_PREFIX, OBJECT, CHUNK_OBJECT = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, context: Context) -> None:
        super().__init__(body, context)
        prompts = body.prompts()
        if len(prompts) * max(1, body.n or 1) > MAX_CHOICES_PER_CALL:
            raise RequestError(f"the number of prompts times n may be at most {MAX_CHOICES_PER_CALL}", "prompt")
        self._echo, self._num_top = bool(body.echo), body.logprobs
        if self._echo and body.logprobs is not None:
            self._fields["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        self._skipped = frozenset() if body.skip_special_tokens is False else self._tokenizer.special_tokens
        self._prompt_texts: list[str] = []
        for prompt in prompts:
            tokens = context.intake.encode(prompt, body.add_special_tokens) if isinstance(prompt, str) else prompt
            self._add_request(tokens, "prompt", body.max_tokens, DEFAULT_MAX_TOKENS, logprobs=body.logprobs)
            self._prompt_texts.append(prompt if isinstance(prompt, str) else self._tokenizer.decode(tokens))
        self._offsets: dict[tuple[str, int], int] = {}  # of each choice's next token, within prompt and reply

    def _whole_choice(self, update: Update) -> Json:
        return self._choice(update, is_first=True)

    def _chunk_choices(self, update: Update, is_first: bool, even_if_empty: bool) -> Iterator[Json]:
        choice = self._choice(update, is_first)
        if choice["text"] or update.scores or update.finish_reason or even_if_empty:
            yield choice

    def _choice(self, update: Update, is_first: bool) -> Json:
        number, echoes = self._numbers[update.request_id], self._echo and is_first
        prompt_text = self._prompt_texts[number]
        logprobs: Json | None = None
        if self._num_top is not None:
            logprobs = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
            if echoes:
                prompt = self.requests[number].prompt
                self._list(logprobs, prompt, update.prompt_scores or [], self._prompt_offsets(prompt, prompt_text))
            choice = (update.request_id, update.index)
            lengths = (
                0 if token in self._skipped else _characters(self._tokenizer.token_bytes(token))
                for token in update.tokens
            )
            *offsets, self._offsets[choice] = accumulate(lengths, initial=self._offsets.get(choice, len(prompt_text)))
            self._list(logprobs, update.tokens, update.scores, offsets)
        return {"text": prompt_text * echoes + update.text, "logprobs": logprobs, **self._ending(update)}

    def _prompt_offsets(self, tokens: list[int], text: str) -> list[int]:
        """The tokenizer may have added what the text does not hold: a BOS, and a space before the first word."""
        encoded, offsets = text.encode(), []
        byte = character = 0
        for token in tokens:
            offsets.append(character)
            piece = self._tokenizer.token_bytes(token)
            if not encoded.startswith(piece, byte):
                piece = b"" if token in self._tokenizer.special_tokens else piece.removeprefix(b" ")
            byte, character = byte + len(piece), min(len(text), character + _characters(piece))
        return offsets

    def _list(self, logprobs: Json, tokens: list[int], scores: Sequence[TokenScore | None], offsets: list[int]) -> None:
        logprobs["text_offset"] += offsets
        for token, score in zip(tokens, scores, strict=True):
            top: Json | None = None
            if score is not None:
                entries = [*score.top[: self._num_top], (token, score.logprob)]
                top = {}
                for other, logprob in entries:  # of two tokens with one text, the likelier stands
                    top.setdefault(self._label(other), finite(logprob))
            logprobs["tokens"].append(self._label(token))
            logprobs["token_logprobs"].append(score and finite(score.logprob))
            logprobs["top_logprobs"].append(top)

    def _label(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:  # part of a character, in OpenAI's notation
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
