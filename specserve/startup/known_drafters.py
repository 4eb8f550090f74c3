"""Finds a draft model for a target by its shape, so that fine-tunes and quantized copies get one too."""

from importlib import resources

import yaml

from specserve.models.checkpoint import Checkpoint


def known_drafter(target: Checkpoint) -> str | None:
    table = yaml.safe_load(resources.files("specserve").joinpath("configs", "drafters", "families.yaml").read_bytes())
    model_config, model_type = target.model_config, target.config["model_type"]
    billions = (model_config.layer_parameters + model_config.vocab_parameters) / 1e9
    for family in table["families"]:
        if (
            family["model-type"] == model_type
            and model_config.vocab_size in family["vocab-sizes"]
            and billions >= family["from-billions"]
        ):
            return str(family["drafter"])
    return None
