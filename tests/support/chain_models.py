"""Real checkpoints that say what a test wants: each token depends only on the one before it."""

from itertools import pairwise

import torch
from safetensors.torch import load_file, save_file

from tests.support.tiny_models import byte_level_tokenizer, save_tiny_model

# A prompt ends with its last message, so a cue at the end of that chooses the reply.
TEMPLATE = (
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}{% endfor %}"
    "{% if messages[0].content == 'be brief' or brief %}<brief>{% endif %}"
)


def save_chain_model(folder, chains, pieces=None, template=TEMPLATE):
    """After the first piece of a chain come its others, and then the end. `pieces` are those of all paired models."""
    pieces = list(dict.fromkeys(pieces or (piece for chain in chains for piece in chain)))
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(pieces)
    tokenizer.chat_template = template
    save_tiny_model(folder, tokenizer=tokenizer, vocab_size=len(tokenizer), max_position_embeddings=1024)
    tensors = {name: torch.zeros_like(one) for name, one in load_file(folder / "model.safetensors").items()}
    embedding, head = tensors["model.embed_tokens.weight"], tensors["lm_head.weight"]
    tensors["model.norm.weight"] += 1
    following = {piece: after for chain in chains for piece, after in pairwise(chain)}
    embedding[:, 0], head[tokenizer.eos_token_id, 0] = 1, 3
    for state, (piece, after) in enumerate(following.items(), 1):
        embedding[tokenizer.convert_tokens_to_ids(piece)] = torch.eye(embedding.shape[1])[state]
        head[tokenizer.convert_tokens_to_ids(after), state] = 3
    save_file(tensors, folder / "model.safetensors")
    return folder
