"""One short run that is sure to use a given drafter and given features of the KV cache, all at once."""

from dataclasses import replace
from functools import cache, partial
from itertools import combinations

from specserve import StructuredOutputsParams
from specserve.engine.messages import join_updates
from tests.support.assistants import save_assistant
from tests.support.engines import Rig, SecondThoughts, preempt, visible
from tests.support.families import save_family
from tests.support.mtp import save_with_mtp

DRAFTERS = ["lookup", "prediction", "grammar", "custom", "draft_model", "self", "eagle3", "dflash"]
_FEATURES = ("window", "compression", "swap")
FEATURE_SETS = ["+".join(chosen) or "plain" for count in range(4) for chosen in combinations(_FEATURES, count)]
# No model with an MTP layer has a sliding window.
ALL_PAIRS = [(drafter, features) for features in FEATURE_SETS for drafter in [*DRAFTERS, "assistant"]]
ALL_PAIRS += [("mtp", features) for features in FEATURE_SETS if "window" not in features]

# The prompt is longer than the budget by a stride, so its KV is compressed. It repeats, so lookup finds guesses.
_BUDGET, _PROMPT = 32, [20, 21, 22, 23, 24] * 10
_SMALL = {"max_num_batched_tokens": 64, "max_model_len": 128, "kv_cache_memory_bytes": 1 << 20, "block_size": 8}


def save_models(folder):
    """By whether the first of its two layers has a sliding window."""
    layers = {False: ["full_attention"] * 2, True: ["sliding_attention", "full_attention"]}
    return {
        slides: str(
            save_family(folder / str(slides), "gemma3", num_hidden_layers=2, layer_types=kinds, sliding_window=11)
        )
        for slides, kinds in layers.items()
    }


def _save_mtp_model(folder, is_compressed):
    """Recurrent layers cannot be compressed."""
    kinds = ["full_attention" if is_compressed else "linear_attention", "full_attention"]
    return str(save_with_mtp(folder / f"mtp-{is_compressed}", "qwen3.5", num_hidden_layers=2, layer_types=kinds))


def _save_assistant_for(model, slides):
    """With a clustered head. Any model with KV heads of this shape can be its target."""
    kinds = ["sliding_attention"] * slides + ["full_attention"]
    shape = {"head_dim": 32, "global_head_dim": 32, "num_global_key_value_heads": 2}
    return str(save_assistant(f"{model}-assistant", "gemma4-moe", is_clustered=True, layer_types=kinds, **shape))


def _drafter_settings(drafter, model, slides, heads):
    folder = {"draft_model": model, "eagle3": heads[0], "dflash": heads[1]}.get(drafter)
    if drafter == "assistant":
        folder = _save_assistant_for(model, slides)
    if folder:
        return {"spec_model": folder, "speculative_config": {"num_speculative_tokens": 3}}
    method = {"self": "self", "custom": "none", "mtp": "mtp"}.get(drafter, "ngram")
    return {"spec_method": method, "speculative_config": {"num_speculative_tokens": 3}}


def _reply_settings(drafter):
    reply = {"max_tokens": 11, "logprobs": 1, "ignore_eos": True, "temperature": 0.8, "seed": 3}
    if drafter == "grammar":
        return reply | {"structured_outputs": StructuredOutputsParams(regex="([a-f]xyz)+")}
    return reply | ({"logit_bias": dict.fromkeys([20, 21], 100.0)} if drafter == "lookup" else {})


class Combinations:
    """Each reply must equal that of an engine without speculation or preemption, bit for bit."""

    def __init__(self, folder, heads, make_plain_backend, make_backend):
        self.models, self.heads = save_models(folder), heads
        self._mtp_model = cache(partial(_save_mtp_model, folder))
        self.make_plain_backend, self.make_backend = make_plain_backend, make_backend
        self._expected = {}

    def expected(self, model, settings, reply):
        key = repr((model, settings, reply))
        if key not in self._expected:
            plain = Rig(model, self.make_plain_backend(), spec_method="none", **settings)
            self._expected[key] = plain.one(_PROMPT, **reply)
        return self._expected[key]

    def check(self, drafter, features):
        model, reply = self.models["window" in features], _reply_settings(drafter)
        if drafter == "mtp":
            model = self._mtp_model("compression" in features)
        settings = _SMALL | ({"kv_compression": "snapkv", "kv_budget": _BUDGET} if "compression" in features else {})
        expected = self.expected(model, settings, reply)

        custom = SecondThoughts()
        custom.script = expected.tokens
        settings |= _drafter_settings(drafter, model, "window" in features, self.heads) | {
            "swap_space": 0.01 * ("swap" in features)
        }
        rig = Rig(model, self.make_backend(), [custom] * (drafter == "custom"), **settings).with_free_tokens()
        kv_cache = rig.engine.scheduler.kv_cache
        if kv_cache.swap:
            kv_cache.swap = replace(kv_cache.swap, fixed_cost=0, block_cost=0)
        request = rig.request(_PROMPT, **reply)
        rig.engine.add(replace(request, prediction=expected.tokens) if drafter == "prediction" else request)

        updates, overlapped, evicted = [], False, 0
        while not rig.engine.is_idle:
            overlapped |= rig.engine._in_flight is not None
            updates += rig.step()
            evicted = max(evicted, kv_cache.compression.num_evicted[0])
            if rig.stats().generated_tokens and not rig.stats().preemptions:
                updates += _preempt_when_drained(rig)

        assert visible(join_updates([request], updates)[0][0]) == visible(expected)
        stats = rig.stats()
        assert overlapped
        assert stats.drafted["mtp" if drafter == "assistant" else drafter, 0]
        assert stats.preemptions == 1
        assert bool(stats.swapped_in_tokens) == ("swap" in features)
        assert bool(evicted) == ("compression" in features)
        assert len(kv_cache.groups) == 1 + ("window" in features)


def _preempt_when_drained(rig):
    rig.engine.scheduler._must_drain = True
    updates = rig.step() if rig.engine._in_flight else []
    preempt(rig.engine.scheduler, 0)
    return updates
