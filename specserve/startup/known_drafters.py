"""Finds published drafters for a target by its shape, so that fine-tunes and quantized copies get them too."""

from importlib import resources
from typing import Any

import yaml

from specserve.models.checkpoint import Checkpoint


def known_drafters(target: Checkpoint) -> list[str]:
    """The best first."""
    table = yaml.safe_load(resources.files("specserve").joinpath("configs", "drafters", "families.yaml").read_bytes())
    family = target.config["model_type"].removesuffix("_text")
    return [line["drafter"] for line in table["families"].get(family, ()) if _fits(line, target)]


def _fits(line: dict[str, Any], target: Checkpoint) -> bool:
    config = target.model_config
    billions = (config.layer_parameters + config.vocab_parameters) / 1e9
    return (
        config.vocab_size in line.get("vocab-sizes", [config.vocab_size])
        and config.hidden_size == line.get("width", config.hidden_size)
        and len(config.layers) == line.get("layers", len(config.layers))
        and billions >= line.get("from-billions", 0)
        and line.get("name-has", "") in target.base_name.lower()
    )
