"""The drafters that need no weights: the user's own, the request's prediction, and lookup."""

import pkgutil
import re
from collections.abc import Sequence

from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError
from specserve.speculation import lookup, matching
from specserve.speculation.corpus import Corpus
from specserve.speculation.drafter import Drafter
from specserve.speculation.tree import FORCED

_BUILT_IN_NAMES = ("prediction", "lookup", "draft_model", "self", "eagle3", "dflash", FORCED)


def host_drafters(config: EngineConfig, given: Sequence[Drafter], has_model: bool) -> list[Drafter]:
    speculation = config.speculation
    own = [*given, *([_import_drafter(config.spec_drafter)] if config.spec_drafter else [])]
    taken = list(_BUILT_IN_NAMES)
    for drafter in own:
        if not isinstance(drafter, Drafter):
            raise ConfigError(f"a drafter must be an instance of specserve.Drafter, got {drafter!r}")
        if not re.fullmatch(r"\w{1,64}", str(drafter.name), re.ASCII) or drafter.name in taken:
            raise ConfigError(f"a drafter needs a name of its own, of letters, digits and _; got {drafter.name!r}")
        taken.append(drafter.name)

    drafters: list[Drafter] = [] if speculation.method == "none" else [lookup.PredictionDrafter()]
    if speculation.lookup:
        shortest = (
            lookup.SHORTEST_BESIDE_A_PINNED_MODEL if has_model and speculation.pinned else lookup.DEFAULT_SHORTEST
        )
        longest = speculation.lookup_max or max(matching.LONGEST, speculation.lookup_min or 0)
        corpus = Corpus(speculation.corpus_tokens if config.enable_prefix_caching else 0)
        drafters.append(lookup.LookupDrafter(speculation.lookup_min or min(shortest, longest), longest, corpus))
    return [*drafters, *own]


def _import_drafter(name: str) -> Drafter:
    try:
        drafter: Drafter = pkgutil.resolve_name(name)()
    except Exception as error:  # the user's module may raise anything
        raise ConfigError(
            f"spec_drafter {name} must be an importable module:Class without arguments: {error!r}"
        ) from error
    return drafter
