"""Assembles an engine's drafters. Those without weights are known before anything is loaded."""

import pkgutil
import re
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from specserve.config.engine import EngineConfig
from specserve.config.speculation import SpeculationConfig
from specserve.errors import ConfigError
from specserve.speculation import matching
from specserve.speculation.corpus import Corpus
from specserve.speculation.drafter import Drafter
from specserve.speculation.host_drafters import (
    CorpusDrafter,
    CustomDrafter,
    GrammarDrafter,
    HostDrafter,
    PredictionDrafter,
)
from specserve_kernels.step_ops import Lookup

_BUILT_IN_NAMES = ("prediction", "lookup", "draft_model", "self", "eagle3", "dflash", "mtp", "grammar")


@dataclass
class Drafters:
    """They are numbered in this order, and a model's number follows them."""

    on_host: list[HostDrafter]
    lookup: Lookup | None

    def __len__(self) -> int:
        return len(self.on_host) + bool(self.lookup)

    @property
    def labels(self) -> list[str]:
        """For the log. A grammar's forced tokens go with any other drafter."""
        names = [drafter.name for drafter in self.on_host if not isinstance(drafter, GrammarDrafter)]
        if self.lookup:
            names.append("lookup")
        return list(dict.fromkeys(names))

    def set_match_lengths(self, speculation: SpeculationConfig, has_model: bool) -> None:
        """For when a drafter with weights has come or gone."""
        shortest, _ = _match_lengths(speculation, has_model)
        self.lookup = self.lookup._replace(shortest=shortest) if self.lookup else None
        for drafter in self.on_host:
            if isinstance(drafter, CorpusDrafter):
                drafter.shortest = shortest


def drafters_without_weights(
    config: EngineConfig, given: Sequence[Drafter], has_model: bool, vocab: int, device: torch.device
) -> Drafters:
    speculation, own = config.speculation, _checked([*given, *_named(config)])
    if speculation.max_tokens == 0 or (speculation.method == "none" and not own):
        return Drafters([], None)
    on_host: list[HostDrafter] = [GrammarDrafter()]
    if speculation.method != "none":
        on_host.append(PredictionDrafter())
    shortest, longest = _match_lengths(speculation, has_model)
    if speculation.lookup and config.enable_prefix_caching and speculation.corpus_tokens:
        on_host.append(CorpusDrafter(shortest, longest, Corpus(speculation.corpus_tokens)))
    on_host += [CustomDrafter(drafter, vocab) for drafter in own]
    if not speculation.lookup:
        return Drafters(on_host, None)
    return Drafters(on_host, Lookup(len(on_host), shortest, longest, torch.tensor(matching.CONFIDENCES, device=device)))


def _match_lengths(speculation: SpeculationConfig, has_model: bool) -> tuple[int, int]:
    is_beside_a_pinned_model = has_model and speculation.pinned
    usual = matching.SHORTEST_BESIDE_A_PINNED_MODEL if is_beside_a_pinned_model else matching.DEFAULT_SHORTEST
    longest = speculation.lookup_max or max(matching.LONGEST, speculation.lookup_min or 0)
    return speculation.lookup_min or min(usual, longest), longest


def _checked(drafters: list[Drafter]) -> list[Drafter]:
    taken = list(_BUILT_IN_NAMES)
    for drafter in drafters:
        if not isinstance(drafter, Drafter):
            raise ConfigError(f"a drafter must be an instance of specserve.Drafter, got {drafter!r}")
        if not re.fullmatch(r"\w{1,64}", str(drafter.name), re.ASCII) or drafter.name in taken:
            raise ConfigError(f"a drafter needs a name of its own, of letters, digits and _; got {drafter.name!r}")
        taken.append(drafter.name)
    return drafters


def _named(config: EngineConfig) -> list[Drafter]:
    if (name := config.spec_drafter) is None:
        return []
    try:
        drafter: Drafter = pkgutil.resolve_name(name)()
    except Exception as error:  # the user's module may raise anything
        raise ConfigError(
            f"spec_drafter {name} must be an importable module:Class without arguments: {error!r}"
        ) from error
    return [drafter]
