"""Merges the `spec_*` settings and vLLM's `speculative_config` into one description of how to draft."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from specserve.config.checks import choice, integer, optional_integer, refuse_unknown, text
from specserve.errors import ConfigError

MAX_DRAFT_TOKENS = 64
DEFAULT_DRAFT_CAP = 32
DEFAULT_CORPUS_TOKENS = 1 << 18

_SPEC_METHODS = ("auto", "none", "ngram", "suffix", "draft_model", "self", "eagle3", "dflash", "mtp")
_LACKING_METHODS = (
    *("eagle", "dspark", "dfly", "medusa", "mlp_speculator"),
    *("single_forward", "double_forward", "extract_hidden_states"),
)
_METHODS_WITH_A_MODEL = ("draft_model", "eagle3", "dflash")
_LOADED_METHODS = ("auto", "none", "self", "mtp", *_METHODS_WITH_A_MODEL)
_MAX_PATH_CHARACTERS = 4096
_SPECULATIVE_KEYS = (
    *("method", "model", "revision", "quantization", "num_speculative_tokens"),
    *("prompt_lookup_min", "prompt_lookup_max", "suffix_decoding_corpus_tokens"),
)


@dataclass(frozen=True)
class SpeculationConfig:
    method: str
    lookup: bool
    model: str | None
    revision: str | None
    quantization: str | None  # of that model
    max_tokens: int
    pinned: bool  # always draft `max_tokens`, whether or not it pays
    lookup_min: int | None
    lookup_max: int | None
    corpus_tokens: int  # of earlier requests, for lookup


@dataclass(frozen=True)
class DrafterSource:
    """The drafter with weights that a running engine is to load. With the method `none` it is left without one."""

    model: str | None = None  # a folder or a hub id
    method: str = "auto"

    def __post_init__(self) -> None:
        choice("the drafter's method", self.method, _LOADED_METHODS)
        if self.model is None:
            if self.method in ("auto", *_METHODS_WITH_A_MODEL):
                raise ConfigError("name the drafter's folder or hub id, or choose the method mtp or self")
        elif self.method in ("self", "none"):
            raise ConfigError(f"the method {self.method} takes no folder")
        elif not (text("the drafter", self.model).isprintable() and len(self.model) <= _MAX_PATH_CHARACTERS):
            raise ConfigError(f"a drafter's path must be one line of at most {_MAX_PATH_CHARACTERS} characters")


def _method(stated: object) -> str:
    if isinstance(stated, str) and stated.endswith("_mtp"):  # vLLM has a name for each family's
        return "mtp"
    if stated in _LACKING_METHODS:
        raise ConfigError(
            f"the speculation method {stated!r} is not supported: leave out the method and its model, and specserve "
            "chooses a drafter, or name an eagle3 or dflash head"
        )
    return "ngram" if stated == "ngram_gpu" else choice("spec_method", stated, _SPEC_METHODS)


def resolve_speculation(
    given: Mapping[str, Any], spec_method: object, spec_model: object, spec_tokens: object
) -> SpeculationConfig:
    """The shorthand settings beat their counterparts in `given`, which is `speculative_config`."""
    refuse_unknown("speculative_config key", given, _SPECULATIVE_KEYS)
    method = _method(spec_method or given.get("method", "auto"))
    model = spec_model or given.get("model")
    if model in ("ngram", "[ngram]"):  # vLLM's older way to ask for lookup
        model, method = None, "ngram" if method == "auto" else method
    if method in _METHODS_WITH_A_MODEL and model is None:
        raise ConfigError(f"spec_method {method} needs a spec_model")
    if method == "self" and model is not None:
        raise ConfigError("spec_method self makes its own copy; to draft with spec_model, leave the method out")

    pinned = optional_integer("spec_tokens", spec_tokens, 0, MAX_DRAFT_TOKENS)
    cap = optional_integer("num_speculative_tokens", given.get("num_speculative_tokens"), 0, MAX_DRAFT_TOKENS)
    if pinned is not None and cap is not None and pinned > cap:
        raise ConfigError(f"spec_tokens ({pinned}) exceeds the cap num_speculative_tokens ({cap})")
    max_tokens = next(count for count in (pinned, cap, DEFAULT_DRAFT_CAP) if count is not None)
    if max_tokens == 0:
        method = "none"

    lookup_max = optional_integer("prompt_lookup_max", given.get("prompt_lookup_max"), 1, 64)
    corpus = given.get("suffix_decoding_corpus_tokens", DEFAULT_CORPUS_TOKENS)
    uses_model = model is not None and method in ("auto", "mtp", *_METHODS_WITH_A_MODEL)
    quantization = given.get("quantization")
    if quantization is not None:
        quantization = choice("drafter quantization", quantization, ("int8", "rtn", "none"))
    return SpeculationConfig(
        method=method,
        lookup=method in ("auto", "ngram", "suffix", "self"),
        model=text("spec_model", model) if uses_model else None,
        revision=text("the drafter's revision", given["revision"]) if "revision" in given else None,
        quantization=quantization,
        max_tokens=max_tokens,
        pinned=pinned is not None,
        lookup_min=optional_integer("prompt_lookup_min", given.get("prompt_lookup_min"), 1, lookup_max or 64),
        lookup_max=lookup_max,
        corpus_tokens=integer("suffix_decoding_corpus_tokens", corpus, 0, 1 << 24),
    )
