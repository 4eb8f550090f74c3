"""Runs each kind of drafter over a batch as the engine would draft from every root, with the true tokens as guesses.

Each function returns one that gives the residual stream for a depth. Depths are asked for in order, each for some of
the roots of the one before.
"""

from collections.abc import Callable
from dataclasses import replace

import torch

from specserve.distributed.tp_group import TPGroup
from specserve.models.heads.chained import ChainedHead
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.heads.weights import DFlashHead
from specserve.models.layers.mixer import LayerCache
from specserve.models.loaded import LoadedModel
from specserve.models.workspace import Workspace
from specserve.runner.kv_layout import owner_of
from specserve.training.batch import ReplyBatch
from specserve_kernels.buffers import Activations
from specserve_kernels.reference.autograd import AutogradBackend, Documents
from specserve_kernels.reference.norms import normalize

Drafter = LoadedModel | ChainedHead | DFlashHead
AtDepth = Callable[[int, torch.Tensor], torch.Tensor]


class _Passes:
    """The KV caches of one model for one batch."""

    def __init__(self, model: LoadedModel, longest: int) -> None:
        assert isinstance(model.backend, AutogradBackend)
        self._ops, self._model = model.backend, model
        specs = model.model_config.cache_specs(torch.float32)
        own = [self._ops.kv_cache(spec) for spec in specs]
        self._caches = [replace(own[owner_of(specs, layer)], spec=spec) for layer, spec in enumerate(specs)]
        self._ropes = model.model_config.rope_tables(longest, self._ops.device)

    def caches(self, documents: Documents) -> list[LayerCache]:
        return [LayerCache(cache, documents, rope) for cache, rope in zip(self._caches, self._ropes, strict=True)]

    def workspace(self, entries: torch.Tensor) -> Workspace:
        return Workspace(self._ops, self._ops.index_of(entries), TPGroup(), torch.float32)

    def run_tokens(self, tokens: torch.Tensor, outputs: torch.Tensor, documents: Documents) -> torch.Tensor:
        space, config, decoder = self.workspace(tokens), self._model.model_config, self._model.decoder
        space.embed(
            decoder.embedding, stream := space.activations("stream", config.hidden_size), config.embedding_scale
        )
        return decoder.run_layers(space, self.workspace(outputs), self.caches(documents), stream).data

    def fused(self, fusion: AuxHiddenFusion, batch: ReplyBatch, rows: torch.Tensor) -> torch.Tensor:
        space, layers = self.workspace(rows), sorted(set(fusion.layers))
        out = space.activations("rows", fusion.width)
        for layer, states in zip(layers, batch.hidden[rows].chunk(len(layers), dim=1), strict=True):
            fusion.take(space, layer, Activations(states, space.index), out, None)
        return out.data


def unroll(drafter: Drafter, batch: ReplyBatch, roots: torch.Tensor) -> AtDepth:
    if isinstance(drafter, LoadedModel):
        return _unroll_model(drafter, batch)
    if isinstance(drafter, ChainedHead):
        return _ChainedPasses(drafter, batch)
    return _unroll_block(drafter, batch, roots)


def _unroll_model(model: LoadedModel, batch: ReplyBatch) -> AtDepth:
    """A draft model reads only tokens, so one pass serves all depths."""
    documents = Documents(batch.lengths, batch.positions)
    streams = _Passes(model, max(batch.lengths)).run_tokens(batch.tokens, batch.roots, documents)
    return lambda depth, roots: streams[torch.searchsorted(batch.roots, roots + depth)]


class _ChainedPasses:
    """A row pairs its token with the hidden state before it, and takes that state's position."""

    def __init__(self, head: ChainedHead, batch: ReplyBatch) -> None:
        self._head, self._batch, self._passes = head, batch, _Passes(head.model, max(batch.lengths))
        self._roots = self._next_hidden = torch.empty(0)

    def __call__(self, depth: int, roots: torch.Tensor) -> torch.Tensor:
        batch, passes = self._batch, self._passes
        if depth == 0:
            rows = batch.positions.nonzero()[:, 0]
            hidden, outputs = passes.fused(self._head.fusion, batch, rows - 1), torch.searchsorted(rows, roots)
            documents = Documents(batch.count_by_reply(rows), batch.positions[rows] - 1)
        else:
            rows = roots + depth
            hidden, outputs = self._next_hidden[torch.searchsorted(self._roots, roots)], torch.arange(len(roots))
            documents = Documents(batch.count_by_reply(rows), batch.positions[rows] - 1, batch.positions[roots] - 1)
        space, output_space = passes.workspace(batch.tokens[rows]), passes.workspace(outputs)
        stream = self._head.run(space, output_space, passes.caches(documents), Activations(hidden, space.index))
        next_hidden, norm = self._head.next_hidden(output_space, stream)
        self._roots, self._next_hidden = roots, normalize(next_hidden.data, norm)
        return stream.data


def _unroll_block(head: DFlashHead, batch: ReplyBatch, all_roots: torch.Tensor) -> AtDepth:
    """Each root has a block of its own token and masks, which sees the hidden states before it."""
    size, rows = head.config.block_size, torch.arange(len(batch.tokens), device=all_roots.device)
    passes = _Passes(head.model, max(batch.lengths) + size)
    space, context = passes.workspace(rows), passes.caches(Documents(batch.lengths, batch.positions))
    head.cache_context(space, context, Activations(passes.fused(head.fusion, batch, rows), space.index))

    offsets, starts = torch.arange(size, device=rows.device), batch.positions[all_roots, None]
    tokens = torch.where(offsets == 0, batch.tokens[all_roots, None], head.config.mask_token).flatten()
    lengths = [size * count for count in batch.count_by_reply(all_roots)]
    blocks = Documents(lengths, (starts + offsets).flatten(), (starts - 1).repeat_interleave(size))
    streams = passes.run_tokens(tokens, torch.arange(len(tokens)), blocks).unflatten(0, (-1, size))
    first = 0 if head.config.sample_from_anchor else 1
    return lambda depth, roots: streams[torch.searchsorted(all_roots, roots), first + depth]
