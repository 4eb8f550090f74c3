"""The prompts that a chat template gives, beside those of transformers."""

import tempfile
from pathlib import Path
from types import SimpleNamespace

from jinja2 import TemplateError
from transformers import AutoTokenizer

from specserve.checkpoint.sources import TokenizerSource
from specserve.engine.input_processor import InputProcessor
from specserve.tokenizer.tokenizer import Tokenizer
from tests.support.tiny_models import byte_level_tokenizer

_SYSTEM, _USER = {"role": "system", "content": "Be brief."}, {"role": "user", "content": "Où est\n  Paris ?"}
CHATS = [[_USER], [_SYSTEM, _USER], [_USER, {"role": "assistant", "content": "En France."}, _USER]]


def load_template(path):
    """Our input processor and transformers' tokenizer, each with this template."""
    with tempfile.TemporaryDirectory() as folder:
        byte_level_tokenizer().save_pretrained(folder)
        (Path(folder) / "chat_template.jinja").write_bytes(path.read_bytes())
        theirs = AutoTokenizer.from_pretrained(folder)
        ours = Tokenizer(TokenizerSource(Path(folder), {"model_type": "llama"}))
    return InputProcessor(SimpleNamespace(eos_tokens=frozenset([ours.eos_token_id])), ours), theirs


def check_template(path):
    (input_processor, theirs), compared = load_template(path), 0
    for chat in CHATS:
        try:
            expected = theirs.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        except TemplateError:  # some take no system message
            continue
        prompt = input_processor.render_chat(chat, add_generation_prompt=True)
        assert prompt == expected, f"the prompt is {prompt!r}, and {expected!r} in transformers"
        compared += 1
    assert compared, "transformers renders no chat with it"
    return f"{compared} chats give the prompts of transformers"
