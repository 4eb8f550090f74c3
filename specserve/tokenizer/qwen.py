"""The first Qwen generation's tokenizer, from its tokens alone. The rest is fixed in code that we never run."""

import base64
from pathlib import Path

import tokenizers
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast
from transformers.convert_slow_tokenizer import bytes_to_unicode

FILE = "qwen.tiktoken"
_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
_SPECIAL = ["<|endoftext|>", "<|im_start|>", "<|im_end|>", *(f"<|extra_{number}|>" for number in range(205))]
_TEMPLATE = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n{% endif %}"
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)


def load(path: Path) -> PreTrainedTokenizerFast:
    """Each line is a token in base64 and its id. Any two tokens may merge into a third, the lowest id first."""
    symbols, words = bytes_to_unicode(), path.read_text(encoding="utf-8-sig").split()
    vocab = {
        "".join(symbols[byte] for byte in base64.b64decode(token, validate=True)): int(rank)
        for token, rank in zip(words[::2], words[1::2], strict=True)
    }
    splits = (
        (piece[:cut], piece[cut:]) for piece in sorted(vocab, key=vocab.__getitem__) for cut in range(1, len(piece))
    )
    merges = [(left, right) for left, right in splits if left in vocab and right in vocab]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges, ignore_merges=True))
    tokenizer.normalizer = tokenizers.normalizers.NFC()
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(
        [pre_tokenizers.Split(tokenizers.Regex(_WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    )
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(_SPECIAL)
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="<|im_end|>", chat_template=_TEMPLATE)
