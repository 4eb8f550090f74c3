"""The flags of the engine and of the server, and vLLM's ways of writing them."""

import inspect
from collections.abc import Callable
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from specserve.config import vllm_settings

# Values stay text here. EngineConfig reads them, exactly as it reads those of a config file.
_ENGINE_FLAGS = {
    "config": ("FILE", "A YAML file of these flags, or the name of a bundled preset. Flags beat it."),
    "revision": ("NAME", "The hub branch, tag or commit."),
    "device": ("NAME", "auto (default: a GPU if there is one), cpu or cuda."),
    "load_format": ("NAME", "auto (default), or dummy: random weights from the config alone, for timing."),
    "dtype": ("TYPE", "Of weights and KV: auto (the checkpoint's), bfloat16, float16 or float32."),
    "quantization": ("METHOD", "Checked against a quantized checkpoint. On any other, rtn, int8 or fp8 round at load."),
    "quantize_activations": (
        "",
        "Round the activations that meet quantized weights, where that is faster. Default: on.",
    ),
    "kv_cache_dtype": ("TYPE", "auto (default), bfloat16, float16, fp8 (that is, fp8_e4m3) or fp8_e5m2."),
    "kv_compression": ("METHOD", "snapkv, h2o or recent: keep only --kv-budget tokens of each request. It is lossy."),
    "kv_budget": ("TOKENS", "What --kv-compression keeps."),
    "tensor_parallel_size": ("N", "GPUs, or processes on a CPU, that share the model. Default: 1."),
    "max_model_len": ("N", "Longest prompt plus reply. Default: the model's, or what the KV cache holds."),
    "max_num_seqs": ("N", "Choices that run at once. Default: 64; 256 on a GPU."),
    "max_num_batched_tokens": ("N", "Activations in a step, drafts included. Default: 256; 2048 on a GPU."),
    "block_size": ("N", "Tokens in a KV block: 8, 16 (default) or 32."),
    "kv_cache_memory_bytes": ("SIZE", "For the KV of target and drafter, such as 2G. Default: up to 4G on a CPU."),
    "gpu_memory_utilization": ("SHARE", "Of the GPU's memory, for weights, buffers and KV together. Default: 0.9."),
    "enforce_eager": ("", "Use no CUDA graphs. It changes no output."),
    "enable_prefix_caching": ("", "Reuse the KV of earlier requests. Default: on."),
    "spec_method": (
        "METHOD",
        "auto (default: lookup and a draft model), none, ngram, self, draft_model, eagle3, dflash.",
    ),
    "spec_model": ("MODEL", "A small model with the same tokenizer, or a draft head. Default: by the model's family."),
    "spec_drafter": ("MODULE:CLASS", "A drafter of your own."),
    "spec_tokens": ("N", "Pin the draft length. By default it adapts."),
    "speculative_config": ("JSON", "As in vLLM; its num_speculative_tokens is a cap."),
    "generation_config": ("SOURCE", "auto (default) takes the model's sampling defaults; vllm ignores them."),
    "override_generation_config": ("JSON", "Sampling defaults that beat the model's."),
    "seed": ("N", "Seeds the requests that bring no seed."),
    "threads": ("N", "Kernel threads. Default: the usable physical cores."),
    "cpu_isa": ("NAME", "avx512_bf16, avx512_vnni, avx512, avx2 or portable. Default: the fastest."),
    "tokenizer": ("NAME", "A hub id or a folder, in place of the model's own."),
    "chat_template": ("FILE", "A Jinja template, or its file, in place of the model's own."),
    "hf_overrides": ("JSON", "Replaces keys of the model's config.json."),
    "download_dir": ("DIR", "Where models from the hub are kept. Default: Hugging Face's cache."),
    "max_parallel_loading_workers": ("N", "Shards that are read at once. Default: 1."),
    "scheduling_policy": ("NAME", "fair (a server's default: short requests first), priority or fcfs."),
    "high_priority_slots": ("N", "Of max-num-seqs, kept for priorities below 0. Default: an eighth."),
    "enable_chunked_prefill": ("", "Read prompts in pieces, beside other requests. Default: on."),
    "swap_space": ("GIB", "Host memory for the KV of preempted requests. Default: 0."),
}

_SERVER_FLAGS = {
    "host": ("ADDRESS", "Default: 127.0.0.1."),
    "port": ("N", "Default: 8000."),
    "served_model_name": ("NAME", "The model's name in the API. Repeatable."),
    "api_key": ("KEY", "Requests need this key. Repeatable. Default: SPECSERVE_API_KEY or VLLM_API_KEY."),
    "api_key_file": ("FILE", "Keys, one on each line, or YAML that gives each its rates and highest priority."),
    "public_metrics": ("", "Serve /metrics without a key."),
    "max_waiting_requests": ("N", "Past this queue, answer 429. Default: 1024."),
    "queue_timeout": ("SECONDS", "The longest that a request may wait to start. Default: 300."),
    "client_timeout": ("SECONDS", "For a client to send its body, or to take data again. Default: 60."),
    "stall_timeout": ("SECONDS", "For a step, before the engine is replaced. Default: 120."),
    "shutdown_timeout": ("SECONDS", "To drain after SIGTERM. Default: 10."),
    "tool_call_parser": ("NAME", "hermes, llama3_json or mistral. Default: by the chat template."),
    "reasoning_parser": ("NAME", "qwen3, deepseek_r1 or mistral. Without one, reasoning stays in the content."),
    "default_chat_template_kwargs": ("JSON", "Variables for the chat template; a request's own beat them."),
    "log_format": ("NAME", "text (default) or json."),
    "disable_log_stats": ("", "Leave out the line of figures every ten seconds."),
    "require_gate": ("", "Start only on a PASS of `specserve eval` for these weights and settings."),
    "gate_record": ("PATH", "Default: beside the model."),
    "override_gate": ("REASON", "Serve without a PASS. Logged, and shown in /metrics."),
}
_VLLM_SWITCHES = (*vllm_settings.SWITCHES_WITHOUT_EFFECT, "enable_lora")
_VLLM_FLAGS = {name: ("" if name in _VLLM_SWITCHES else "VALUE", "") for name in vllm_settings.NAMES}
_REPEATABLE = ("served_model_name", "api_key", "lora_modules")
_SHORT = {"quantization": "-q", "tensor_parallel_size": "-tp"}

Command = Callable[..., None]


def _with_flags(command: Command, panels: dict[str, dict[str, tuple[str, str]]]) -> Command:
    """Shows Typer these flags in place of the command's `**flags`."""
    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for panel, flags in panels.items():
        for name, (metavar, text) in flags.items():
            names = (f"--{name.replace('_', '-')}", _SHORT[name]) if name in _SHORT else ()
            option = typer.Option(
                *names, metavar=metavar or None, help=text, show_default=False, rich_help_panel=panel, hidden=not text
            )
            kind: Any = list[str] if name in _REPEATABLE else str if metavar else bool
            annotation = Annotated[kind | None, option]
            parameters.append(
                inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)
            )
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def with_engine_flags(command: Command) -> Command:
    return _with_flags(command, {"Engine": _VLLM_FLAGS | _ENGINE_FLAGS})


def with_server_flags(command: Command) -> Command:
    return _with_flags(command, {"Server": _SERVER_FLAGS, "Engine": _VLLM_FLAGS | _ENGINE_FLAGS})


class VllmStyleCommand(TyperCommand):
    """Takes underscores in flags, `--model`, and after a model several values for one flag."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        has_model = bool(args) and (
            not args[0].startswith("-") or any(word.split("=")[0] == "--model" for word in args)
        )
        words: list[str] = []
        flag, values = "", 0
        for word in args:
            if word.startswith("--"):
                name, equals, value = word.partition("=")
                flag, values = name.replace("_", "-"), len(equals)
                words += [value] * values if flag == "--model" else [flag + equals + value]
            else:
                flag = "" if word in _SHORT.values() else flag
                words += [flag, word] if has_model and values and flag[2:].replace("-", "_") in _REPEATABLE else [word]
                values += 1
        return super().parse_args(ctx, words)
