"""EAGLE-3 and DFlash heads, and their loader. What one lacks of embedding and head, it shares with the target."""

from dataclasses import dataclass, replace

import torch

from specserve.checkpoint.dummy import RandomTensors
from specserve.checkpoint.tensors import TensorReader
from specserve.models.decoder import Decoder, Head
from specserve.models.heads.chained import Caches, ChainedHead
from specserve.models.heads.config import HeadConfig
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.layers.attention import KvMixer
from specserve.models.layers.mixer import LayerCache
from specserve.models.loaded import LoadedModel
from specserve.models.loader import WeightLoader
from specserve.models.naming import HEAD
from specserve.models.precision import Precision
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Norm, Weight

# Of use in training only.
_UNUSED = ("t2d", "verifier_lm_head.weight", "verifier_norm.weight")


@dataclass(frozen=True, kw_only=True)
class Eagle3Head(ChainedHead):
    config: HeadConfig

    def run(self, tokens: Workspace, outputs: Workspace, caches: Caches, hidden: Activations) -> Activations:
        joined, stream = self._join(tokens, hidden), self._stream(tokens)
        tokens.ops.place(hidden, stream, norm=self.hidden_norm if self.config.norm_before_residual else None)
        return self.model.decoder.run_layers(tokens, outputs, caches, stream, joined)

    def next_hidden(self, outputs: Workspace, stream: Activations) -> tuple[Activations, Norm | None]:
        return stream, self.model.decoder.final_norm if self.config.norm_output else None


@dataclass(frozen=True)
class DFlashHead:
    config: HeadConfig
    model: LoadedModel
    fusion: AuxHiddenFusion
    hidden_norm: Norm

    def cache_context(self, tokens: Workspace, caches: Caches, hidden: Activations) -> None:
        """The target's hidden states make the KV of every layer."""
        for layer, cache in zip(self.model.decoder.layers, caches, strict=True):
            assert isinstance(layer.mixer, KvMixer) and isinstance(cache, LayerCache)
            layer.mixer.project_and_cache(tokens, hidden, self.hidden_norm, cache)


class HeadLoader(WeightLoader):
    def __init__(self, tensors: TensorReader, config: HeadConfig, target: LoadedModel, precision: Precision) -> None:
        super().__init__(tensors, None, config.model_config, target.backend, precision)
        self._config, self._target = config, target

    def load_head(self) -> Eagle3Head | DFlashHead:
        config, hidden, dtype = self._config, self._model_config.hidden_size, self._precision.dtype
        prefixes = [f"layers.{index}" for index in range(len(self._model_config.layers))]
        if "midlayer.hidden_norm.weight" in self._tensors:
            prefixes[0] = "midlayer"
        is_eagle = config.kind == "eagle3"
        first, *others = self._model_config.layers
        wider = {name: first.matrices[name]._replace(inputs=hidden * (1 + is_eagle)) for name in first.mixer.readers}
        layers = [*map(self.load_layer, prefixes, [replace(first, matrices={**first.matrices, **wider}), *others])]
        hidden_norm = self._norm(f"{prefixes[0]}.hidden_norm" if is_eagle else "hidden_norm", hidden)
        embedding_norm = layers[0].mixer.norm
        if is_eagle:  # the two halves of its input are normed apart
            layers[0] = replace(layers[0], mixer=replace(layers[0].mixer, norm=None))
        weights = Decoder(self._embedding(), layers, self._norm("norm", hidden), self._head(), dtype)
        model = LoadedModel(self._model_config, weights, self._backend, dtype, is_drafter=True)
        fusion = self._fusion()
        self._tensors.unread.difference_update(_UNUSED)
        self._tensors.refuse_unread()
        self._tensors.close()
        if not is_eagle:
            return DFlashHead(config, model, fusion, hidden_norm)
        return Eagle3Head(
            config=config, model=model, fusion=fusion, embedding_norm=embedding_norm, hidden_norm=hidden_norm
        )

    def _table(self, name: str, rows: int) -> Weight:
        return self._pack({name: self._matrix(name, rows, self._model_config.hidden_size)}, self._precision.vocab)

    def _is_shared(self, name: str) -> bool:
        return (
            f"{name}.weight" not in self._tensors
            and self._model_config.hidden_size == self._target.model_config.hidden_size
        )

    def _embedding(self) -> Weight:
        if self._is_shared("embed_tokens") or self._config.shares_embedding:
            self._tensors.unread.discard("embed_tokens.weight")
            return self._target.decoder.embedding
        return self._table("embed_tokens", self._model_config.vocab_size)

    def _head(self) -> Head:
        size, vocab, tensors = self._config.draft_vocab_size, self._model_config.vocab_size, self._tensors
        if size == vocab and self._is_shared(HEAD):
            return self._target.decoder.head
        if size == vocab and "d2t" not in tensors:
            return Head(self._table(HEAD, size))
        tokens = torch.arange(size)
        if not isinstance(tensors, RandomTensors):
            tokens += tensors.read("d2t", size, types=(torch.int64, torch.int32))  # it holds offsets
        if not 0 <= tokens.min() <= tokens.max() < vocab:
            raise tensors.fault("d2t", f"maps to tokens outside the target's {vocab}")
        return Head(self._table(HEAD, size), tokens.to(self._backend.device, torch.int32))

    def _fusion(self) -> AuxHiddenFusion:
        config, width = self._config, self._target.model_config.hidden_size
        count = len(config.aux_layers)
        return AuxHiddenFusion(
            layers=config.aux_layers,
            layer_norms=[self._norm(f"fc_norm.{n}", width) if config.fc_norm else None for n in range(count)],
            joint_norm=self._norm("input_norm", count * width) if config.norm_before_fc else None,
            weight=self._pack(
                {"fc": self._matrix("fc", self._model_config.hidden_size, count * width)}, self._precision.layers
            ),
            width=self._model_config.hidden_size,
            dtype=self._precision.dtype,
        )
