"""The engine's capacities: as the user set them, or else fitted to each other, the model and the memory."""

from dataclasses import dataclass, replace

from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError

MAX_BRANCHES = 64  # of all the trees in a step, beside their trunks
SINK_TOKENS = 4  # a model parks its attention on the first tokens, and fails without them


@dataclass(frozen=True)
class Defaults:
    rows: int  # matmuls are at full speed by then, and a longer step only delays the streams that are decoding
    sequences: int
    pool_bytes: int
    pool_share: float  # of the memory left after the weights


# A host's memory is shared with the API process, requests and the allocator.
CPU_DEFAULTS = Defaults(256, 64, 4 << 30, 0.8)
GPU_DEFAULTS = Defaults(2048, 256, 1 << 50, 1.0)


@dataclass(frozen=True)
class Windows:
    """A model's sliding layers, where they have pages of their own for each block."""

    tokens: int
    pages: int

    def blocks_behind(self, position: int, block_size: int) -> int:
        """How many blocks no row from this position on can see."""
        return max(0, position + 1 - self.tokens) // block_size


@dataclass(frozen=True)
class Compression:
    """A sequence is cut back to the budget after its prompt, and then each time that it has grown by the stride."""

    method: str
    budget: int

    @property
    def stride(self) -> int:
        return max(8, self.budget // 8)

    @property
    def accumulates(self) -> bool:
        """Whether every token's attention counts, and not only that of the latest."""
        return self.method == "h2o"

    @property
    def recent(self) -> int:
        """The latest tokens, which are always kept."""
        return {"snapkv": min(32, self.stride), "h2o": self.budget // 2}.get(self.method, self.budget - SINK_TOKENS)


@dataclass(frozen=True)
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int  # counted in pages, where a block can have several
    windows: Windows | None = None
    compression: Compression | None = None

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)

    def pages_for(self, tokens: int) -> int:
        """The most that a sequence holds on its way to this length."""
        blocks = self.blocks_for(tokens)
        return blocks + (self.windows.pages * min(blocks, self._window_blocks) if self.windows else 0)

    @property
    def longest_sequence(self) -> int:
        """That the pool has room for."""
        pages = self.windows.pages if self.windows else 0
        return self.block_size * max(self.num_blocks // (1 + pages), self.num_blocks - pages * self._window_blocks)

    @property
    def _window_blocks(self) -> int:
        """The window, the step that is running, and the one that a GPU has queued."""
        return self.blocks_for((self.windows.tokens if self.windows else 0) + 2 * self.max_num_batched_tokens) + 1


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"


def batched_tokens(config: EngineConfig, defaults: Defaults) -> int:
    return config.max_num_batched_tokens or max(defaults.rows, config.max_num_seqs or 0)


def fit_limits(
    config: EngineConfig,
    model_positions: int,
    bytes_per_token: int,
    spare_memory: int,
    defaults: Defaults = CPU_DEFAULTS,
    windows: Windows | None = None,
) -> Limits:
    """`bytes_per_token` is a page's KV of target and drafter; `spare_memory` is what their weights leave."""
    if config.max_model_len and config.max_model_len > model_positions:
        raise ConfigError(f"max_model_len is {config.max_model_len}, but the model has {model_positions} positions")
    rows = batched_tokens(config, defaults)
    sequences = min(config.max_num_seqs or defaults.sequences, rows)
    length = config.max_model_len or model_positions
    block_bytes = config.block_size * bytes_per_token
    compression = Compression(config.kv_compression, config.kv_budget or 0) if config.kv_compression else None
    limits = Limits(length, sequences, rows, config.block_size, 0, windows, compression)
    sequence_bytes = limits.pages_for(length) * block_bytes

    pool = config.kv_cache_memory_bytes
    if pool is None:
        wanted = max(sequence_bytes, min(defaults.pool_bytes, max(sequences, defaults.sequences) * sequence_bytes))
        pool = min(wanted, int(spare_memory * defaults.pool_share))
    elif pool > spare_memory:
        raise ConfigError(
            f"kv_cache_memory_bytes is {size_text(pool)}, but only {size_text(spare_memory)} are free after the weights"
        )
    needed = sequence_bytes if config.max_model_len else limits.pages_for(1) * block_bytes
    if pool < needed:
        what = f"max_model_len {length}" if config.max_model_len else "one block"
        raise ConfigError(
            f"{what} needs {needed} bytes of KV cache, but there are {pool}; "
            "lower max_model_len, or raise kv_cache_memory_bytes or the memory limit"
        )
    blocks = min(pool // block_bytes, (2**31 - 1) // config.block_size)  # slots are 32-bit
    limits = replace(limits, num_blocks=blocks, max_num_seqs=min(sequences, blocks // limits.pages_for(1)))
    return replace(limits, max_model_len=min(length, limits.longest_sequence))
