"""The engine's capacities: as the user set them, or else fitted to each other, the model and the memory."""

from dataclasses import dataclass

from specserve.config import EngineConfig
from specserve.errors import ConfigError

MAX_BRANCHES = 64  # of all the trees in a step, beside their trunks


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
class Limits:
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    block_size: int
    num_blocks: int

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_size)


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
) -> Limits:
    """`bytes_per_token` is the KV of target and drafter; `spare_memory` is what their weights leave."""
    if config.max_model_len and config.max_model_len > model_positions:
        raise ConfigError(f"max_model_len is {config.max_model_len}, but the model has {model_positions} positions")
    rows = batched_tokens(config, defaults)
    sequences = min(config.max_num_seqs or defaults.sequences, rows)
    length = config.max_model_len or model_positions
    block_bytes = config.block_size * bytes_per_token
    sequence_bytes = -(-length // config.block_size) * block_bytes

    pool = config.kv_cache_memory_bytes
    if pool is None:
        wanted = max(sequence_bytes, min(defaults.pool_bytes, max(sequences, defaults.sequences) * sequence_bytes))
        pool = min(wanted, int(spare_memory * defaults.pool_share))
    elif pool > spare_memory:
        raise ConfigError(
            f"kv_cache_memory_bytes is {size_text(pool)}, but only {size_text(spare_memory)} are free after the weights"
        )
    needed = sequence_bytes if config.max_model_len else block_bytes
    if pool < needed:
        what = f"max_model_len {length}" if config.max_model_len else "one block"
        raise ConfigError(
            f"{what} needs {needed} bytes of KV cache, but there are {pool}; "
            "lower max_model_len, or raise kv_cache_memory_bytes or the memory limit"
        )
    blocks = min(pool // block_bytes, (2**31 - 1) // config.block_size)  # slots are 32-bit
    return Limits(min(length, blocks * config.block_size), min(sequences, blocks), rows, config.block_size, blocks)
