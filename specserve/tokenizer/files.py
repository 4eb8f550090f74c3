"""Loads a folder's tokenizer and chat templates through transformers, in whichever form they were published."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, PreTrainedTokenizerFast

from specserve.checkpoint.folder import PROCESSOR_FILES, read_json, transformers_config
from specserve.checkpoint.sources import ChatTemplates
from specserve.tokenizer import qwen

# A folder needs one of these.
VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "tekken.json",
    "tiktoken.model",
    "vocab.json",
    qwen.FILE,
)


def _is_byte_level(decoder: dict[str, Any] | None) -> bool:
    return decoder is not None and any(step.get("type") == "ByteLevel" for step in decoder.get("decoders", [decoder]))


def has_byte_level_decoder(tokenizer: Any) -> bool:
    decoder = tokenizer.backend_tokenizer.decoder
    return decoder is not None and _is_byte_level(json.loads(decoder.__getstate__()))


def uses_tekken(folder: Path) -> bool:
    return (folder / "tekken.json").exists() and not (folder / "tokenizer.json").exists()


def load_tokenizer(folder: Path, model_config: Mapping[str, Any]) -> Any:
    """transformers' tokenizer, mended where it departs from what the files say."""
    if model_config.get("model_type") == "qwen":
        return qwen.load(folder / qwen.FILE)
    if uses_tekken(folder):
        return _load_tekken(folder)
    config = transformers_config(dict(model_config))
    # Mistral's own format would give a tokenizer that has neither a chat template nor the tokenizers library behind it.
    tokenizer = AutoTokenizer.from_pretrained(folder, config=config, trust_remote_code=False, mistral_format=False)
    definition = folder / "tokenizer.json"
    # DeepSeek-LLM names Llama's class over a byte-level tokenizer.json. Some releases of transformers then build
    # Llama 2's tokenizer, which loses every space, and all ignore its add_bos_token.
    if (
        not has_byte_level_decoder(tokenizer)
        and definition.exists()
        and _is_byte_level(read_json(definition).get("decoder"))
    ):
        tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    wants_bos = _settings(folder).get("add_bos_token") and tokenizer.bos_token_id is not None
    if wants_bos and tokenizer.bos_token_id not in tokenizer.encode(""):
        tokenizer.add_bos_token = True
    return tokenizer


def _settings(folder: Path) -> dict[str, Any]:
    path = folder / "tokenizer_config.json"
    return read_json(path) if path.exists() else {}


def _load_tekken(folder: Path) -> Any:
    """If the folder has no template, the conversion has mistral-common write the one for this version of tekken."""
    from transformers.integrations.mistral import convert_tekken_tokenizer

    has_own_file = (folder / "chat_template.jinja").exists()
    template = None if has_own_file else _settings(folder).get("chat_template")
    tokenizer = convert_tekken_tokenizer(str(folder / "tekken.json"), template)
    tokenizer.add_bos_token = True  # as mistral-common does
    return tokenizer


def processor_template(folder: Path) -> str | None:
    """Models that also take images may keep their template with their processor's settings alone."""
    stated = (read_json(folder / name).get("chat_template") for name in PROCESSOR_FILES if (folder / name).exists())
    return next((template for template in stated if isinstance(template, str)), None)


def without_byte_order_mark(templates: ChatTemplates | None) -> ChatTemplates | None:
    """An editor's mark would open every prompt."""
    if isinstance(templates, dict):
        return {name: template.removeprefix("\N{BYTE ORDER MARK}") for name, template in templates.items()}
    return templates and templates.removeprefix("\N{BYTE ORDER MARK}")
