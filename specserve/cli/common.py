"""What commands share: the engine's flags, the config file, and how a failure ends."""

import inspect
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import fields
from typing import Annotated, Any

import typer

from specserve.config import EngineConfig, refuse_unknown
from specserve.config_file import read_config
from specserve.errors import ConfigError, GateError, RequestError
from specserve.server.settings import ServerConfig
from specserve_quant.errors import CheckpointError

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
    "max_model_len": ("N", "Longest prompt plus reply. Default: the model's, or what the KV cache holds."),
    "max_num_seqs": ("N", "Choices that run at once. Default: 64; 256 on a GPU."),
    "max_num_batched_tokens": ("N", "Rows in a step, drafts included. Default: 256; 2048 on a GPU."),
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
}

Command = Callable[..., None]


def with_engine_flags(command: Command) -> Command:
    """Shows Typer the engine's flags in place of the command's `**flags`."""
    signature = inspect.signature(command)
    parameters = [parameter for parameter in signature.parameters.values() if parameter.kind != parameter.VAR_KEYWORD]
    for name, (metavar, text) in _ENGINE_FLAGS.items():
        names = ("--quantization", "-q") if name == "quantization" else ()
        option = typer.Option(*names, metavar=metavar or None, help=text, show_default=False, rich_help_panel="Engine")
        annotation = Annotated[str | None, option] if metavar else Annotated[bool | None, option]
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    return command


def read_settings(flags: dict[str, Any]) -> tuple[EngineConfig, ServerConfig]:
    given = {name: value for name, value in flags.items() if value is not None}
    stored = read_config(given.pop("config")) if "config" in given else {}
    server_names = [setting.name for setting in fields(ServerConfig)]
    refuse_unknown("setting in the config file", stored, EngineConfig.setting_names() + server_names)
    settings = {name: value for name, value in stored.items() if value is not None} | given
    server = ServerConfig(**{name: settings.pop(name) for name in server_names if name in settings})
    return EngineConfig.from_settings(settings), server


@contextmanager
def plain_failures(*also: type[Exception]) -> Iterator[None]:
    """Ends with one line, not a traceback, for the faults that the user can mend."""
    faults: tuple[type[Exception], ...] = (ConfigError, CheckpointError, GateError, RequestError, *also)
    try:
        yield
    except faults as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from error


@contextmanager
def any_failure_is_an_error(*also: type[Exception]) -> Iterator[None]:
    """Python ends a crash with the status 1, which a pipeline would take for the verdict FAIL."""
    try:
        with plain_failures(*also):
            yield
    except typer.Exit:
        raise
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes the run.", err=True)
        raise typer.Exit(130) from None
    except Exception as error:
        traceback.print_exc()
        raise typer.Exit(2) from error
