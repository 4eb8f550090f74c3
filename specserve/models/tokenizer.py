"""Text to tokens and back, and the chat template, exactly as transformers applies them."""

import inspect
import json
import re
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from specserve.errors import RequestError
from specserve.models.architecture import transformers_config
from specserve_quant.errors import CheckpointError
from specserve_quant.folder import read_json

_BYTE_OF_SYMBOL = {symbol: bytes([byte]) for byte, symbol in bytes_to_unicode().items()}


class Tokenizer:
    def __init__(self, folder: Path) -> None:
        if not any((folder / name).exists() for name in ("tokenizer.json", "tokenizer.model", "vocab.json")):
            raise CheckpointError(f"{folder} has no tokenizer: it needs tokenizer.json")
        try:
            config = transformers_config(read_json(folder / "config.json"))
            self.transformers = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False)
            self._native = self.transformers.backend_tokenizer
        except Exception as error:  # the tokenizers library raises the bare class
            raise CheckpointError(f"cannot load the tokenizer in {folder}: {error}") from error
        if isinstance(template := self.transformers.chat_template, str):
            # An editor's byte order mark would otherwise open every prompt.
            self.transformers.chat_template = template.removeprefix("\N{BYTE ORDER MARK}")
        self._native.no_truncation()
        self._native.no_padding()
        vocab = self.vocab()
        self.size = max(vocab.values()) + 1
        self.longest_token = max(map(len, vocab))
        self.eos_token_id: int | None = self.transformers.eos_token_id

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
        if not (self.transformers.chat_template or options.get("chat_template")):
            raise RequestError("this model has no chat template; send a plain prompt instead", "messages")
        try:
            text: str = self.transformers.apply_chat_template(list(messages), tokenize=False, **options, **variables)
        except Exception as error:  # a template may raise anything for a conversation that it does not expect
            raise RequestError(f"the model's chat template refuses these messages: {error}", "messages") from error
        return text

    def token_bytes(self, token: int) -> bytes:
        """What one token stands for, which may be only part of a character."""
        piece: str = self._native.id_to_token(token) or ""
        if token in self._added_tokens:
            return piece.encode()
        if self._is_byte_level:
            return b"".join(_BYTE_OF_SYMBOL.get(symbol) or symbol.encode() for symbol in piece)
        if re.fullmatch(r"<0x[0-9A-F]{2}>", piece):
            return bytes.fromhex(piece[3:5])
        return piece.replace("\N{LOWER ONE EIGHTH BLOCK}", " ").encode()

    def token_text(self, token: int) -> str:
        return self.token_bytes(token).decode(errors="replace")

    @cached_property
    def _added_tokens(self) -> frozenset[int]:
        return frozenset(self._native.get_added_tokens_decoder())

    @cached_property
    def _is_byte_level(self) -> bool:
        decoder = json.loads(self._native.decoder.__getstate__()) if self._native.decoder else {}
        return any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))
