"""What the settings change about a checkpoint, and where its tokenizer comes from. Plain data."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from specserve.checkpoint.digests import WeightDigests

_ROPE_TABLES = ("rope_scaling", "rope_parameters")

ChatTemplates = str | dict[str, str]  # one, or several by name; "" stands for none


@dataclass(frozen=True)
class PinnedFiles:
    """What went into a fingerprint. A load that is given this uses the same bytes, or fails."""

    weights: WeightDigests
    config_files: Mapping[str, str]
    tokenizer_files: Mapping[str, str]
    chat_templates: ChatTemplates


@dataclass(frozen=True)
class Overrides:
    config: Mapping[str, Any] = field(default_factory=dict)
    tokenizer: str | None = None  # a hub id or a folder
    chat_template: ChatTemplates | None = None  # as text
    download_dir: str | None = None
    pinned_files: PinnedFiles | None = None

    def applied_to(self, stated: Mapping[str, Any]) -> dict[str, Any]:
        merged = {**stated, **self.config}
        if self.config.keys() & {"rope_theta", *_ROPE_TABLES}:
            # The base has two spellings. Replacing the table that holds it must not reset it to the default.
            old: Mapping[str, Any] = next((stated[name] for name in _ROPE_TABLES if stated.get(name)), {})
            new = next((self.config[name] or {} for name in _ROPE_TABLES if name in self.config), old)
            bases = [table["rope_theta"] for table in (self.config, new, old, stated) if table.get("rope_theta")]
            merged = {key: value for key, value in merged.items() if key not in ("rope_theta", "rope_scaling")}
            merged["rope_parameters"] = {**new, **({"rope_theta": bases[0]} if bases else {})}
        return merged


@dataclass(frozen=True)
class TokenizerSource:
    folder: Path
    model_config: Mapping[str, Any]
    chat_template: ChatTemplates | None = None
    stand_in_size: int | None = None  # a folder that has no tokenizer gets a stand-in of so many tokens
    file_digests: Mapping[str, str] | None = None  # of the files as they were at the first load
