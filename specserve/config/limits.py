"""The engine's capacities: as the user set them, or else fitted to each other, the model and the memory."""

from dataclasses import dataclass, replace
from typing import TypeVar

import numpy as np
from numpy.typing import NDArray

from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError
from specserve_kernels.chunks import CHUNK

Count = TypeVar("Count", int, NDArray[np.int64])

SINK_TOKENS = 4  # a model parks its attention on the first tokens, and fails without them
_LEAST_STATES = 2  # one for a request, and one for the passes that belong to none


@dataclass(frozen=True)
class Defaults:
    batched_tokens: (
        int  # matmuls are at full speed by then, and a longer step only delays the streams that are decoding
    )
    sequences: int
    pool_bytes: int
    pool_share: float  # of the memory left after the weights


# A host's memory is shared with the API process, requests and the allocator.
CPU_DEFAULTS = Defaults(256, 64, 4 << 30, 0.8)
GPU_DEFAULTS = Defaults(2048, 256, 1 << 50, 1.0)


@dataclass(frozen=True)
class Windows:
    """A model's sliding layers, where they form KV cache groups of their own."""

    tokens: int
    num_groups: int


@dataclass(frozen=True)
class Compression:
    """A sequence is cut back to the budget after its prompt, and then each time that it has grown by the stride."""

    method: str
    budget: int

    @property
    def stride(self) -> int:
        return max(8, self.budget // 8)

    @property
    def measures_attention(self) -> bool:
        return self.method != "recent"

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
    num_blocks: int  # of all KV cache groups together
    windows: Windows | None = None
    compression: Compression | None = None
    max_draft_tokens: int = 0  # of one request in one step
    num_lookahead_slots: int = 0  # that a request's drafts may take in the KV cache
    num_states: int = 0  # slots for recurrent layers: those of running requests, and the prefix cache's snapshots

    @property
    def num_groups(self) -> int:
        return 1 + (self.windows.num_groups if self.windows else 0)

    @property
    def max_blocks_per_request(self) -> int:
        """In one group. The branches of a tree may lie beyond a request's last position."""
        return self.blocks_for(self.max_model_len + self.max_draft_tokens)

    def blocks_for(self, tokens: Count) -> Count:
        return (tokens + (self.block_size - 1)) // self.block_size

    def peak_blocks(self, tokens: int) -> int:
        """The most that a sequence holds in all groups on its way to this length."""
        blocks = self.blocks_for(tokens)
        return blocks + (self.num_groups - 1) * min(blocks, self.window_blocks)

    @property
    def longest_sequence(self) -> int:
        """That the pool has room for."""
        beside_windows = self.num_blocks - (self.num_groups - 1) * self.window_blocks
        return self.block_size * max(self.num_blocks // self.num_groups, beside_windows)

    @property
    def window_blocks(self) -> int:
        """The window, the step that is running, the one that a GPU has queued, and what compression runs again."""
        tokens = (self.windows.tokens if self.windows else 0) + 2 * self.max_num_batched_tokens
        if (compression := self.compression) and compression.accumulates:
            tokens += max(compression.budget + compression.stride, self.max_num_batched_tokens)
        elif compression and compression.measures_attention:
            tokens += compression.recent
        return self.blocks_for(tokens) + 1


def size_text(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"


def batched_tokens(config: EngineConfig, defaults: Defaults) -> int:
    return config.max_num_batched_tokens or max(defaults.batched_tokens, config.max_num_seqs or 0)


def _wanted_states(config: EngineConfig, sequences: int, state_bytes: int, defaults: Defaults) -> int:
    """Beside each request's own state, the prefix cache would keep those after a prompt and after its reply."""
    ample = 1 + 3 * max(sequences, defaults.sequences)
    if config.kv_cache_memory_bytes:
        return ample
    return max(1 + 3 * (config.max_num_seqs or 1), min(ample, defaults.pool_bytes // state_bytes))


def fit_limits(
    config: EngineConfig,
    model_positions: int,
    bytes_per_token: int,
    spare_memory: int,
    defaults: Defaults = CPU_DEFAULTS,
    windows: Windows | None = None,
    state_bytes: int = 0,
) -> Limits:
    """`bytes_per_token` is the KV of target and drafter in one group; `spare_memory` is what their weights leave.

    `state_bytes` is one request's state in the recurrent layers. Those states share the cache's memory with the KV.
    """
    if config.max_model_len and config.max_model_len > model_positions:
        raise ConfigError(f"max_model_len is {config.max_model_len}, but the model has {model_positions} positions")
    tokens = batched_tokens(config, defaults)
    sequences = min(config.max_num_seqs or defaults.sequences, tokens)
    length = config.max_model_len or model_positions
    # A state is stored at the start of a chunk, and the prefix cache can use it only if a block ends there too.
    block_size = min(config.block_size, CHUNK) if state_bytes else config.block_size
    block_bytes = block_size * bytes_per_token
    compression = Compression(config.kv_compression, config.kv_budget or 0) if config.kv_compression else None
    limits = Limits(length, sequences, tokens, block_size, 0, windows, compression)
    sequence_bytes = limits.peak_blocks(length) * block_bytes
    wanted_states = _wanted_states(config, sequences, state_bytes, defaults) if state_bytes else 0

    pool = config.kv_cache_memory_bytes
    if pool is None:
        wanted = max(sequence_bytes, min(defaults.pool_bytes, max(sequences, defaults.sequences) * sequence_bytes))
        pool = min(wanted + wanted_states * state_bytes, int(spare_memory * defaults.pool_share))
    elif pool > spare_memory:
        raise ConfigError(
            f"kv_cache_memory_bytes is {size_text(pool)}, but only {size_text(spare_memory)} are free after the weights"
        )
    needed = sequence_bytes if config.max_model_len else limits.peak_blocks(1) * block_bytes
    if pool < needed + _LEAST_STATES * state_bytes:
        what = f"max_model_len {length}" if config.max_model_len else "one block"
        if state_bytes:
            what += " with the recurrent layers' state"
            needed += _LEAST_STATES * state_bytes
        raise ConfigError(
            f"{what} needs {needed} bytes of KV cache, but there are {pool}; "
            "lower max_model_len, or raise kv_cache_memory_bytes or the memory limit"
        )
    if state_bytes:
        # They get up to half of the memory, or three quarters if the user's number of sequences needs it.
        share = max(pool // 2 // state_bytes, min(1 + (config.max_num_seqs or 1), 3 * pool // 4 // state_bytes))
        allocated = min(wanted_states, max(_LEAST_STATES, share), (pool - needed) // state_bytes)
        pool, limits = pool - allocated * state_bytes, replace(limits, num_states=allocated - 1)
        for_snapshots = 0 if config.max_num_seqs else limits.num_states // 4
        sequences = min(sequences, limits.num_states - for_snapshots)
    blocks = min(pool // block_bytes, (2**31 - 1) // block_size - 1)  # slots are 32-bit
    limits = replace(limits, num_blocks=blocks, max_num_seqs=min(sequences, blocks // limits.peak_blocks(1)))
    return replace(limits, max_model_len=min(length, limits.longest_sequence))
