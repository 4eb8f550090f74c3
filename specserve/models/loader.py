"""Loads a decoder's weights into a backend, one matrix at a time. A rank keeps only its share of each."""

import logging
from dataclasses import replace

import torch
from rich.console import Console
from rich.markup import escape
from rich.progress import track

from specserve.config.limits import size_text
from specserve.models.decoder import Decoder, DecoderLayer, Head
from specserve.models.layer_loader import LayerLoader
from specserve.models.layer_shape import LayerShape
from specserve.models.layers import per_layer_inputs
from specserve.models.lora import LoraBank
from specserve.models.matrix_loader import MatrixLoader
from specserve.models.naming import EMBEDDING, FINAL_NORM, HEAD
from specserve_kernels.quantized import Matrix, QuantizedMatrix

logger = logging.getLogger(__name__)


class WeightLoader(MatrixLoader):
    def load(self, label: str, lora: LoraBank | None = None) -> Decoder:
        model_config, tensors, tp_group = self._model_config, self._tensors, self._tp_group
        console, description = Console(stderr=True), f"Loading {escape(label)}"
        is_shown = console.is_terminal and tp_group.rank == 0
        indexes = track(
            range(len(model_config.layers)), description, console=console, transient=True, disable=not is_shown
        )
        layers = [self.load_layer(f"model.layers.{index}", model_config.layers[index], lora) for index in indexes]
        weights = replace(self.load_ends(), layers=layers, lora=lora)
        tensors.unread.difference_update(self._naming.foreign_in(tensors))
        tensors.refuse_unread()
        where = f" on rank {tp_group.rank}" if tp_group.size > 1 else ""
        logger.info("Weights of %s%s: %s", label, where, size_text(weights.nbytes))
        return weights

    def load_ends(self) -> Decoder:
        """All but the layers."""
        model_config, tensors, scheme = self._model_config, self._tensors, self._precision.vocab
        name, head_name = self._naming(EMBEDDING), self._naming(HEAD)
        name = head_name if model_config.tied_head and f"{name}.weight" not in tensors else name
        table = self._own_tokens(tensors.read(f"{name}.weight", model_config.vocab_size, model_config.hidden_size))
        head = embedding = self._pack({name: table}, scheme)
        stored = table
        if not model_config.tied_head or any(name.startswith(f"{head_name}.") for name in tensors):
            # As in transformers, a head that the file holds and that differs from the embedding is not tied.
            stored = self._own_tokens(self._matrix(HEAD, model_config.vocab_size, model_config.hidden_size))
            if not (
                isinstance(stored, torch.Tensor) and isinstance(table, torch.Tensor) and torch.equal(stored, table)
            ):
                head = self._pack({head_name: stored}, scheme)
        short_head, short_vocab = None, torch.tensor(self._precision.short_vocab, dtype=torch.int32)
        if len(short_vocab):
            short_head = Head(self._pack({HEAD: stored[short_vocab]}, scheme), short_vocab.to(self._backend.device))
        final_norm = self._norm(FINAL_NORM, model_config.hidden_size)
        per_layer = self._per_layer_embedding() if model_config.per_layer_size else None
        tensors.close()
        return Decoder(embedding, [], final_norm, Head(head), self._precision.dtype, short_head, per_layer)

    def _per_layer_embedding(self) -> per_layer_inputs.PerLayerEmbedding:
        config, name = self._model_config, self._naming(per_layer_inputs.TABLE)
        width = len(config.layers) * config.per_layer_size
        table = self._own_tokens(self._tensors.read(f"{name}.weight", config.vocab_size, width))
        projection = self._matrix(per_layer_inputs.PROJECTION, width, config.hidden_size)
        return per_layer_inputs.PerLayerEmbedding.of(
            self._pack({name: table}, self._precision.vocab),
            self._pack({self._naming(per_layer_inputs.PROJECTION): projection}, None),
            self._norm(per_layer_inputs.PROJECTION_NORM, config.per_layer_size),
        )

    def _own_tokens(self, table: Matrix) -> Matrix:
        """All ranks' shares are equally long, so the last may end in rows of zeros."""
        own = self._tp_group.share(table.shape[0])

        def cut(rows: torch.Tensor) -> torch.Tensor:
            missing = own.stop - own.start - len(rows[own])
            return torch.cat([rows[own], rows.new_zeros(missing, rows.shape[1])]) if missing else rows[own]

        return table.map_rows(cut) if isinstance(table, QuantizedMatrix) else cut(table)

    def load_layer(self, prefix: str, shape: LayerShape, lora: LoraBank | None = None) -> DecoderLayer:
        return LayerLoader(self, prefix, shape, lora).load()
