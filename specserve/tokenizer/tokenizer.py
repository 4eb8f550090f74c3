"""Text to tokens and back, and the chat template."""

import inspect
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from datetime import date
from functools import cache, partial
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.utils.chat_template_utils import render_jinja_template

from specserve.checkpoint.digests import unchanged_files
from specserve.checkpoint.dummy import stand_in_tokenizer
from specserve.checkpoint.folder import TOKENIZER_FILES
from specserve.checkpoint.sources import ChatTemplates, TokenizerSource
from specserve.errors import CheckpointError, RequestError
from specserve.grammar.vocabulary import Vocabulary
from specserve.tokenizer import files as tokenizer_files

_BYTE_OF_SYMBOL = {symbol: byte for byte, symbol in bytes_to_unicode().items()}
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_FIXED_DATE = date(2026, 1, 15)
_DATE_FIELDS = [*(f"%{letter}" for letter in "aAbBdDeFHIjmMpSTuwxXyYzZ"), "%-d", "%-m"]
# Put before a template, it takes the place of the function that gives the date. transformers passes on no functions.
_FIXED_DATE_MACRO = (
    "{% macro strftime_now(form) %}{{ form"
    + "".join(f"|replace('{field}', '{_FIXED_DATE.strftime(field)}')" for field in _DATE_FIELDS)
    + " }}{% endmacro +%}"
)


def with_fixed_date(template: str) -> str:
    return _FIXED_DATE_MACRO + template if "strftime_now" in template else template


def _load(source: TokenizerSource) -> Any:
    folder = source.folder
    if not any((folder / name).exists() for name in tokenizer_files.VOCABULARY_FILES):
        if source.stand_in_size:
            return stand_in_tokenizer(source.stand_in_size)
        raise CheckpointError(f"{folder} has no tokenizer: it needs tokenizer.json, tokenizer.model or tekken.json")
    try:
        return tokenizer_files.load_tokenizer(folder, source.model_config)
    except Exception as error:  # the tokenizers library raises the bare class
        raise CheckpointError(f"cannot load the tokenizer in {folder}: {error}") from error


def _token_bytes(native: Any, is_byte_level: bool, token: int) -> bytes:
    """What a token stands for in the middle of a text, which may be only part of a character."""
    piece: str = native.id_to_token(token) or ""
    if is_byte_level:
        # Like the decoder, which leaves a token as it is spelled if any of its characters stands for no byte.
        is_encoded = all(symbol in _BYTE_OF_SYMBOL for symbol in piece)
        return bytes(_BYTE_OF_SYMBOL[symbol] for symbol in piece) if is_encoded else piece.encode()
    if _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(piece[3:5])
    if not piece:
        return b""
    # After another token, since a first one loses its space.
    text: str = native.decoder.decode(["a", piece])[1:] if native.decoder else f" {piece}"
    return text.encode()


class Tokenizer:
    def __init__(self, source: TokenizerSource) -> None:
        with unchanged_files(source.folder, TOKENIZER_FILES, source.file_digests) as digests:
            self.transformers = _load(source)
            # Before overrides, and without a processor's.
            self.own_templates = tokenizer_files.without_byte_order_mark(self.transformers.chat_template)
            found = self.own_templates or tokenizer_files.processor_template(source.folder)
        self.source = replace(source, file_digests=digests)  # so every process that loads it gets the same
        self._native = self.transformers.backend_tokenizer
        self._native.no_truncation()
        self._native.no_padding()
        self._is_byte_level = tokenizer_files.has_byte_level_decoder(self.transformers)
        added = self._native.get_added_tokens_decoder()
        self.added_tokens = frozenset(added)
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        # Tags such as Qwen's <think> are not marked special, yet are no text. Gemma's <b> is part of its BPE model.
        tags = {token: entry.content for token, entry in added.items() if re.fullmatch("<.+>", entry.content)}
        in_model = self._native.model.token_to_id
        self.control_tokens = self.special_tokens | {token for token, tag in tags.items() if in_model(tag) is None}
        self.token_bytes = cache(partial(_token_bytes, self._native, self._is_byte_level))
        self.size = max(self.vocab().values()) + 1
        self.eos_token_id: int | None = self.transformers.eos_token_id
        self.transformers.chat_template = found if source.chat_template is None else source.chat_template or None
        if source.chat_template:
            self._check_template()

    def _check_template(self) -> None:
        try:
            self.render_chat([{"role": "user", "content": "Hi"}], {})
        except RequestError as error:
            if isinstance(fault := error.__cause__, TemplateSyntaxError):
                raise CheckpointError(f"line {fault.lineno} of chat_template is not valid Jinja: {fault}") from fault

    @property
    def templates(self) -> ChatTemplates | None:
        templates: ChatTemplates | None = self.transformers.chat_template
        return templates

    @property
    def template_text(self) -> str:
        """Of all its chat templates; a model may have a second one for tools."""
        templates = self.templates or ""
        return templates if isinstance(templates, str) else "\n".join(templates.values())

    def template_for(self, has_tools: bool, asked: str | None = None) -> str:
        """The one that transformers will choose, or "" if it finds none. `asked` is a template or the name of one."""
        try:
            return str(self.transformers.get_chat_template(asked, tools=[{}] if has_tools else None))
        except ValueError:
            return ""

    def token_of(self, marker: str) -> int | None:
        token: int | None = self._native.token_to_id(marker)
        return token if token in self.added_tokens else None

    def vocabulary(self, end_tokens: Iterable[int]) -> Vocabulary:
        return Vocabulary([*map(self.token_bytes, range(self.size))], self.control_tokens, sorted(end_tokens))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.transformers.chat_template)

    def vocab(self) -> dict[str, int]:
        vocab: dict[str, int] = self._native.get_vocab()
        return vocab

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not hold up the streams of other requests.
        tokens: list[int] = self._native.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def encode_with_one_bos(self, text: str) -> list[int]:
        """With a BOS where the model wants one, unless the text opens with it already."""
        bos = self.transformers.bos_token
        return self.encode(text, add_special_tokens=not (bos and text.startswith(bos)))

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._native.decode_batch([tokens], skip_special_tokens=skip_special_tokens)[0]  # as in encode
        return text

    def render_chat(
        self,
        messages: Sequence[Mapping[str, Any]],
        variables: Mapping[str, Any],
        keeps_nulls: bool = False,
        **options: Any,
    ) -> str:
        """`variables` are a request's own, for the template to read; `options` are for transformers."""
        # They share one namespace there, so a variable could otherwise bring its own template to run.
        if variables and (
            reserved := variables.keys() & inspect.signature(self.transformers.apply_chat_template).parameters
        ):
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        if not (self.has_chat_template or options.get("chat_template")):
            raise RequestError("this model has no chat template; send a plain prompt instead", "messages")
        try:
            if keeps_nulls:  # apply_chat_template removes a content of None, which DeepSeek's templates test for
                options["chat_template"] = self.template_for(bool(options.get("tools")), options.get("chat_template"))
                variables = {**self.transformers.special_tokens_map, **variables}
                return str(render_jinja_template([list(messages)], **options, **variables)[0][0])
            text: str = self.transformers.apply_chat_template(list(messages), tokenize=False, **options, **variables)
        except Exception as error:  # a template may raise anything for a conversation that it does not expect
            raise RequestError(f"the model's chat template refuses these messages: {error}", "messages") from error
        return text

    def render_chat_repeatably(
        self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any] | None = None, **options: Any
    ) -> str:
        """Gives the same text on any day. Some templates, such as gpt-oss's, write the date into the prompt."""
        template = self.template_for(bool(options.get("tools")), options.get("chat_template"))
        options["chat_template"] = with_fixed_date(template) or None
        return self.render_chat(messages, variables or {}, **options)

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")
