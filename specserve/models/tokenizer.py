"""Text to tokens and back, and the chat template."""

import inspect
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from jinja2 import TemplateSyntaxError
from transformers import AutoTokenizer, PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

from specserve.errors import RequestError
from specserve.grammar.compiler import Vocabulary
from specserve.models import qwen_tokenizer
from specserve.models.dummy import stand_in_tokenizer
from specserve.models.sources import TokenizerSource
from specserve_quant.errors import CheckpointError
from specserve_quant.folder import read_json, transformers_config

_BYTE_OF_SYMBOL = {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}


def _is_byte_level(decoder: dict[str, Any] | None) -> bool:
    return decoder is not None and any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def _has_byte_level_decoder(tokenizer: Any) -> bool:
    decoder = tokenizer.backend_tokenizer.decoder
    return decoder is not None and _is_byte_level(json.loads(decoder.__getstate__()))


def _load(folder: Path, model_config: Mapping[str, Any]) -> Any:
    """transformers' tokenizer, mended where it departs from what the files say."""
    if model_config.get("model_type") == "qwen":
        return qwen_tokenizer.load(folder / qwen_tokenizer.FILE)
    config = transformers_config(dict(model_config))
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
    definition, settings = folder / "tokenizer.json", folder / "tokenizer_config.json"
    # DeepSeek-LLM names Llama's class over a byte-level tokenizer.json. Some releases of transformers then build
    # Llama 2's tokenizer, which loses every space, and all ignore its add_bos_token.
    if (
        not _has_byte_level_decoder(tokenizer)
        and definition.exists()
        and _is_byte_level(read_json(definition).get("decoder"))
    ):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    wants_bos = settings.exists() and read_json(settings).get("add_bos_token") and tokenizer.bos_token_id is not None
    if wants_bos and tokenizer.bos_token_id not in tokenizer.encode(""):
        tokenizer.add_bos_token = True
    if isinstance(tokenizer.chat_template, str):  # an editor's byte order mark would open every prompt
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\N{BYTE ORDER MARK}")
    return tokenizer


class Tokenizer:
    def __init__(self, source: TokenizerSource) -> None:
        self.source, folder, stand_in_size = source, source.folder, source.stand_in_size
        has_files = any(
            (folder / name).exists()
            for name in ("tokenizer.json", "tokenizer.model", "vocab.json", qwen_tokenizer.FILE)
        )
        if not (has_files or stand_in_size):
            raise CheckpointError(f"{folder} has no tokenizer: it needs tokenizer.json")
        try:
            self.transformers = (
                _load(folder, source.model_config) if has_files else stand_in_tokenizer(stand_in_size or 0)
            )
        except Exception as error:  # the tokenizers library raises the bare class
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {error}") from error
        self._native = self.transformers.backend_tokenizer
        self._native.no_truncation()
        self._native.no_padding()
        self._is_byte_level = _has_byte_level_decoder(self.transformers)
        added = self._native.get_added_tokens_decoder()
        self.added_tokens = frozenset(added)
        self.special_tokens = frozenset(token for token, entry in added.items() if entry.special)
        self.size = max(self.vocab().values()) + 1
        self.eos_token_id: int | None = self.transformers.eos_token_id
        if source.chat_template is not None:
            self.transformers.chat_template = source.chat_template
            self._check_template()

    def _check_template(self) -> None:
        try:
            self.render_chat([{"role": "user", "content": "Hi"}], {})
        except RequestError as error:
            if isinstance(fault := error.__cause__, TemplateSyntaxError):
                raise CheckpointError(f"line {fault.lineno} of chat_template is not valid Jinja: {fault}") from fault

    @property
    def template_text(self) -> str:
        """Of all its chat templates; a model may have a second one for tools."""
        template = self.transformers.chat_template or ""
        return template if isinstance(template, str) else "\n".join(template.values())

    def token_of(self, marker: str) -> int | None:
        token: int | None = self._native.token_to_id(marker)
        return token if token in self.added_tokens else None

    def vocabulary(self, end_tokens: Iterable[int]) -> Vocabulary:
        return Vocabulary(self._native.to_str(), self.size, sorted(end_tokens))

    @property
    def has_chat_template(self) -> bool:
        return bool(self.transformers.chat_template)

    def vocab(self) -> dict[str, int]:
        vocab: dict[str, int] = self._native.get_vocab()
        return vocab

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch call releases the GIL, so a long prompt does not hold up the streams of other requests.
        tokens: list[int] = self._native.encode_batch([text], add_special_tokens=add_special_tokens)[0].ids
        return tokens

    def decode(self, tokens: Sequence[int], skip_special_tokens: bool = False) -> str:
        text: str = self._native.decode(tokens, skip_special_tokens=skip_special_tokens)
        return text

    def render_chat(self, messages: Sequence[Mapping[str, Any]], variables: Mapping[str, Any], **options: Any) -> str:
        """`variables` are a request's own, for the template to read; `options` are for transformers."""
        # They share one namespace there, so a variable could otherwise bring its own template to run.
        if reserved := variables.keys() & inspect.signature(self.transformers.apply_chat_template).parameters.keys():
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}", "chat_template_kwargs")
        if not (self.has_chat_template or options.get("chat_template")):
            raise RequestError("this model has no chat template; send a plain prompt instead", "messages")
        try:
            text: str = self.transformers.apply_chat_template(list(messages), tokenize=False, **options, **variables)
        except Exception as error:  # a template may raise anything for a conversation that it does not expect
            raise RequestError(f"the model's chat template refuses these messages: {error}", "messages") from error
        return text

    def token_bytes(self, token: int) -> bytes:
        """What a token stands for in the middle of a text, which may be only part of a character."""
        piece: str = self._native.id_to_token(token) or ""
        if token in self.added_tokens:
            return piece.encode()
        if self._is_byte_level:
            return b"".join(_BYTE_OF_SYMBOL.get(symbol) or symbol.encode() for symbol in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return self.decode([token, token]).removeprefix(self.decode([token])).encode()  # a first token loses its space

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")
