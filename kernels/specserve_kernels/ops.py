"""The op interface: all that a model may ask of a backend.

The layer ops write into buffers, return nothing and read every size from the buffers, so `capture` can record
them. A serving backend is batch-invariant: a token's bits do not depend on the tokens beside it, on the block size or
on the number of threads.
"""

import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from specserve_kernels.batch import AttentionMetadata
from specserve_kernels.buffers import Activations, Index, Part, Table, words_of
from specserve_kernels.findings import Findings
from specserve_kernels.lora_ops import LoraOps
from specserve_kernels.quantized import Matrix
from specserve_kernels.records import Records
from specserve_kernels.recurrent_ops import RecurrentOps
from specserve_kernels.step_ops import StepOps


@dataclass(frozen=True)
class Weight:
    """A matrix and its bias, in whatever layout the backend that packed it prefers."""

    inputs: int
    outputs: int  # the width of the result: half the matrix's rows if gated
    gated: bool
    nbytes: int  # that it takes in memory


@dataclass(frozen=True)
class ExpertWeights(Weight):
    """Several weights of one shape. Its sizes are those of one, and its bytes those of all."""

    count: int


@dataclass(frozen=True)
class Routes:
    """The experts of each row. A pair is a row and one of its experts."""

    index: Index
    experts: int
    choices: torch.Tensor  # [capacity, top_k], int32, the likeliest first
    shares: torch.Tensor  # [capacity, top_k], FP32

    @property
    def top_k(self) -> int:
        return self.choices.shape[1]


@dataclass(frozen=True)
class Routing:
    """How experts are ranked and weighed. An expert's weight is its softmax, or its sigmoid."""

    is_sigmoid: bool = False
    groups: int = 1  # equal runs of experts
    top_groups: int = 1  # only the experts of so many are considered
    summed_per_group: int = 1  # a group is ranked by its best expert, or by the sum of its best two
    rank_bias: torch.Tensor | None = None  # [experts], FP32: added to a sigmoid for ranking only
    expert_scales: torch.Tensor | None = None  # [experts], FP32: multiplies a share in the end


BY_SOFTMAX = Routing()


@dataclass(frozen=True)
class Norm:
    """An RMS norm."""

    weight: torch.Tensor  # [width], FP32
    eps: float


@dataclass(frozen=True)
class Rope:
    """Dimension i of a head turns with dimension i + `distance`, for as many i as the table has angles."""

    table: torch.Tensor  # [positions, 2 * angles], FP32: cosines, then sines
    query_norm: Norm | None = None  # over each head, before the rotation
    key_norm: Norm | None = None
    value_norm: Norm | None = None
    stated_distance: int | None = None
    query_scales: torch.Tensor | None = None  # FP32: a query is multiplied by that of its position // `scale_period`
    scale_period: int = 1

    @property
    def angles(self) -> int:
        return self.table.shape[1] // 2

    @property
    def distance(self) -> int:
        return self.stated_distance or self.angles


ActivationFunction = Literal["identity", "sigmoid", "silu", "gelu", "tanh"]


@dataclass(frozen=True)
class Activation:
    """scale * function(input_scale * min(x, limit)) * (clamp(factor, -limit, limit) + factor_offset)"""

    function: ActivationFunction  # GELU in its tanh form
    scale: float = 1.0
    input_scale: float = 1.0
    limit: float = math.inf
    factor_offset: float = 0.0


@dataclass(frozen=True)
class CacheSpec:
    """The cache that one layer needs."""

    heads: int
    head_dim: int
    dtype: torch.dtype
    window: int | None = None  # keys that a query sees up to its own, which counts
    is_causal: bool = True  # otherwise a query also sees the later rows of its span
    # A latent cache has keys of only this width. A query is then a key and a value wide, and meets both.
    rope_dim: int = 0
    stated_scale: float | None = None
    # The layer only reads the cache of another. Its row of `qkv` then holds just the queries.
    is_borrowed: bool = False

    @property
    def key_dim(self) -> int:
        return self.rope_dim or self.head_dim

    @property
    def query_dim(self) -> int:
        return self.rope_dim + self.head_dim

    @property
    def scale(self) -> float:
        """Of the scores."""
        return self.stated_scale or self.head_dim**-0.5

    @property
    def rounds_keys_for_queries(self) -> bool:
        """See `reference.key_rounding`. All the queries share a latent key, and are too many for errors to cancel."""
        return self.dtype.itemsize == 1 and not self.rope_dim and not self.is_borrowed

    @property
    def row_heads(self) -> int:
        """The KV heads that the layer itself computes."""
        return 0 if self.is_borrowed else self.heads

    @property
    def width(self) -> int:
        """Of a token's keys and values. A row of `qkv` is the queries, then the keys, then the values."""
        return self.row_heads * (self.key_dim + self.head_dim)

    @property
    def attended_width(self) -> int:
        """The same in the cache that the layer attends to, be it its own or borrowed."""
        return self.heads * (self.key_dim + self.head_dim)

    @property
    def bytes_per_token(self) -> int:
        return self.width * self.dtype.itemsize

    def query_heads(self, qkv_width: int) -> int:
        heads, rest = divmod(qkv_width - self.width, self.query_dim)
        if rest or heads <= 0 or heads % self.heads:
            raise ValueError(f"a row of {qkv_width} does not hold whole groups of queries for {self}")
        return heads


@dataclass(frozen=True)
class KvCache:
    """One layer's pool of blocks. The layout within a block is the backend's own."""

    spec: CacheSpec
    block_size: int
    data: torch.Tensor  # [blocks, ...]; a block is dense, but may lie apart from the next
    scales: torch.Tensor  # [2, heads], FP32: a stored key, then value, times this is the real one


class Memory(NamedTuple):
    free: int
    total: int


class Stopwatch:
    """Times the ops between its making and `stop`, by when they run and not by when they are queued."""

    def __init__(self) -> None:
        self._started = self._stopped = time.perf_counter()

    def stop(self) -> None:
        self._stopped = time.perf_counter()

    def seconds(self) -> float:
        """Waits for those ops."""
        return self._stopped - self._started

    def lap(self) -> float:
        self.stop()
        return self.seconds()


WHOLE_WEIGHT = 1 << 30  # of a query's attention, as `weigh_keys` counts it
KEY_MOVES = 4  # elements of an FP8 key that may be rounded to their farther neighbour; more gain next to nothing


class Backend(ABC):
    name: str
    step_ops: StepOps
    recurrent_ops: RecurrentOps
    lora_ops: LoraOps
    findings: Findings | None = None  # if it tests itself
    device = torch.device("cpu")  # where norms and rope tables must lie
    is_async = False  # whether ops return before they have run; the host may then read results only by `download`
    has_fast_fp32 = True
    max_num_tokens = 1 << 20
    # Logits exist for this many tokens at a time, so scoring a long prompt takes no more memory than decoding.
    max_num_logits = 96
    compute_bound_tokens = 12  # from about here on, a step is bound by arithmetic
    timed_tokens: int | None = None  # of the step that prices a token at start-up, if it takes more than those
    memory_overlap = 3.0  # how well a matmul reads while it computes: 1 if the two times add up, infinite if fully

    def memory(self) -> Memory | None:
        """Of the device, unless it is the host's."""
        return None

    def packing_apart(self) -> AbstractContextManager[None]:
        """Within it, this thread may `pack` while another runs ops. What it packs is freed apart from other weights."""
        return nullcontext()

    def stopwatch(self) -> Stopwatch:
        return Stopwatch()

    def words(self, count: int) -> torch.Tensor:
        """Zeros, as int32."""
        return torch.zeros(count, dtype=torch.int32)

    def table(self, record: np.dtype[np.void], *shape: int) -> Table:
        return Table(self.words(math.prod(shape) * words_of(record)), record, *shape)

    def index(self, capacity: int) -> Index:
        return self.index_over(self.words(1 + capacity))

    def index_over(self, words: torch.Tensor) -> Index:
        return Index(words)

    def upload(self, words: NDArray[np.int32], into: torch.Tensor | None = None) -> torch.Tensor:
        """Copies to the start of `into`, or to new memory."""
        into = torch.empty(len(words), dtype=torch.int32) if into is None else into
        into.numpy()[: len(words)] = words
        return into

    def scatter(self, memory: torch.Tensor, addresses: NDArray[np.int64], values: NDArray[np.int32]) -> None:
        """memory[addresses] = values"""
        memory.numpy()[addresses] = values

    def download(self, parts: Sequence[tuple[Table, Part]]) -> Callable[[], list[Records]]:
        """Starts to copy these parts of tables. The function that it returns waits for them, and for nothing later."""
        copies = [table.copy_of(part) for table, part in parts]
        return lambda: copies

    def activations(self, index: Index, width: int, dtype: torch.dtype = torch.float32) -> Activations:
        """A backend may hold them in a wider type than `dtype`."""
        return Activations(torch.empty(len(index.values), width, dtype=torch.float32), index)

    def routes(self, index: Index, experts: int, top_k: int) -> Routes:
        choices = torch.zeros(len(index.values), top_k, dtype=torch.int32)
        return Routes(index, experts, choices, choices.float())

    @abstractmethod
    def pack(
        self,
        parts: Sequence[Matrix],
        dtype: torch.dtype,
        bias: torch.Tensor | None = None,
        gated: bool = False,
        round_activations: bool = True,
    ) -> Weight:
        """Stacks matrices of shape [outputs, inputs]. Plain ones are stored as `dtype`, quantized ones as they are.

        A gated weight has two parts, gate and up, and yields activation(gate) * up. `round_activations` allows a
        backend to round the activations that meet a quantized part.
        """

    @abstractmethod
    def stack(self, weights: Sequence[Weight]) -> ExpertWeights:
        """Raises ValueError for weights that are stored too differently to share a kernel."""

    @abstractmethod
    def kv_cache(self, spec: CacheSpec, num_blocks: int, block_size: int) -> KvCache:
        """Its scales start at 1, and may be set until the first step."""

    def kv_memory(self, width: int, dtype: torch.dtype, num_blocks: int, block_size: int) -> torch.Tensor:
        """[blocks, block_size * width]: blocks that the caches of several layers divide between them."""
        return self.kv_cache(CacheSpec(1, width // 2, dtype), num_blocks, block_size).data.flatten(1)

    def kv_cache_within(self, memory: torch.Tensor, first: int, spec: CacheSpec, block_size: int) -> KvCache:
        """A cache that takes a part of each block of `kv_memory`, after `first` values for each token."""
        alone = self.kv_cache(spec, 1, block_size)
        own = memory.narrow(1, first * block_size, alone.data.numel())
        return replace(alone, data=own.unflatten(1, alone.data.shape[1:]))

    @abstractmethod
    def kv_views(self, cache: KvCache) -> tuple[torch.Tensor, torch.Tensor]:
        """The stored keys and values, each as [blocks, heads, block size, width]."""

    def kv_peaks(self, cache: KvCache) -> torch.Tensor:
        """[2, heads]: the largest magnitude among the stored keys, then values."""
        return torch.stack([view.float().abs().amax(dim=(0, 2, 3)) for view in self.kv_views(cache)]).cpu()

    @abstractmethod
    def capture(self, step: Callable[[], None], rows: Index | None = None) -> Callable[[], None]:
        """Returns a function that runs the ops that `step` calls, on the buffers' contents of the moment.

        None of them may have more rows than `rows`, which is still empty. Ops on trees have no rows.
        """

    def in_torch(self, act: Callable[[int], object], rows: Index) -> None:
        """A layer op made of torch's own. `act` is told how many rows to cover, which may be more than are live."""
        act(len(rows))

    @abstractmethod
    def embed(self, table: Weight, tokens: Index, out: Activations, first_token: int = 0, scale: float = 1.0) -> None:
        """out = scale * table[tokens - first_token], or 0 outside it. The table is plain, or of 8-bit integers."""

    @abstractmethod
    def select(self, x: Activations, rows: Index, out: Activations) -> None:
        """out = x[rows]"""

    @abstractmethod
    def place(
        self,
        x: Activations,
        out: Activations,
        columns: int | torch.Tensor = 0,
        rows: Index | None = None,
        norm: Norm | None = None,
        accumulate: bool = False,
    ) -> None:
        """out[rows, columns] = norm(x). `columns` is the first of a run, or all of them as int32 on the device.

        Only a run can `accumulate`. A norm that is narrower than `x` takes each stretch of its width by itself.
        """

    @abstractmethod
    def copy_slots(self, cache: KvCache, sources: Index, targets: Index) -> None:
        """Copies keys and values between slots, of which none is in both lists. They may be longer than a step."""

    @abstractmethod
    def linear(
        self,
        x: Activations,
        weight: Weight,
        out: Activations,
        norm: Norm | None = None,
        accumulate: bool = False,
        gelu: bool = False,
    ) -> None:
        """out = norm(x) @ weight.T + bias, added to `out` if `accumulate`. A gate is SiLU, or GELU's tanh form."""

    @abstractmethod
    def activate(
        self,
        x: Activations,
        activation: Activation,
        out: Activations,
        factors: Activations | None = None,
        first_factor: int = 0,
        pairs: int = 1,
    ) -> None:
        """out = activation(x, factors[:, first_factor:]), element by element. `out` may be either operand.

        All three are cut into `pairs` equal runs of columns, and each run of `out` takes as many columns as it needs
        from the same run of the others. An `x` of one column serves them all.
        """

    @abstractmethod
    def route(
        self, logits: Activations, routes: Routes, normalizes: bool, scale: float, routing: Routing = BY_SOFTMAX
    ) -> None:
        """Takes the best experts, the lowest on a tie.

        Their shares are their weights, which add up to 1 if it `normalizes`, times `scale`.
        """

    @abstractmethod
    def expert_linear(
        self, x: Activations, weights: ExpertWeights, routes: Routes | None, out: Activations, norm: Norm | None = None
    ) -> None:
        """`linear` for each pair. A row of `out` holds its pairs side by side, and one of `x` those or a single input.

        Without `routes`, each row takes all the experts in order.
        """

    @abstractmethod
    def mix(self, x: Activations, routes: Routes, out: Activations, accumulate: bool = False) -> None:
        """out = the sum of a row's pairs in `x`, each times its share."""

    @abstractmethod
    def scatter_pairs(
        self, x: Activations, routes: Routes, columns: torch.Tensor, out: Activations, filler: float
    ) -> None:
        """Puts each pair of `x` into its expert's columns of `out`, and `filler` into all others.

        `columns` is [experts, the width of a pair], int32, on the device, and lists no column twice.
        """

    @abstractmethod
    def rope_and_cache(self, qkv: Activations, rope: Rope, metadata: AttentionMetadata, cache: KvCache) -> None:
        """Rotates the queries in place, and writes the rotated keys and the values to the cache."""

    @abstractmethod
    def attention(
        self,
        qkv: Activations,
        metadata: AttentionMetadata,
        cache: KvCache,
        out: Activations,
        sinks: torch.Tensor | None = None,
    ) -> None:
        """All keys and values come from the cache, this step's too.

        `sinks` has a score for each query head, in FP32. It joins the softmax as that of a key whose value is 0.

        A node off a tree's trunk takes its ancestors in their logical places, so its bits are those of plain decoding.
        """

    @abstractmethod
    def weigh_keys(self, qkv: Activations, metadata: AttentionMetadata, cache: KvCache, totals: torch.Tensor) -> None:
        """Adds the attention that each key gets from a batch of one span to `totals`: [KV heads, slots], int64.

        Integer sums have no order, so it does not matter how the rows are cut into batches. Sinks are left out.
        """
