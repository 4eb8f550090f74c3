"""Starts the engine on a published config with random weights, in the format that the config states."""

import gc
import json
import math
import shutil
import tempfile
from pathlib import Path

from specserve import LLM, SamplingParams
from specserve.models.checkpoint import CONFIG_FILES

_MOST_EXPERTS = 16  # DeepSeek-V3's eight groups each need two
_PROMPT, _REPLY = list(range(3, 23)), 4


def cut(config):
    """The same widths, with only enough layers to have one of each kind, and fewer experts."""
    if "text_config" in config:
        return config | {"text_config": cut(config["text_config"])}
    config = dict(config)
    kinds = config.get("layer_types") or []
    layers = max([2, config.get("sliding_window_pattern") or 0, *(kinds.index(kind) + 1 for kind in kinds)])
    layers = min(layers, config["num_hidden_layers"])
    if config.get("num_kv_shared_layers"):  # those come after the layers whose KV they read
        config["num_kv_shared_layers"], layers = layers, 2 * layers
    for name, value in config.items():
        if isinstance(value, list) and len(value) == config["num_hidden_layers"]:
            config[name] = value[:layers]
        elif name in ("num_experts", "num_local_experts", "n_routed_experts") and value:
            config[name] = min(value, _MOST_EXPERTS)
        elif name == "first_k_dense_replace":
            config[name] = min(value, 1)
    return config | {"num_hidden_layers": layers}


def check_start(folder):
    gc.collect()  # the model before
    with tempfile.TemporaryDirectory() as smaller:
        for name in CONFIG_FILES:
            if (folder / name).exists():
                shutil.copyfile(folder / name, Path(smaller) / name)
        config = cut(json.loads((folder / "config.json").read_bytes()))
        (Path(smaller) / "config.json").write_text(json.dumps(config))
        llm = LLM(smaller, load_format="dummy", max_model_len=128, max_num_seqs=2, kv_cache_memory_bytes=64 << 20)
        params = SamplingParams(max_tokens=_REPLY, ignore_eos=True, logprobs=0, seed=0)
        (reply,) = llm.generate([_PROMPT], params, use_tqdm=False)[0].outputs
    assert len(reply.token_ids) == _REPLY, f"it wrote {len(reply.token_ids)} tokens of {_REPLY}"
    assert math.isfinite(reply.cumulative_logprob), "its logprobs are not finite"
    return f"{config.get('text_config', config)['num_hidden_layers']} layers of random weights generate tokens"
