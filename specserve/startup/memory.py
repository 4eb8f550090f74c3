"""Fits the engine's limits to the memory: by an estimate before the weights load, and on a GPU by measuring after."""

import copy
import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Self

from specserve.config.engine import EngineConfig
from specserve.config.limits import CPU_DEFAULTS, GPU_DEFAULTS, Limits, batched_tokens, fit_limits, size_text
from specserve.errors import ConfigError
from specserve.process import host
from specserve.startup.drafter_plans import DrafterPlan, Runners
from specserve.startup.model_plan import ModelPlan
from specserve_kernels.ops import Backend

logger = logging.getLogger(__name__)

# For what a trial cannot show: requests' lists of biased tokens, and the allocator's rounding of the pool.
GPU_RESERVE = 256 << 20


class MemoryBudget:
    def __init__(
        self,
        config: EngineConfig,
        target: ModelPlan,
        backend: Backend,
        is_loaded: bool = False,
        num_hidden_states: int = 0,
    ) -> None:
        """If the target `is_loaded`, its weights take no more memory. So many hidden states are kept for each token."""
        self._at_start = memory = backend.memory()
        self._loaded_bytes = target.checkpoint.weight_bytes(target.precision) if is_loaded else 0
        self._hidden_bytes = num_hidden_states * target.checkpoint.model_config.hidden_size * (2 if memory else 4)
        # Ranks on a CPU share its memory. Of several GPUs, the first holds the most.
        self._num_ranks = 1 if memory else target.ranks
        self._config, self._target, self._backend, self._windows = config, target, backend, target.windows
        self._drafter: DrafterPlan | None = None
        self._positions = target.checkpoint.model_config.rope.max_positions
        self._state_bytes = self._num_ranks * target.state_bytes(backend, config.speculation.max_tokens)
        self._longer_rope = target.checkpoint.model_config.rope.longer
        self._defaults = GPU_DEFAULTS if memory else CPU_DEFAULTS
        if memory is None:
            self._allowed, self._source = host.available_memory(), "are free"
            return
        # As in vLLM, a stated size of the cache beats the share.
        share = 1 if config.kv_cache_memory_bytes else config.gpu_memory_utilization
        self._allowed = max(0, min(int(share * memory.total), memory.free) - GPU_RESERVE)
        is_capped = share * memory.total < memory.free
        self._source = f"are within gpu_memory_utilization {share:g}" if is_capped else "are free on the GPU"

    def with_drafter(self, drafter: DrafterPlan | None) -> Self:
        """It counts from the same free memory, whatever has been loaded since."""
        budget = copy.copy(self)
        budget._drafter = drafter
        return budget

    @property
    def _bytes_per_token(self) -> int:
        drafter = self._drafter.kv_bytes_per_token(on_gpu=self._backend.is_async) if self._drafter else 0
        return self._num_ranks * self._target.kv_bytes_per_token() + drafter + self._hidden_bytes

    @property
    def needs_measuring(self) -> bool:
        return self._at_start is not None

    def estimate(self) -> Limits:
        rows, backend = batched_tokens(self._config, self._defaults), self._backend
        if rows > backend.max_num_tokens:
            raise ConfigError(
                f"max_num_batched_tokens is {rows}, and at most {backend.max_num_tokens} on {backend.name}"
            )
        drafter = self._drafter.fixed_bytes(rows, backend.max_num_logits) if self._drafter else 0
        target = self._num_ranks * self._target.fixed_bytes(rows, backend.max_num_logits) - self._loaded_bytes
        return self._fit(target + drafter)

    def measure(self, make_runners: Callable[[Limits], Runners], estimated: Limits) -> Limits:
        """Runs each loaded model's most demanding step on a pool of one block, and gives the pool what is left."""
        trials = make_runners(replace(estimated, num_blocks=1, num_states=0))
        _run_widest_step(trials)
        peak = self._backend.memory()
        assert peak is not None and self._at_start is not None
        # The trial's buffers must be enough, so the context may not grow past the one that it had.
        fitted = self._fit(self._at_start.free - peak.free + trials.target.tp_group.shortfall)
        return replace(fitted, max_model_len=min(fitted.max_model_len, estimated.max_model_len))

    def check_room(self, new: DrafterPlan, old: DrafterPlan | None, limits: Limits) -> None:
        """For a drafter in place of another, beside a KV cache that keeps its size.

        The old drafter's KV is freed before the new one's is allocated, but its weights only after.
        """
        backend, rows = self._backend, limits.max_num_batched_tokens
        num_slots = (limits.num_blocks + 1) * limits.block_size
        fixed = new.fixed_bytes(rows, backend.max_num_logits)
        needed = fixed + num_slots * new.kv_bytes_per_token(backend.is_async)
        if memory := backend.memory():
            left = memory.free - GPU_RESERVE + (num_slots * old.kv_bytes_per_token(backend.is_async) if old else 0)
        else:  # a cache takes its memory only as it fills, so what is free now says too much
            target = (
                self._target.fixed_bytes(rows, backend.max_num_logits) + num_slots * self._target.kv_bytes_per_token()
            )
            beside_target = self._allowed - self._num_ranks * target - limits.num_states * self._state_bytes
            free = host.available_memory()
            left = beside_target if fixed <= free else min(beside_target, free)
        if needed > left:
            raise ConfigError(
                f"{new.label} needs {size_text(needed)} of memory with its cache, but {size_text(max(0, left))} are "
                "left; start with it as spec_model, or with a smaller KV cache"
            )

    def report(self, limits: Limits) -> None:
        logger.info(
            "KV cache: %s for %d tokens; max_model_len %d, max_num_seqs %d, max_num_batched_tokens %d",
            size_text(limits.num_blocks * limits.block_size * self._bytes_per_token),
            limits.longest_sequence,
            limits.max_model_len,
            limits.max_num_seqs,
            limits.max_num_batched_tokens,
        )
        if limits.num_states:
            sizes = size_text((limits.num_states + 1) * self._state_bytes), limits.num_states
            logger.info("Recurrent state: %s for %d running requests and snapshots", *sizes)
        if (longer := self._longer_rope) and not self._config.max_model_len:
            logger.info(
                "With its long RoPE factors, this model takes a max_model_len of up to %d", longer.max_positions
            )
        if limits.max_model_len < self._positions and not self._config.max_model_len:
            logger.warning(
                "The KV cache limits the context to %d of the model's %d tokens", limits.max_model_len, self._positions
            )

    def _fit(self, fixed: int) -> Limits:
        if fixed >= self._allowed:
            raise ConfigError(
                f"weights and buffers need {size_text(fixed)} of memory, but {size_text(self._allowed)} {self._source}"
            )
        return fit_limits(
            self._config,
            self._positions,
            self._bytes_per_token,
            self._allowed - fixed,
            self._defaults,
            self._windows,
            self._state_bytes,
        )


def _run_widest_step(runners: Runners) -> None:
    """Buffers have their full size from the start, but the first run of a kernel takes memory too."""
    runners.target.run_blank(runners.target.backend.max_num_logits, True)
    if runners.drafter:
        runners.drafter.run_blank(runners.target.backend.max_num_logits)
