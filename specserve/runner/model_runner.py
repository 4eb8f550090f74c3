"""A loaded model with its KV memory, its batch, and its recorded forward pass."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import torch

from specserve.config.limits import Limits
from specserve.kv_cache.draft import DraftCacheSpec
from specserve.models.config import ModelConfig
from specserve.models.decoder import Head
from specserve.models.heads.fusion import AuxHiddenFusion
from specserve.models.layers.gated_delta import LayerState
from specserve.models.layers.mixer import LayerCache
from specserve.models.loaded import LoadedModel
from specserve.models.workspace import Workspace
from specserve.runner.hidden_states import HiddenStateCache
from specserve.runner.kv_pool import KvPool
from specserve_kernels.batch import Batch, Span
from specserve_kernels.buffers import Activations
from specserve_kernels.ops import Activation
from specserve_kernels.persistent_batch import Capacity, PersistentBatch
from specserve_kernels.sampling import SamplingRule

# With penalties, so that a trial pass takes the sampler's longest path.
_TRIAL_RULE = SamplingRule(temperature=1.0, repetition_penalty=1.1, num_logprobs=1)


def activation_bytes(config: ModelConfig, max_num_tokens: int, max_num_logits: int) -> int:
    """About a runner's buffers and the kernels' copy of the widest of them, in FP32."""
    mixers = zip(config.attention_layers.values(), config.cache_specs(torch.float32), strict=True)
    # Layers of the same widths share their buffers.
    attention = {3 * mixer.heads * spec.query_dim + spec.width for mixer, spec in mixers}
    mlp = {3 * layer.dense.size for layer in config.layers if layer.dense}
    token = 2 * config.hidden_size + sum(attention) + sum(mlp) + 3 * len(config.layers) * config.per_layer_size
    if recurrent := config.state_spec():
        token += sum(recurrent.input_widths) + 2 * recurrent.output_width
    if experts := config.experts:
        token += 3 * experts.top_k * (experts.size + config.hidden_size)
    return 4 * (max_num_tokens * token + max_num_logits * (config.vocab_size + config.hidden_size))


def batch_capacity(limits: Limits, vocab: int, num_drafters: int = 0) -> Capacity:
    """It has one row more than can run, for passes that belong to no request."""
    return Capacity(
        num_requests=limits.max_num_seqs + 1,
        max_length=limits.max_model_len,
        max_num_tokens=limits.max_num_batched_tokens,
        vocab=vocab,
        block_size=limits.block_size,
        max_blocks=limits.max_blocks_per_request,
        num_groups=limits.num_groups,
        max_depth=limits.max_draft_tokens,
        num_drafters=num_drafters,
    )


@dataclass(frozen=True)
class ForwardPass:
    """A model's buffers for one batch. Recorded passes refer to this, since a cycle would keep a dropped runner."""

    model: LoadedModel
    batch: Batch
    caches: Sequence[LayerCache | LayerState]
    tokens: Workspace
    outputs: Workspace
    hidden_states: HiddenStateCache | None
    finishes_all: bool  # whether the last layer also finishes the tokens that need no logits

    @property
    def stream(self) -> Activations:
        """The residual stream sums every layer's output, so it needs FP32."""
        return self.tokens.activations("stream", self.model.model_config.hidden_size, torch.float32)

    @property
    def output_stream(self) -> Activations:
        return self.outputs.activations("stream", self.model.model_config.hidden_size, torch.float32)

    def run(self, totals: Sequence[torch.Tensor | None] | None = None) -> None:
        decoder, before_layer = self.model.decoder, self.hidden_states.before_layer if self.hidden_states else None
        self.model.backend.step_ops.lay_out(self.batch)
        if self.tokens.lora_routes and self.outputs.lora_routes:
            self.model.backend.lora_ops.assign(self.batch, self.tokens.lora_routes, self.outputs.lora_routes)
        self.tokens.embed(decoder.embedding, self.stream, self.model.model_config.embedding_scale)
        decoder.run_layers(
            self.tokens, self.outputs, self.caches, self.stream, None, before_layer, totals, self.finishes_all
        )


class ModelRunner:
    cache_spec = DraftCacheSpec()  # if it drafts
    stays_at_root = False  # as `Batch` explains it

    def __init__(
        self,
        model: LoadedModel,
        limits: Limits,
        state: PersistentBatch,
        fusion: AuxHiddenFusion | None = None,
        pool: KvPool | None = None,
        mask_token: int = 0,
        finishes_all: bool = False,
    ) -> None:
        """With `fusion` it keeps its hidden states for a draft head. With `pool` it works in that of another model."""
        self.model, self.backend, self.state = model, model.backend, state
        backend, decoder = model.backend, model.decoder
        self.weight_bytes = decoder.nbytes  # on this rank
        self.max_positions = min(limits.max_model_len, model.model_config.rope.max_positions)
        self.pool = pool or KvPool(model, limits)
        self.batch = batch = Batch(
            state, limits.max_num_batched_tokens, self.cache_spec.lag, mask_token, self.stays_at_root
        )
        self.hidden_states = HiddenStateCache(fusion, batch, limits) if fusion else None
        if self.hidden_states:
            self.pool.set_hidden_states(self.hidden_states.rows.data)
        tokens = Workspace(backend, batch.tokens, model.tp_group, decoder.dtype, decoder.lora)
        outputs = Workspace(backend, batch.outputs, model.tp_group, decoder.dtype, decoder.lora)
        self._pass = ForwardPass(model, batch, self._layer_caches(), tokens, outputs, self.hidden_states, finishes_all)
        self.forward = backend.capture(self._forward_ops(), batch.tokens)

        max_num_logits = backend.max_num_logits // 2 if model.is_drafter else backend.max_num_logits
        self.max_num_logits = min(max_num_logits, batch.max_num_tokens)
        self._slice = backend.index(self.max_num_logits)
        self._head_ops = [self._ops_of_head(head) for head in (decoder.head, decoder.short_head) if head]
        self._heads = [(backend.capture(run, self._slice), logits) for run, logits in self._head_ops]

    def logits(self, is_short: bool = False) -> Iterator[Activations]:
        """The last pass's outputs in slices. Each lasts until the next, and its index lists the outputs."""
        for number in range(self.num_slices):
            yield self.logits_slice(number, is_short)

    @property
    def num_slices(self) -> int:
        return -(-len(self.batch.outputs) // self.max_num_logits)

    def logits_slice(self, number: int, is_short: bool = False) -> Activations:
        """The slices must be asked for in order."""
        run, logits = self._heads[is_short]
        self._slice.expect(min(self.max_num_logits, len(self.batch.outputs) - number * self.max_num_logits))
        run()
        return logits

    def capture_on_logits(self, op: Callable[[Activations], None]) -> list[Callable[[], None]]:
        """Records an op on the latest slice of logits, for the whole head and for the short one."""
        return [self.backend.capture(partial(op, logits), self._slice) for _, logits in self._heads]

    def capture_whole_pass(self, op: Callable[[Activations], None]) -> list[Callable[[int], None]]:
        """For each head, the forward pass, the logits and an op on them as one recording.

        It takes an upper bound on the tokens, which must fit into one slice of logits.
        """
        backend, forward, outputs = self.backend, self._forward_ops(), self._slice

        def capture(run_head: Callable[[], None], logits: Activations) -> Callable[[int], None]:
            def whole_pass() -> None:
                forward()
                run_head()
                op(logits)

            def replay(max_num_tokens: int) -> None:
                outputs.expect(max_num_tokens)
                recorded()

            recorded = backend.capture(whole_pass, outputs)
            return replay

        return [capture(*head) for head in self._head_ops]

    def capture_forward(self, totals: Sequence[torch.Tensor | None]) -> Callable[[], None]:
        """Records a pass that also adds up, for some layers, the attention that each key gets."""
        return self.backend.capture(partial(self._pass.run, totals), self.batch.tokens)

    def load_tokens(
        self,
        tokens: Sequence[int],
        start: int,
        block_tables: Sequence[Sequence[int]],
        num_outputs: int,
        num_evicted: int = 0,
        lora_slot: int = 0,
    ) -> None:
        """Makes the next pass one over these tokens, in the spare row of the persistent batch."""
        state, row = self.state, self.state.capacity.num_requests - 1
        state.add_request(row, (), start, _TRIAL_RULE)
        state.set_tokens(row, start, tokens)
        state.set_state_slot(row, self.pool.spare_state_slot)
        if self.model.decoder.lora:
            state.set_lora_slot(row, lora_slot)
        for group, blocks in enumerate(block_tables):
            state.set_block_table(group, row, blocks)
        state.flush()
        self.batch.load([Span(row, start, len(tokens), num_outputs, num_evicted)])

    def load_blank(self, num_tokens: int) -> int:
        """Prepares a pass that touches no request's KV, in order to time it. Returns how many tokens it has."""
        lag, capacity = self.cache_spec.lag, self.state.capacity
        count = min(num_tokens, self.batch.max_num_tokens, self.max_positions - lag)
        tokens = [place % capacity.vocab for place in range(count)]  # equal ones would share their experts
        blocks = [self.pool.null_block] * -(-(lag + count) // capacity.block_size)
        self.load_tokens(tokens, lag, [blocks] * capacity.num_groups, count)
        return count

    def run_blank(self, num_tokens: int) -> int:
        count = self.load_blank(num_tokens)
        self.forward()
        for _ in self.logits():
            pass
        return count

    def _layer_caches(self) -> list[LayerCache | LayerState]:
        config, pool, batch = self.model.model_config, self.pool, self.batch
        ropes = config.rope_tables(self.max_positions, self.backend.device)
        by_layer: dict[int, LayerCache | LayerState] = {
            number: LayerCache(cache, batch.groups[group], rope)
            for number, cache, group, rope in zip(config.attention_layers, pool.caches, pool.groups, ropes, strict=True)
        }
        if states := pool.states:
            by_layer |= {number: LayerState(states, own, batch) for own, number in enumerate(config.recurrent_layers)}
        return [by_layer[number] for number in range(len(config.layers))]

    def _forward_ops(self) -> Callable[[], None]:
        return self._pass.run

    def _ops_of_head(self, head: Head) -> tuple[Callable[[], None], Activations]:
        backend, batch, outputs, tp_group = self.backend, self.batch, self._slice, self.model.tp_group
        space, norm = Workspace(backend, outputs, tp_group, torch.float32), self.model.decoder.final_norm
        stream, logits = self._pass.output_stream, space.activations("logits", self.model.model_config.vocab_size)
        if head.tokens is not None:  # under their own ids, where they meet the target's noise and penalties
            logits.data.fill_(-torch.inf)

        cap = self.model.model_config.logit_cap

        def score(hidden: Activations, out: Activations) -> Activations:
            backend.linear(hidden, head.weight, out, norm)
            if cap:
                backend.activate(out, Activation("tanh", cap, 1 / cap), out)
            return out

        def run() -> None:
            backend.step_ops.next_outputs(batch, outputs)
            hidden = space.select("hidden", stream)
            if tp_group.size > 1:
                tp_group.collectives.all_gather(score(hidden, space.activations("shard", head.weight.outputs)), logits)
            elif head.tokens is not None:
                backend.place(score(hidden, space.activations("short", head.weight.outputs)), logits, head.tokens)
            else:
                score(hidden, logits)

        return run, logits
