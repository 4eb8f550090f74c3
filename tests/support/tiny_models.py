"""Tiny random checkpoints, saved by transformers, and edited copies of real ones."""

import json
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import AutoConfig, AutoModelForCausalLM, LlamaTokenizer, PreTrainedTokenizerFast

VOCAB = 320
WORDS = "the quick brown fox jumps over a lazy dog while red green blue pink gray lights shine on the water"
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls or [] %}"
    "[{{ call.function.name }} {{ call.function.arguments.city }}]{% endfor %}"
    "</s>{% endfor %}{% if add_generation_prompt %}<s>{{ speaker or 'assistant' }}:{% endif %}"
)


def byte_level_tokenizer(text=WORDS):
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=VOCAB - 20, special_tokens=["<unk>", "<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator([text], trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATE
    )


def sentencepiece_tokenizer():
    """Llama 2's kind: a marker for spaces, which is dropped at the start of a text, and a token for each byte."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"abcdefgh", "▁a", "▁b", "ab"]
    merges = [("▁", "a"), ("▁", "b"), ("a", "b")]
    return LlamaTokenizer(vocab={piece: token for token, piece in enumerate(pieces)}, merges=merges, add_bos_token=True)


def save_tiny_model(
    folder, family="llama", dtype=torch.bfloat16, seed=0, tokenizer=None, shard_size="1GB", spread=0.2, **settings
):
    shape = {
        "vocab_size": VOCAB,
        "hidden_size": 64,
        "intermediate_size": 136,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 512,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **shape | settings))
    # transformers starts norms at 1, biases at 0 and matrices so small that attention is uniform. Each of
    # those would hide a fault. Gemma adds 1 to its norms.
    for name, parameter in model.named_parameters():
        parameter.data.normal_(*((family != "gemma3_text", 0.2) if "norm" in name else (0, spread)))
    model.to(dtype).save_pretrained(folder, max_shard_size=shard_size)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return Path(folder)


def linked_copy(source, folder):
    """A copy to edit with the functions below, which replace a link and leave its target alone."""
    folder.mkdir(exist_ok=True)
    for path in Path(source).iterdir():
        (folder / path.name).symlink_to(path.resolve())
    return folder


def edit_json(path, drop=(), **changes):
    content = json.loads(path.read_text()) | changes
    path.unlink()
    path.write_text(json.dumps({key: value for key, value in content.items() if key not in drop}))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    path.unlink()
    save_file(tensors, path)
