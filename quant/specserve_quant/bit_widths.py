"""Which matrices get 8 bits in place of 4."""

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, replace

import torch

from specserve.checkpoint.scheme import Scheme
from specserve.models.layer_shape import EXPERTS, LayerShape
from specserve.models.naming import HEAD
from specserve_quant.job import Job
from specserve_quant.layer_weights import layer_prefix

_HEADER_BYTES = 200  # at most, for each tensor in a safetensors file
_MOST_GUESSES = 4
_AIM = 0.98  # of the limit, since a prediction is off by a little, and a miss costs a whole pass
_NEAR_ENOUGH = 0.92


@dataclass(frozen=True)
class Upgrade:
    """Matrices that go from 4 bits to 8 together."""

    matrices: frozenset[str]
    kl: float  # that they cause in 4 bits, as predicted
    extra_bytes: int


def fused_sets(shape: LayerShape) -> list[list[str]]:
    """vLLM runs each of these as one matrix or one kernel, which has one bit width."""
    readers = [name for name in shape.mixer.readers if name in shape.matrices]
    experts = [name for name in shape.matrices if name.startswith(EXPERTS)]
    sets = [names for names in (readers, list(shape.mlp[:2]) if shape.mlp else [], experts) if names]
    taken = {name for names in sets for name in names}
    return sets + [[name] for name in shape.matrices if name not in taken]


def upgrades(job: Job, kl_by_matrix: Mapping[str, float]) -> list[Upgrade]:
    """Those that remove the most KL for a byte come first."""
    found = []
    for sizes in _sized_sets(job):
        assert job.scheme
        extra = sum(_bytes(job, job.wide_scheme, *size) - _bytes(job, job.scheme, *size) for size in sizes.values())
        found.append(Upgrade(frozenset(sizes), sum(kl_by_matrix.get(name, 0.0) for name in sizes), extra))
    return sorted(found, key=lambda upgrade: -upgrade.kl / max(1, upgrade.extra_bytes))


def choose(ranked: Iterable[Upgrade], spare_bytes: float, kl_to_remove: float) -> list[Upgrade]:
    """In their order, those that still fit, until they remove so much."""
    chosen = []
    for upgrade in ranked:
        if kl_to_remove > 0 and upgrade.extra_bytes <= spare_bytes:
            chosen.append(upgrade)
            spare_bytes, kl_to_remove = spare_bytes - upgrade.extra_bytes, kl_to_remove - upgrade.kl
    return chosen


class KlSearch:
    """Proposes choices until one is just within a limit of KL. Each costs a whole pass over the model."""

    def __init__(self, ranked: list[Upgrade], spare_bytes: float, max_kl: float, kl_in_4_bits: float) -> None:
        self._ranked, self._spare_bytes, self._max_kl = ranked, spare_bytes, max_kl
        self.most = choose(ranked, spare_bytes, math.inf)
        self._total = sum(upgrade.kl for upgrade in ranked)
        # The KL that the matrices in 4 bits were predicted to cause, and the KL that was measured.
        self._points = [(0.0, 0.0), (self._total, kl_in_4_bits)]
        self._tried: list[list[Upgrade]] = []
        self._best_bytes = math.inf

    def note(self, chosen: list[Upgrade], kl: float) -> None:
        self._tried.append(chosen)
        if chosen:
            self._points.append((self._total - sum(upgrade.kl for upgrade in chosen), kl))
        else:  # high effort has made 4 bits better than they were in the first pass
            self._points = [(0.0, 0.0), (self._total, kl)]
        if kl <= self._max_kl:
            self._best_bytes = _extra_bytes(chosen)

    def next_choice(self) -> list[Upgrade] | None:
        """It is smaller than any that was within the limit."""
        has_passed, kl = self._best_bytes < math.inf, self._points[-1][1]
        if has_passed and (len(self._tried) > _MOST_GUESSES + 1 or _NEAR_ENOUGH * self._max_kl <= kl <= self._max_kl):
            return None
        chosen = choose(self._ranked, self._spare_bytes, self._total - self._allowed())
        if not has_passed and (len(self._tried) >= _MOST_GUESSES or chosen in self._tried):
            chosen = self.most
        return None if chosen in self._tried or _extra_bytes(chosen) >= self._best_bytes else chosen

    def _allowed(self) -> float:
        """By the line through the last two points, which also finds what even 8 bits lose."""
        (predicted_before, kl_before), (predicted, kl) = self._points[-2:]
        slope = (kl - kl_before) / (predicted - predicted_before) if predicted != predicted_before else 0.0
        if not slope > 0:  # the measurements differ only by chance
            slope = max(kl, 1e-30) / max(predicted, 1e-30)
        return predicted + (_AIM * self._max_kl - kl) / slope


def _extra_bytes(chosen: Iterable[Upgrade]) -> int:
    return sum(upgrade.extra_bytes for upgrade in chosen)


def upgraded(job: Job, chosen: Iterable[Upgrade]) -> Job:
    return replace(job, in_8_bits=frozenset().union(*(upgrade.matrices for upgrade in chosen)))


def size_in_4_bits(job: Job) -> int:
    """An upper bound for the files of weights."""
    source, sizes = job.source, [size for sizes in _sized_sets(job) for size in sizes.values()]
    assert job.scheme
    plain = [tensor for _, tensor in (*source.tensors_before_layers(), *source.tensors_after_layers())]
    plain += [] if job.quantizes_head else source.head_tensors().values()
    for index, shape in enumerate(source.config.layers):
        stored = source.layer_weights(index)
        plain += [tensor for name, tensor in stored.items() if name.removesuffix(".weight") not in shape.matrices]
        plain += [torch.empty(1)] * 2 if job.calibrates_kv else []
    return _file_bytes(plain) + sum(_bytes(job, job.scheme, *size) for size in sizes)


def _sized_sets(job: Job) -> Iterator[dict[str, tuple[int, int]]]:
    """The outputs and inputs of each matrix, by its full name."""
    for index, shape in enumerate(job.source.config.layers):
        for names in fused_sets(shape):
            matrices = {f"{layer_prefix(index)}.{name}": shape.matrices[name] for name in names}
            yield {name: (matrix.outputs, matrix.inputs) for name, matrix in matrices.items()}
    if job.quantizes_head:
        yield {HEAD: (job.source.config.vocab_size, job.source.config.hidden_size)}


def _bytes(job: Job, scheme: Scheme, outputs: int, inputs: int) -> int:
    """The format's own writer packs a matrix that has sizes but no values."""
    scales = torch.empty(outputs, -(-inputs // (scheme.group_size or inputs)), device="meta")
    matrix = scheme.matrix(torch.empty(outputs, inputs, dtype=torch.uint8, device="meta"), scales, scales)
    return _file_bytes(job.writer.tensors(matrix, scheme).values())


def _file_bytes(tensors: Iterable[torch.Tensor]) -> int:
    return sum(tensor.nbytes + _HEADER_BYTES for tensor in tensors)
