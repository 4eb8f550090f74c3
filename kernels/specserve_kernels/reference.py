"""Every op in plain torch: slow, obvious, and the measure of the other backends. Not batch-invariant."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch

from specserve_kernels import noise
from specserve_kernels.batch import Activations, Batch, HostBatch, Index
from specserve_kernels.ops import WHOLE_WEIGHT, Backend, CacheSpec, ExpertWeights, KvCache, Norm, Rope, Routes, Weight
from specserve_kernels.quantized import Matrix, QuantizedMatrix
from specserve_kernels.sampling import NAN_CONFIDENCE, Choice, Draw, Question, TokenScore


@dataclass(frozen=True)
class _Part:
    matrix: torch.Tensor  # FP32
    rounding: tuple[int, int] | None = None
    order: torch.Tensor | None = None

    def times(self, x: torch.Tensor) -> torch.Tensor:
        if self.rounding is None:
            return x @ self.matrix.T
        order = torch.arange(x.shape[1]) if self.order is None else self.order
        size, limit = self.rounding
        rounded = torch.empty_like(x)
        for inputs in order.split(size):
            scale = x[:, inputs].abs().amax(dim=1, keepdim=True).clamp(min=1e-30) / limit
            rounded[:, inputs] = (x[:, inputs] * (1 / scale)).round() * scale
        return rounded @ self.matrix.T


@dataclass(frozen=True)
class DenseWeight(Weight):
    parts: list[_Part]
    bias: torch.Tensor | None


@dataclass(frozen=True)
class _DenseExperts(ExpertWeights):
    weights: Sequence[Weight]


def _multiply(x: torch.Tensor, weight: Weight, gelu: bool = False) -> torch.Tensor:
    assert isinstance(weight, DenseWeight)
    result = torch.cat([part.times(x) for part in weight.parts], dim=1)
    if weight.bias is not None:
        result += weight.bias
    if not weight.gated:
        return result
    gate, up = result.chunk(2, dim=1)
    return (torch.nn.functional.gelu(gate, approximate="tanh") if gelu else torch.nn.functional.silu(gate)) * up


def _normalize(x: torch.Tensor, norm: Norm | None) -> torch.Tensor:
    return x if norm is None else x * torch.rsqrt(x.square().mean(dim=-1, keepdim=True) + norm.eps) * norm.weight


def _split_heads(qkv: Activations, spec: CacheSpec) -> tuple[torch.Tensor, ...]:
    """Views of the queries, keys and values, each [rows, heads, width]."""
    shapes = (spec.query_heads(qkv.width), spec.query_dim), (spec.heads, spec.key_dim), (spec.heads, spec.head_dim)
    parts = qkv.live.split([heads * width for heads, width in shapes], dim=1)
    return tuple(part.unflatten(1, shape) for part, shape in zip(parts, shapes, strict=True))


def _attend(qkv: Activations, batch: Batch, cache: KvCache) -> Iterator[tuple[slice, torch.Tensor, torch.Tensor]]:
    """For each span: its rows, their weights as [heads, rows, keys], and the values as [keys, heads, head_dim]."""
    assert isinstance(batch, HostBatch)
    spec = cache.spec
    queries = _split_heads(qkv, spec)[0]
    for sequence in range(int(batch.num_sequences)):
        rows = slice(*batch.row_starts[sequence : sequence + 2].tolist())
        places = batch.places[rows, None]
        context = torch.arange(int(places[-1]) + 1)
        entries = cache.data[batch.block_table[sequence, context // cache.block_size], context % cache.block_size]
        keys, values = (
            (part * scales[:, None]).repeat_interleave(queries.shape[1] // spec.heads, dim=1)
            for part, scales in zip(entries.float().tensor_split([spec.key_dim], dim=2), cache.scales, strict=True)
        )
        if spec.rope_dim:
            keys = torch.cat([keys, values], dim=2)
        last_seen = places if spec.is_causal else places[-1]
        visible = (context <= last_seen) & (context > places - (spec.window or len(context)))
        scores = torch.einsum("qhd,khd->hqk", queries[rows], keys) * spec.scale
        yield rows, scores.masked_fill(~visible, -torch.inf).softmax(dim=-1), values


def processed_scores(logits: torch.Tensor, draw: Draw) -> torch.Tensor:
    """The logits whose softmax a draw follows, with minus infinity for the tokens that it rules out."""
    rule, scores = draw.rule, logits.double().clone()
    for token, bias in zip(rule.bias.tokens, rule.bias.values, strict=True):
        scores[token] += bias
    history = torch.tensor([*draw.committed, *draw.drafted], dtype=torch.long)
    seen = scores[history]
    scores[history] = torch.where(seen > 0, seen / rule.repetition_penalty, seen * rule.repetition_penalty)
    counts = torch.bincount(history[rule.prompt_length :], minlength=len(scores))
    scores -= rule.frequency_penalty * counts + rule.presence_penalty * (counts > 0)
    if draw.position < rule.banned_until:
        scores[list(rule.early_banned)] = -torch.inf
    if draw.allowed is not None:
        bits = torch.tensor([*draw.allowed])[:, None] >> torch.arange(8) & 1
        scores[bits.flatten()[: len(scores)] == 0] = -torch.inf
    if rule.temperature == 0:
        return scores

    scores /= rule.temperature
    scores[(scores - scores.max()).exp() < rule.min_p] = -torch.inf
    if 0 < rule.top_k < len(scores):
        scores[scores < scores.topk(rule.top_k).values[-1]] = -torch.inf
    if rule.top_p < 1:
        ordered = scores.sort(descending=True).values
        needed = int((ordered.softmax(dim=0).cumsum(dim=0) < rule.top_p).sum())
        scores[scores < ordered[min(needed, len(scores) - 1)]] = -torch.inf
    return scores


class ReferenceBackend(Backend):
    name = "reference"

    def pack(
        self,
        parts: Sequence[Matrix],
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        gated: bool = False,
        round_activations: bool = True,
    ) -> Weight:
        dense = [
            _Part(part.dequantize(), part.activation_rounding if round_activations else None, part.order)
            if isinstance(part, QuantizedMatrix)
            else _Part(part.to(dtype).float())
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

    def capture(self, step: Callable[[], None], rows: Index) -> Callable[[], None]:
        return step

    def embed(self, table: Weight, tokens: Index, out: Activations, first_token: int = 0, scale: float = 1.0) -> None:
        assert isinstance(table, DenseWeight)
        own = tokens.live - first_token
        nearest = own.clamp(0, table.outputs - 1)
        out.live.copy_(table.parts[0].matrix[nearest] * (scale * (own == nearest))[:, None])

    def select(self, x: Activations, rows: Index, out: Activations) -> None:
        out.live.copy_(x.data[rows.live])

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
        out.data.index_put_((targets[:, None].long(), listed.long()), _normalize(x.live, norm), accumulate)

    def copy_slots(self, cache: KvCache, sources: Index, targets: Index) -> None:
        slots = cache.data.flatten(0, 1)
        slots[targets.live] = slots[sources.live]

    def linear(
        self,
        x: Activations,
        weight: Weight,
        out: Activations,
        norm: Norm | None = None,
        accumulate: bool = False,
        gelu: bool = False,
    ) -> None:
        result = _multiply(_normalize(x.live, norm), weight, gelu)
        out.live.copy_(out.live + result if accumulate else result)

    def route(self, logits: Activations, routes: Routes, normalizes: bool, scale: float) -> None:
        ranked, rows = logits.live.softmax(dim=1).sort(descending=True, stable=True), len(logits.index)
        shares = ranked.values[:, : routes.top_k]
        routes.choices[:rows] = ranked.indices[:, : routes.top_k]
        routes.shares[:rows] = scale * (shares / shares.sum(dim=1, keepdim=True) if normalizes else shares)

    def expert_linear(
        self, x: Activations, weights: ExpertWeights, routes: Routes | None, out: Activations, norm: Norm | None = None
    ) -> None:
        assert isinstance(weights, _DenseExperts)
        rows = len(x.index)
        choices = routes.choices[:rows] if routes else torch.arange(weights.count).expand(rows, -1)
        inputs = _normalize(x.live.unflatten(1, (-1, weights.inputs)), norm).expand(*choices.shape, -1)
        for expert, weight in enumerate(weights.weights):
            out.live.unflatten(1, (-1, weights.outputs))[choices == expert] = _multiply(
                inputs[choices == expert], weight
            )

    def mix(self, x: Activations, routes: Routes, out: Activations, accumulate: bool = False) -> None:
        result = torch.einsum("rk,rkw->rw", routes.shares[: len(x.index)], x.live.unflatten(1, (-1, out.width)))
        out.live.copy_(out.live + result if accumulate else result)

    def rope_and_cache(self, qkv: Activations, rope: Rope, batch: Batch, cache: KvCache) -> None:
        assert isinstance(batch, HostBatch)
        rows, spec = len(batch.tokens), cache.spec
        queries, keys, values = _split_heads(qkv, spec)
        cos, sin = rope.table[batch.positions[:rows], None].chunk(2, dim=-1)
        for heads, norm in ((queries[..., : spec.key_dim], rope.query_norm), (keys, rope.key_norm)):
            low, high = _normalize(heads, norm).chunk(2, dim=-1)
            heads.copy_(torch.cat([low * cos - high * sin, high * cos + low * sin], dim=-1))
        limit, (key_scales, value_scales) = torch.finfo(spec.dtype).max, cache.scales[..., None]
        entries = torch.cat([keys / key_scales, _normalize(values, rope.value_norm) / value_scales], dim=2)
        cache.data.flatten(0, 1)[batch.slots[:rows]] = entries.clamp(-limit, limit).to(spec.dtype)

    def attention(self, qkv: Activations, batch: Batch, cache: KvCache, out: Activations) -> None:
        for rows, weights, values in _attend(qkv, batch, cache):
            out.data[rows] = torch.einsum("hqk,khd->qhd", weights, values).flatten(1)

    def weigh_keys(self, qkv: Activations, batch: Batch, cache: KvCache, totals: torch.Tensor) -> None:
        ((_, weights, values),) = _attend(qkv, batch, cache)
        totals[:, : len(values)] += (weights * WHOLE_WEIGHT).long().view(cache.spec.heads, -1, len(values)).sum(dim=1)

    def sample(self, logits: Activations, vocab: int, draws: Sequence[Draw]) -> list[Choice]:
        choices = []
        for draw in draws:
            scores = processed_scores(logits.data[draw.row, :vocab], draw)
            if draw.rule.temperature > 0:
                scores += torch.from_numpy(noise.gumbel(draw.rule.key, draw.position, vocab))
            token = int(scores.argsort(descending=True, stable=True)[draw.rank])
            has_nan = logits.data[draw.row, :vocab].isnan().any()
            choices.append(Choice(token, NAN_CONFIDENCE if has_nan else float(scores.softmax(dim=0)[token])))
        return choices

    def score(self, logits: Activations, vocab: int, questions: Sequence[Question]) -> list[TokenScore]:
        scores = []
        for row, token, num_top in questions:
            values = logits.data[row].double().clone()
            values[vocab:].nan_to_num_(nan=-torch.inf)  # a NaN in the padding belongs to no token
            logprobs = values.log_softmax(dim=0)[:vocab]
            order = logprobs.argsort(descending=True, stable=True).tolist()
            top = [(other, float(logprobs[other])) for other in order[:num_top]]
            scores.append(TokenScore(token, float(logprobs[token]), order.index(token) + 1, top))
        return scores
