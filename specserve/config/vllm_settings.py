"""vLLM's settings that have no counterpart here: accepted where they cannot change an output, else refused by name."""

import logging
from collections.abc import Mapping
from typing import Any

from specserve.config.checks import mapping
from specserve.errors import ConfigError

logger = logging.getLogger(__name__)

SWITCHES_WITHOUT_EFFECT = (
    *("trust_remote_code", "language_model_only", "enable_auto_tool_choice"),
    *("enable_prompt_tokens_details", "disable_custom_all_reduce", "disable_log_requests", "enable_log_requests"),
)
VALUES_WITHOUT_EFFECT = ("attention_backend", "kv_offloading_backend", "max_logprobs", "uvicorn_log_level")
_SPECULATIVE_WITHOUT_EFFECT = (
    *("kv_cache_dtype", "attention_backend", "max_model_len", "enforce_eager", "draft_tensor_parallel_size"),
    *("draft_sample_method", "enable_adaptive_verification", "num_speculative_tokens_per_batch_size"),
    *("draft_lm_head_quantization", "parallel_drafting", "suffix_decoding_max_tree_depth"),
    *("suffix_decoding_max_cached_requests", "suffix_decoding_max_spec_factor", "suffix_decoding_min_token_prob"),
)
# Each with the one value that asks for nothing, and what any other asks for.
LACKING: dict[str, tuple[Any, str]] = {
    "limit_mm_per_prompt": (None, "images and audio"),
    "task": ("generate", "embeddings and scores"),
    "runner": ("generate", "embeddings and scores"),
    "pipeline_parallel_size": (1, "pipelines of GPUs"),
    "cpu_offload_gb": (0, "weights in host memory beside a GPU"),
    "tokenizer_mode": ("auto", "other kinds of tokenizer"),
}
NAMES = (*SWITCHES_WITHOUT_EFFECT, *VALUES_WITHOUT_EFFECT, *LACKING, "kv_offloading_size")


def translate(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The settings that are ours. One line of the log names those that were dropped."""
    ours = {name: value for name, value in settings.items() if value is not None}
    for name, (only, feature) in LACKING.items():
        if str(value := ours.pop(name, only)).lower() not in (str(only).lower(), "auto"):
            raise ConfigError(f"{name}={value!r} is not supported: specserve has no {feature}")
    if "kv_offloading_size" in ours:
        ours.setdefault("swap_space", ours.pop("kv_offloading_size"))
    dropped = [name for name in (*SWITCHES_WITHOUT_EFFECT, *VALUES_WITHOUT_EFFECT) if ours.pop(name, None) is not None]
    if "speculative_config" in ours:
        ours["speculative_config"] = given = mapping("speculative_config", ours["speculative_config"])
        idle = list(_SPECULATIVE_WITHOUT_EFFECT)
        if given.get("rejection_sample_method") in ("standard", "block"):  # the lossless ones
            idle.append("rejection_sample_method")
        dropped += [f"speculative_config.{name}" for name in idle if given.pop(name, None) is not None]
    if dropped:
        logger.info("Accepted, but without effect here: %s", ", ".join(dropped))
    return ours
