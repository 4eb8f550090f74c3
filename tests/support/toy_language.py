"""A hybrid Qwen3.5 and its MTP layer, trained on a language in which an MTP layer needs all of its inputs.

A sentence starts with a key, which picks a Latin square. Each later symbol is that square's entry for the two symbols
before it. So a token alone says nothing about the next one, and neither does a hidden state from another position.
"""

import torch
from safetensors.torch import save_file
from torch.nn.functional import cross_entropy
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpModel

from tests.support.mtp import announce_mtp, run_mtp
from tests.support.shrunk import shrunk_config
from tests.support.tiny_models import byte_level_tokenizer

SYMBOLS, KEYS, FIRST_SYMBOL, LENGTH = 7, 2, 20, 48
_STEPS, _BATCH = 80, 8
_PUBLISHED_NAMES = {
    "layers.0.mtp_block.": "mtp.layers.0.",
    "layers.0.eh_proj.": "mtp.fc.",
    "layers.0.enorm.": "mtp.pre_fc_norm_embedding.",
    "layers.0.hnorm.": "mtp.pre_fc_norm_hidden.",
    "layers.0.post_norm.": "mtp.norm.",
}


def sentences(count, generator):
    orders = torch.rand(3, KEYS, SYMBOLS, generator=torch.Generator().manual_seed(5)).argsort()
    keys = torch.randint(KEYS, (count,), generator=generator)
    symbols = list(torch.randint(SYMBOLS, (2, count), generator=generator))
    while len(symbols) < LENGTH - 1:
        symbols.append(orders[2, keys, (orders[0, keys, symbols[-2]] + orders[1, keys, symbols[-1]]) % SYMBOLS])
    return FIRST_SYMBOL + torch.stack([SYMBOLS + keys, *symbols], dim=1)


def train(folder):
    """Saves both, and returns them. The MTP layer learns two depths, so at the third it is good and not perfect."""
    shape = shrunk_config("qwen3.5", num_hidden_layers=2, layer_types=["linear_attention", "full_attention"])
    shape = shape["text_config"] | {"dtype": "float32", "tie_word_embeddings": False, "initializer_range": 0.1}
    shape["rope_parameters"]["rope_theta"] = 100.0  # so that its few rotated dimensions tell near positions apart
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape))
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    mtp, generator = MtpModel(announce_mtp(model), 1), torch.Generator().manual_seed(0)
    optimizer = torch.optim.Adam([*model.parameters(), *mtp.layers.parameters()], betas=(0.9, 0.95), fused=True)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, _STEPS, pct_start=0.1, cycle_momentum=False)
    for _ in range(_STEPS):
        tokens = sentences(_BATCH, generator)
        hidden = model.model(tokens[:, :-1], use_cache=False).last_hidden_state
        first = run_mtp(mtp, tokens[:, 1:-1], hidden[:, :-1])
        second = run_mtp(mtp, tokens[:, 2:-1], first[:, :-1])
        # The first two symbols are random.
        logits = model.lm_head(torch.cat([hidden[:, 2:], first[:, 1:], second], dim=1))
        cross_entropy(logits.flatten(0, 1), tokens[:, 3:].repeat(1, 3).flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()

    tensors = model.state_dict()
    for name, tensor in mtp.state_dict().items():
        tensors |= {name.replace(old, new): tensor for old, new in _PUBLISHED_NAMES.items() if name.startswith(old)}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    byte_level_tokenizer().save_pretrained(folder)
    return model.eval(), mtp.eval()
