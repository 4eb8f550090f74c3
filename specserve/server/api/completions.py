"""/v1/completions."""

import random
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import accumulate, chain
from typing import TYPE_CHECKING

from specserve.engine.messages import Update
from specserve.errors import RequestError
from specserve.server.api.calls import Call, Context, Json, finite
from specserve.server.api.events import TEXT_SLOT
from specserve.server.api.recording import Recording
from specserve.server.api.schemas import CompletionBody
from specserve_kernels.sampling import TokenScore

if TYPE_CHECKING:
    from specserve.tokenizer.tokenizer import Tokenizer

DEFAULT_MAX_TOKENS = 16
MAX_CHOICES_PER_CALL = 2048


def _characters(raw: bytes) -> int:
    """How many characters begin in these bytes."""
    return sum(byte & 0xC0 != 0x80 for byte in raw)


def _recorded_prompt(prompt: str | list[int], add_special_tokens: bool, tokenizer: "Tokenizer") -> Json:
    """Token ids become text, which another model can read too."""
    if isinstance(prompt, str):
        return {"prompt": prompt, "add_special_tokens": add_special_tokens}
    return {"prompt": tokenizer.decode(prompt), "add_special_tokens": False}


def _recorded_reply(whole: Update) -> Json:
    return {"content": whole.text, "finish_reason": whole.finish_reason}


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
        self._repeats_prompt |= self._echo or body.logprobs is not None
        self._fits_templates &= body.logprobs is None
        self._given_texts = [prompt if isinstance(prompt, str) else None for prompt in prompts]
        tokens = (
            context.input_processor.encode(one, body.add_special_tokens) if isinstance(one, str) else one
            for one in prompts
        )
        self._add_requests(tokens, "prompt", body.max_tokens, DEFAULT_MAX_TOKENS, logprobs=body.logprobs)
        self._offsets: dict[tuple[str, int], int] = {}  # of each choice's next token, within prompt and reply
        if context.traffic_slot and body.max_tokens != 0:  # a call that only scores its prompts has no reply
            prompt, request = random.choice(list(zip(prompts, self.requests, strict=True)))
            describe = partial(_recorded_prompt, prompt, body.add_special_tokens, self._tokenizer)
            self.recording = Recording(context.traffic_slot, body, request, describe, _recorded_reply)

    def _whole_choice(self, update: Update) -> Json:
        return self._choice(update, is_first=True)

    def _chunk_choices(self, update: Update, is_first: bool, even_if_empty: bool) -> Iterator[Json]:
        choice = self._choice(update, is_first)
        if choice["text"] or update.scores or update.finish_reason or even_if_empty:
            yield choice

    def _text_events(self, update: Update, index: int) -> bytes:
        return self._text_event(index, "text", update.text) if update.text else b""

    def _template_choice(self, kind: str) -> Json:
        return {"text": TEXT_SLOT, "logprobs": None, "finish_reason": None, "stop_reason": None}

    def _choice(self, update: Update, is_first: bool) -> Json:
        echoes, lists_logprobs = self._echo and is_first, self._num_top is not None
        prompt_text = self._prompt_text(update) if echoes or (is_first and lists_logprobs) else ""
        logprobs = self._logprobs(update, prompt_text, echoes) if lists_logprobs else None
        text = prompt_text + update.text if echoes else update.text
        return {"text": text, "logprobs": logprobs, **self._ending(update)}

    def _prompt_text(self, update: Update) -> str:
        number = self._numbers[update.request_id]
        return self._given_texts[number] or self._tokenizer.decode(list(self.requests[number].prompt))

    def _logprobs(self, update: Update, prompt_text: str, echoes: bool) -> Json:
        choice = (update.request_id, update.index)
        lengths = (
            0 if token in self._skipped else _characters(self._tokenizer.token_bytes(token)) for token in update.tokens
        )
        *offsets, self._offsets[choice] = accumulate(lengths, initial=self._offsets.get(choice, len(prompt_text)))
        prompt = self.requests[self._numbers[update.request_id]].prompt if echoes else ()
        prompt_scores = update.prompt_scores if echoes and update.prompt_scores else ()
        return {
            "tokens": map(self._label, chain(prompt, update.tokens)),
            "token_logprobs": (score and finite(score.logprob) for score in chain(prompt_scores, update.scores)),
            "top_logprobs": (score and self._top(score) for score in chain(prompt_scores, update.scores)),
            "text_offset": chain(self._prompt_offsets(prompt, prompt_text), offsets),
        }

    def _prompt_offsets(self, tokens: Sequence[int], text: str) -> Iterator[int]:
        """The tokenizer may have added what the text does not hold: a BOS, and a space before the first word."""
        encoded = text.encode()
        byte = character = 0
        for token in tokens:
            yield character
            piece = self._tokenizer.token_bytes(token)
            if not encoded.startswith(piece, byte):
                piece = b"" if token in self._tokenizer.special_tokens else piece.removeprefix(b" ")
            byte, character = byte + len(piece), min(len(text), character + _characters(piece))

    def _top(self, score: TokenScore) -> Json:
        top: Json = {}
        for token, logprob in [*score.top[: self._num_top], (score.token, score.logprob)]:
            top.setdefault(self._label(token), finite(logprob))  # of two tokens with one text, the likelier stands
        return top

    def _label(self, token: int) -> str:
        raw = self._tokenizer.token_bytes(token)
        try:
            return raw.decode()
        except UnicodeDecodeError:  # part of a character, in OpenAI's notation
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in raw)
