"""A checkpoint's own multi-token prediction (MTP) layer: one more decoder layer, under the target's embedding and head.

Where a checkpoint has several, the first drafts at every depth.
"""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from specserve.checkpoint.tensors import TensorReader
from specserve.errors import ConfigError
from specserve.models.checkpoint import Checkpoint
from specserve.models.config import ModelConfig
from specserve.models.decoder import Decoder, Head
from specserve.models.heads.chained import Caches, ChainedHead
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.loaded import LoadedModel
from specserve.models.loader import WeightLoader
from specserve.models.naming import EMBEDDING, HEAD
from specserve.models.precision import Precision
from specserve.models.workspace import Workspace
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Backend, Norm, Weight
from specserve_kernels.quantized import Matrix


class MtpNames(NamedTuple):
    layer: str
    input_projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str


@dataclass(frozen=True, kw_only=True)
class LoadedMtp(ChainedHead):
    input_projection: Weight  # of a token's embedding and then the hidden state before it, side by side
    output_projection: Weight | None = None  # back to the target's width, if its own is another

    def run(self, tokens: Workspace, outputs: Workspace, caches: Caches, hidden: Activations) -> Activations:
        stream = self._stream(tokens)
        tokens.ops.linear(self._join(tokens, hidden), self.input_projection, stream)
        return self.model.decoder.run_layers(tokens, outputs, caches, stream)

    def next_hidden(self, outputs: Workspace, stream: Activations) -> tuple[Activations, Norm | None]:
        norm = self.model.decoder.final_norm
        if self.output_projection:
            return outputs.linear("projected", stream, self.output_projection, norm), None
        return stream, norm


def announced_mtp(target: Checkpoint) -> MtpNames | None:
    """By the config alone. Many quantized checkpoints have dropped the tensors."""
    stated = target.config.get("text_config", target.config)
    if stated.get("mtp_num_hidden_layers"):  # Qwen3.5
        return MtpNames("mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm")
    if stated.get("num_nextn_predict_layers"):  # DeepSeek-V3
        layer = f"model.layers.{len(target.model_config.layers)}"
        return MtpNames(layer, *(f"{layer}.{name}" for name in ("eh_proj", "enorm", "hnorm", "shared_head.norm")))
    return None


def stored_mtp(target: Checkpoint) -> MtpNames | None:
    names = announced_mtp(target)
    is_stored = names and (target.is_dummy or f"{target.naming(names.hidden_norm)}.weight" in target.tensors)
    return names if is_stored else None


def mtp_config(target: Checkpoint) -> ModelConfig:
    """Its layer is like the target's last one that attends."""
    if target.config.get("text_config", target.config).get("mtp_use_dedicated_embeddings"):
        raise ConfigError("mtp_use_dedicated_embeddings true is not supported")
    config = target.model_config
    return replace(config, layers=(config.layers[max(config.attention_layers)],))


def final_hidden_state(target: LoadedModel, dtype: torch.dtype) -> AuxHiddenFusion:
    """What the target's head reads: the residual stream after the last layer and the final norm."""
    config = target.model_config
    return AuxHiddenFusion([len(config.layers)], [target.decoder.final_norm], None, None, config.hidden_size, dtype)


class MtpLoaderBase(WeightLoader):
    """What an MTP layer and an assistant load alike."""

    def _projection(self, name: str, outputs: int, inputs: int) -> Weight:
        return self._pack({name: self._matrix(name, outputs, inputs)}, self._precision.layers)

    def _stored_head(self) -> Matrix:
        config = self._model_config
        has_own = any(name.startswith(f"{self._naming(HEAD)}.") for name in self._tensors)
        return self._matrix(
            EMBEDDING if config.tied_head and not has_own else HEAD, config.vocab_size, config.hidden_size
        )

    def _short_head(self) -> Head | None:
        if not self._precision.short_vocab:
            return None
        tokens = torch.tensor(self._precision.short_vocab)
        weight = self._pack({HEAD: self._stored_head()[tokens]}, self._precision.vocab)
        return Head(weight, tokens.to(self._backend.device, torch.int32))


class MtpLoader(MtpLoaderBase):
    def __init__(
        self, target: Checkpoint, backend: Backend, precision: Precision, adapted: TensorReader | None = None
    ) -> None:
        """`adapted` holds a copy of the layer, unquantized and under the same names, that is loaded in its place."""
        tensors, layout, *_ = target.loader(backend, precision).sources
        rest = mtp_config(target), backend, precision, target.naming
        super().__init__(tensors, layout, *rest)
        self._layer_source = MtpLoaderBase(adapted, None, *rest) if adapted else self

    def load_mtp(self, names: MtpNames, target: LoadedModel) -> LoadedMtp:
        config, hidden, dtype = self._model_config, self._model_config.hidden_size, self._precision.dtype
        source, shared = self._layer_source, target.decoder
        layer, final_norm = source.load_layer(names.layer, config.layers[0]), source._norm(names.final_norm, hidden)
        decoder = Decoder(shared.embedding, [layer], final_norm, shared.head, dtype, self._short_head())
        mtp = LoadedMtp(
            model=LoadedModel(config, decoder, self._backend, dtype, is_drafter=True),
            fusion=final_hidden_state(target, dtype),
            input_projection=source._projection(names.input_projection, hidden, 2 * hidden),
            embedding_norm=source._norm(names.embedding_norm, hidden),
            hidden_norm=source._norm(names.hidden_norm, hidden),
        )
        self._tensors.close()
        source._tensors.close()
        return mtp
