"""Gemma 4's assistant models: a few narrow layers that attend to the target's KV cache, and have none of their own."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from specserve.checkpoint.dummy import RandomTensors
from specserve.checkpoint.folder import read_json
from specserve.checkpoint.formats import detect_format
from specserve.checkpoint.tensors import TensorReader
from specserve.config.checks import boolean, integer
from specserve.errors import CheckpointError, ConfigError
from specserve.models.config import ModelConfig
from specserve.models.decoder import Decoder, Head
from specserve.models.families import gemma4
from specserve.models.families.common import text_config
from specserve.models.heads.mtp import LoadedMtp, MtpLoaderBase, final_hidden_state
from specserve.models.layers.attention import KvMixerConfig
from specserve.models.loaded import LoadedModel
from specserve.models.naming import EMBEDDING, FINAL_NORM, HEAD
from specserve.models.precision import Precision
from specserve_kernels.ops import ExpertWeights, Weight

_CENTROIDS, _ORDERING = "masked_embedding.centroids", "masked_embedding.token_ordering"


@dataclass(frozen=True)
class AssistantConfig:
    model_config: ModelConfig  # of its layers, with the target's positions and the scale of the target's embedding
    kv_sources: tuple[int, ...]  # for each layer, which of the target's attention layers it reads
    num_clusters: int = 0  # of the vocabulary, if it scores only the tokens of the likeliest ones
    top_clusters: int = 0


@dataclass(frozen=True, kw_only=True)
class ClusteredHead(Head):
    """The centroids choose clusters as a router chooses experts. `tokens` has a row for each cluster."""

    weight: ExpertWeights
    centroids: Weight
    top_k: int


def read_assistant_config(folder: Path, target: ModelConfig) -> AssistantConfig:
    path = folder / "config.json"
    stated = read_json(path)
    try:
        return _describe(stated, target)
    except Exception as error:  # transformers' validators raise many kinds
        raise CheckpointError(f"cannot use {path}: {error}") from error


def _describe(stated: dict[str, Any], target: ModelConfig) -> AssistantConfig:
    text = text_config(stated, stated["model_type"].replace("_assistant", "_text"))
    own = gemma4.describe_layers(text | {"num_kv_shared_layers": text["num_hidden_layers"]})
    reads = stated.get("backbone_hidden_size")
    if reads != target.hidden_size or own.vocab_size != target.vocab_size:
        raise ConfigError(
            f"it is an assistant for a model of width {reads} with {own.vocab_size} tokens, "
            f"and the target has {target.hidden_size} and {target.vocab_size}"
        )
    if own.per_layer_size:
        raise ConfigError("hidden_size_per_layer_input must be 0 in an assistant")
    owners, mixers = list(target.attention_layers.values()), own.attention_layers.values()
    sources = [_kv_source(mixer, owners) for mixer in mixers]
    layers = [
        replace(layer, mixer=replace(mixer, window=_window_before_root(owners[source])))
        for layer, mixer, source in zip(own.layers, mixers, sources, strict=True)
    ]
    own = replace(own, layers=tuple(layers), rope=replace(own.rope, max_positions=target.rope.max_positions))
    config = AssistantConfig(replace(own, embedding_scale=target.embedding_scale, logit_cap=None), tuple(sources))
    if not boolean("use_ordered_embeddings", stated.get("use_ordered_embeddings", False)):
        return config
    count = integer("num_centroids", stated.get("num_centroids", 2048), 1, own.vocab_size)
    if own.vocab_size % count:
        raise ConfigError(f"num_centroids ({count}) must divide the {own.vocab_size} tokens")
    top = integer("centroid_intermediate_top_k", stated.get("centroid_intermediate_top_k", 32), 1, count)
    return replace(config, num_clusters=count, top_clusters=top)


def _kv_source(mixer: KvMixerConfig, owners: list[KvMixerConfig]) -> int:
    """The target's last layer of the same kind that has a cache of its own."""
    kind = "sliding" if mixer.window else "full"
    alike = [n for n, owner in enumerate(owners) if bool(owner.window) == bool(mixer.window) and not owner.borrows_kv]
    if not alike:
        raise ConfigError(f"it has {kind}-attention layers, and the target has none")
    owner = owners[alike[-1]]
    if (owner.kv_heads, owner.head_dim) != (mixer.kv_heads, mixer.head_dim):
        raise ConfigError(
            f"its {kind}-attention layers read {mixer.kv_heads} KV heads of {mixer.head_dim}, "
            f"and the target's have {owner.kv_heads} of {owner.head_dim}"
        )
    return alike[-1]


def _window_before_root(owner: KvMixerConfig) -> int | None:
    """It sees what the request's last token will see, but for that token's own key, which does not exist yet."""
    return owner.window and max(1, owner.window - 1)


class AssistantLoader(MtpLoaderBase):
    def __init__(
        self, tensors: TensorReader, config: AssistantConfig, target: LoadedModel, precision: Precision
    ) -> None:
        layout = None if isinstance(tensors, RandomTensors) else detect_format(tensors.folder)
        (naming,) = config.model_config.namings
        super().__init__(tensors, layout, config.model_config, target.backend, precision, naming)
        self._config, self._target = config, target

    def load_assistant(self) -> LoadedMtp:
        config, target, dtype = self._model_config, self._target, self._precision.dtype
        hidden, outer = config.hidden_size, target.model_config.hidden_size
        layers = [self.load_layer(f"model.layers.{index}", shape) for index, shape in enumerate(config.layers)]
        head = self._clustered_head() if self._config.num_clusters else self._whole_head()
        final_norm = self._norm(FINAL_NORM, hidden)
        decoder = Decoder(target.decoder.embedding, layers, final_norm, head, dtype, self._short_head())
        assistant = LoadedMtp(
            model=LoadedModel(config, decoder, self._backend, target.kv_dtype, is_drafter=True),
            fusion=final_hidden_state(target, dtype),
            input_projection=self._projection("pre_projection", hidden, 2 * outer),
            output_projection=self._projection("post_projection", outer, hidden),
        )
        # Its own embedding serves only as its head.
        self._tensors.unread -= {f"{EMBEDDING}.weight", *self._naming.foreign_in(self._tensors)}
        self._tensors.refuse_unread()
        self._tensors.close()
        return assistant

    def _whole_head(self) -> Head:
        return Head(self._pack({HEAD: self._stored_head()}, self._precision.vocab))

    def _clustered_head(self) -> ClusteredHead:
        count, vocab, tensors = self._config.num_clusters, self._model_config.vocab_size, self._tensors
        ordering = torch.arange(vocab)
        if not isinstance(tensors, RandomTensors):
            ordering = tensors.read(_ORDERING, vocab, types=(torch.int64, torch.int32)).long()
        if not torch.equal(ordering.sort().values, torch.arange(vocab)):
            raise tensors.fault(_ORDERING, "does not list each token once")
        stored, clusters = self._stored_head(), ordering.view(count, -1)
        return ClusteredHead(
            weight=self._backend.stack([self._pack({HEAD: stored[own]}, self._precision.vocab) for own in clusters]),
            tokens=clusters.to(self._backend.device, torch.int32),
            centroids=self._pack({_CENTROIDS: self._matrix(_CENTROIDS, count, self._model_config.hidden_size)}, None),
            top_k=self._config.top_clusters,
        )
