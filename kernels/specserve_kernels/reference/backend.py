"""The layer ops in plain torch. They are not batch-invariant."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations, Index
from specserve_kernels.ops import (
    BY_SOFTMAX,
    WHOLE_WEIGHT,
    Activation,
    Backend,
    CacheSpec,
    ExpertWeights,
    KvCache,
    Norm,
    Rope,
    Routes,
    Routing,
    Weight,
)
from specserve_kernels.quantized import Matrix, QuantizedMatrix, outlier_ratio
from specserve_kernels.recurrent_ops import RecurrentOps
from specserve_kernels.reference.key_rounding import round_keys
from specserve_kernels.reference.lora import ReferenceLoraOps
from specserve_kernels.reference.norms import normalize
from specserve_kernels.reference.recurrent import ReferenceRecurrentOps
from specserve_kernels.reference.step_ops import ReferenceStepOps, live_spans

_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "identity": lambda x: x,
    "sigmoid": torch.sigmoid,
    "silu": torch.nn.functional.silu,
    "gelu": partial(torch.nn.functional.gelu, approximate="tanh"),
    "tanh": torch.tanh,
}


@dataclass(frozen=True)
class DensePart:
    matrix: torch.Tensor
    rounding: tuple[int, int] | None = None
    order: torch.Tensor | None = None

    def times(self, x: torch.Tensor) -> torch.Tensor:
        if self.rounding is None:
            is_mixed = torch.is_autocast_enabled(x.device.type)  # then a widened matrix would be narrowed again
            return x @ (self.matrix if is_mixed else self.matrix.to(x.dtype)).T
        order = torch.arange(x.shape[1]) if self.order is None else self.order
        size, limit = self.rounding
        is_outlier = (x.abs() > outlier_ratio(x.shape[1]) * x.abs().mean(dim=1, keepdim=True)) & (limit <= 127)
        outliers, x = x.where(is_outlier, 0), x.masked_fill(is_outlier, 0)
        rounded = torch.empty_like(x)
        for inputs in order.split(size):
            scale = x[:, inputs].abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / limit
            rounded[:, inputs] = (x[:, inputs] * (1 / scale)).round() * scale
        return (rounded + outliers) @ self.matrix.T


@dataclass(frozen=True)
class DenseWeight(Weight):
    parts: list[DensePart]
    bias: torch.Tensor | None


@dataclass(frozen=True)
class _DenseExperts(ExpertWeights):
    weights: Sequence[Weight]


def _multiply(x: torch.Tensor, weight: Weight, gelu: bool = False) -> torch.Tensor:
    assert isinstance(weight, DenseWeight)
    results = [part.times(x) for part in weight.parts]
    if weight.bias is not None:
        biases = weight.bias.split([result.shape[1] for result in results])
        results = [result + bias for result, bias in zip(results, biases, strict=True)]
    if not weight.gated:
        return torch.cat(results, dim=1) if len(results) > 1 else results[0]
    gate, up = results
    return _FUNCTIONS["gelu" if gelu else "silu"](gate) * up


def _best(values: torch.Tensor, count: int) -> torch.Tensor:
    """For each row, their places. The lowest wins a tie."""
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def split_heads(qkv: Activations, spec: CacheSpec) -> tuple[torch.Tensor, ...]:
    """Views of the queries, keys and values, each [rows, heads, width]."""
    heads = spec.row_heads
    shapes = (spec.query_heads(qkv.width), spec.query_dim), (heads, spec.key_dim), (heads, spec.head_dim)
    parts = qkv.live.split([heads * width for heads, width in shapes], dim=1)
    return tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))


def rotated(qkv: Activations, rope: Rope, spec: CacheSpec, positions: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The queries, and the keys and values to cache, each [rows, heads, width]."""
    queries, keys, values = split_heads(qkv, spec)
    cos, sin = rope.table[positions, None].chunk(2, dim=-1)

    def turn(heads: torch.Tensor, norm: Norm | None, *unturned: torch.Tensor) -> torch.Tensor:
        borders = [rope.angles, rope.distance, rope.distance + rope.angles]
        low, between, high, after = normalize(heads, norm).tensor_split(borders, dim=-1)
        return torch.cat([low * cos - high * sin, between, high * cos + low * sin, after, *unturned], dim=-1)

    meets_keys, meets_values = queries.tensor_split([spec.key_dim], dim=-1)
    queries = turn(meets_keys, rope.query_norm, meets_values)
    if rope.query_scales is not None:
        queries = queries * rope.query_scales[positions // rope.scale_period, None, None]
    return queries, turn(keys, rope.key_norm), normalize(values, rope.value_norm)


def rotate(qkv: Activations, rope: Rope, spec: CacheSpec, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Rotates the queries in place. Returns the keys and the values to cache."""
    queries, keys, values = rotated(qkv, rope, spec, positions)
    split_heads(qkv, spec)[0].copy_(queries)
    return keys, values


def _runs(metadata: AttentionMetadata) -> Iterator[tuple[int, slice, torch.Tensor]]:
    """(request, tokens, the stored places of their keys): each span's known tokens, and then each of its nodes."""
    batch = metadata.batch
    for span in live_spans(batch):
        first, end = int(span["first_token"]), int(span["first_token"] + span["num_known"])
        runs = [slice(first, end)] if end > first else []
        for tokens in runs + [slice(node, node + 1) for node in range(end, end + span["num_nodes"])]:
            place, depth = int(metadata.places[tokens.stop - 1]), int(batch.branch_depths[tokens.stop - 1])
            stored = torch.arange(place + 1)
            stored[place + 1 - depth :] = place - depth + batch.ancestors[tokens.stop - 1, :depth]
            yield int(span["request"]), tokens, stored


def _attend(
    qkv: Activations, metadata: AttentionMetadata, cache: KvCache, sinks: torch.Tensor | None = None
) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """For each run: its tokens, their weights as [heads, tokens, keys], and the values as [keys, heads, head_dim]."""
    spec = cache.spec
    queries = split_heads(qkv, spec)[0]
    for request, tokens, stored in _runs(metadata):
        places, context = metadata.places[tokens, None], torch.arange(len(stored))
        entries = cache.data[metadata.block_table[request, stored // cache.block_size], stored % cache.block_size]
        keys, values = (
            (part * scales[:, None]).repeat_interleave(queries.shape[1] // spec.heads, dim=1)
            for part, scales in zip(entries.float().tensor_split([spec.key_dim], dim=2), cache.scales, strict=True)
        )
        if spec.rope_dim:
            keys = torch.cat([keys, values], dim=2)
        last_seen = places if spec.is_causal else places[-1]
        visible = (context <= last_seen) & (context > places - (spec.window or len(context)))
        scores = torch.einsum("qhd,khd->hqk", queries[tokens], keys) * spec.scale
        scores = scores.masked_fill(~visible, -torch.inf)
        if sinks is not None:
            scores = torch.cat([scores, sinks[:, None, None].expand(*scores.shape[:2], 1)], dim=2)
        yield tokens, scores.softmax(dim=-1)[..., : len(context)], values


class ReferenceBackend(Backend):
    name = "reference"
    step_ops = ReferenceStepOps()
    recurrent_ops: RecurrentOps = ReferenceRecurrentOps()
    lora_ops = ReferenceLoraOps()

    def pack(
        self,
        parts: Sequence[Matrix],
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        gated: bool = False,
        round_activations: bool = True,
    ) -> Weight:
        dense = [
            DensePart(part.dequantize(), part.activation_rounding if round_activations else None, part.order)
            if isinstance(part, QuantizedMatrix)
            else DensePart(part.to(dtype).float())
            for part in parts
        ]
        rows, inputs = sum(part.shape[0] for part in parts), parts[0].shape[1]
        return DenseWeight(inputs, rows // (1 + gated), gated, 4 * rows * inputs, dense, bias)

    def stack(self, weights: Sequence[Weight]) -> ExpertWeights:
        one, count = weights[0], len(weights)
        return _DenseExperts(one.inputs, one.outputs, one.gated, count * one.nbytes, count, weights)

    def kv_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> KvCache:
        shape = (num_blocks, block_size, spec.heads, spec.key_dim + spec.head_dim)
        return KvCache(spec, block_size, torch.zeros(shape, dtype=spec.dtype), torch.ones(2, spec.heads))

    def kv_views(self, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        keys, values = cache.data.transpose(1, 2).tensor_split([cache.spec.key_dim], dim=3)
        return keys, values

    def capture(self, step: Callable[[], None], rows: Index | None = None) -> Callable[[], None]:
        return step

    def embed(self, table: Weight, tokens: Index, out: Activations, first_token: int = 0, scale: float = 1.0) -> None:
        assert isinstance(table, DenseWeight)
        own = tokens.live.to(self.device) - first_token
        nearest = own.clamp(0, table.outputs - 1)
        rows = torch.nn.functional.embedding(nearest, table.parts[0].matrix, sparse=True)
        self._write(out, rows * (scale * (own == nearest))[:, None])

    def select(self, x: Activations, rows: Index, out: Activations) -> None:
        self._write(out, x.data[rows.live])

    def place(
        self,
        x: Activations,
        out: Activations,
        columns: int | torch.Tensor = 0,
        rows: Index | None = None,
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        targets = torch.arange(len(x.index)) if rows is None else rows.live
        listed = torch.arange(columns, columns + x.width) if isinstance(columns, int) else columns
        out.data.index_put_((targets[:, None].long(), listed.long()), normalize(x.live, norm), accumulate)

    def copy_slots(self, cache: KvCache, sources: Index, targets: Index) -> None:
        size = cache.block_size
        cache.data[targets.live // size, targets.live % size] = cache.data[sources.live // size, sources.live % size]

    def linear(
        self,
        x: Activations,
        weight: Weight,
        out: Activations,
        norm: Norm | None = None,
        accumulate: bool = False,
        gelu: bool = False,
    ) -> None:
        result = _multiply(normalize(x.live, norm), weight, gelu)
        self._write(out, out.live + result if accumulate else result)

    def activate(
        self,
        x: Activations,
        activation: Activation,
        out: Activations,
        factors: Activations | None = None,
        first_factor: int = 0,
        pairs: int = 1,
    ) -> None:
        run, limit = out.width // pairs, activation.limit
        inputs = x.live[:, None] if x.width == 1 else x.live.unflatten(1, (pairs, -1))[..., :run]
        result = activation.scale * _FUNCTIONS[activation.function](activation.input_scale * inputs.clamp(max=limit))
        if factors:
            own = factors.live.unflatten(1, (pairs, -1)).narrow(2, first_factor, run)
            result = result * (own.clamp(-limit, limit) + activation.factor_offset)
        self._write(out, result.expand(-1, pairs, run).flatten(1))

    def route(
        self, logits: Activations, routes: Routes, normalizes: bool, scale: float, routing: Routing = BY_SOFTMAX
    ) -> None:
        weights = logits.live.sigmoid() if routing.is_sigmoid else logits.live.softmax(dim=1)
        ranks = weights if routing.rank_bias is None else weights + routing.rank_bias
        grouped = ranks.unflatten(1, (routing.groups, -1))
        group_ranks = grouped.topk(routing.summed_per_group).values.sum(dim=2)
        is_shut = torch.ones_like(group_ranks, dtype=torch.bool).scatter(
            1, _best(group_ranks, routing.top_groups), False
        )
        choices = _best(grouped.masked_fill(is_shut[..., None], -torch.inf).flatten(1), routes.top_k)
        shares = weights.gather(1, choices)
        shares = scale * (shares / (shares.sum(dim=1, keepdim=True) + 1e-20) if normalizes else shares)
        if routing.expert_scales is not None:
            shares = shares * routing.expert_scales[choices]
        self._write_routes(routes, choices, shares)

    def expert_linear(
        self, x: Activations, weights: ExpertWeights, routes: Routes | None, out: Activations, norm: Norm | None = None
    ) -> None:
        assert isinstance(weights, _DenseExperts)
        rows = len(x.index)
        choices = routes.choices[:rows] if routes else torch.arange(weights.count, device=self.device).expand(rows, -1)
        inputs = normalize(x.live.unflatten(1, (-1, weights.inputs)), norm).expand(*choices.shape, -1)
        inputs, counts = inputs.flatten(0, 1), choices.flatten().bincount(minlength=weights.count).tolist()
        by_expert = choices.flatten().argsort(stable=True)
        results = map(_multiply, inputs[by_expert].split(counts), weights.weights)
        self._write(out, torch.cat([*results])[by_expert.argsort()].view(rows, out.width))

    def mix(self, x: Activations, routes: Routes, out: Activations, accumulate: bool = False) -> None:
        result = torch.einsum("rk,rkw->rw", routes.shares[: len(x.index)], x.live.unflatten(1, (-1, out.width)))
        self._write(out, out.live + result if accumulate else result)

    def scatter_pairs(
        self, x: Activations, routes: Routes, columns: torch.Tensor, out: Activations, filler: float
    ) -> None:
        listed = columns[routes.choices[: len(x.index)]].flatten(1).long()
        out.live.fill_(filler).scatter_(1, listed, x.live)

    def rope_and_cache(self, qkv: Activations, rope: Rope, metadata: AttentionMetadata, cache: KvCache) -> None:
        rows, spec = len(qkv.index), cache.spec
        keys, values = rotate(qkv, rope, spec, metadata.batch.positions[:rows])
        if spec.is_borrowed:
            return
        limit, (key_scales, value_scales) = torch.finfo(spec.dtype).max, cache.scales[..., None]
        keys, values = (keys / key_scales).clamp(-limit, limit), (values / value_scales).clamp(-limit, limit)
        if spec.rounds_keys_for_queries:
            keys = round_keys(keys, split_heads(qkv, spec)[0].float().unflatten(1, (spec.heads, -1)), spec.dtype)
        slots, size = metadata.slots.values[:rows], cache.block_size
        cache.data[slots // size, slots % size] = torch.cat([keys, values], dim=2).to(spec.dtype)

    def attention(
        self,
        qkv: Activations,
        metadata: AttentionMetadata,
        cache: KvCache,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        for rows, weights, values in _attend(qkv, metadata, cache, sinks):
            out.data[rows] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

    def weigh_keys(self, qkv: Activations, metadata: AttentionMetadata, cache: KvCache, totals: torch.Tensor) -> None:
        ((_, weights, values),) = _attend(qkv, metadata, cache)
        totals[:, : len(values)] += (weights * WHOLE_WEIGHT).long().view(cache.spec.heads, -1, len(values)).sum(dim=1)

    def _write(self, out: Activations, values: torch.Tensor) -> None:
        out.live.copy_(values)

    def _write_routes(self, routes: Routes, choices: torch.Tensor, shares: torch.Tensor) -> None:
        routes.choices[: len(choices)], routes.shares[: len(choices)] = choices, shares
