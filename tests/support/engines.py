"""Drives an engine step by step, auditing its blocks."""

from collections import Counter
from contextlib import contextmanager
from unittest import mock

from specserve import Drafter, SamplingParams
from specserve.config.engine import EngineConfig
from specserve.config.speculation import DrafterSource
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import join_updates
from specserve.engine.output_processor import OutputProcessor, OutputSettings
from specserve.scheduler.scheduler import _Plan
from specserve.speculation.account import Account
from specserve.speculation.costs import StepCost
from specserve.startup.start import start_engine_with_swapper
from specserve_kernels.records import ACCEPTED

LOOP = "red green blue pink gray red green blue pink gray red"
HI = [{"role": "user", "content": "Hi"}]
TINY_KV_BYTES = 2 * 2 * 2 * 16 * 2  # a token in the default tiny model


class FixedCost(StepCost):
    def observe(self, load, seconds):
        pass

    def rescale(self, one_token):
        pass


class Unlimited(Account):
    is_enabled = True


class Rig:
    def __init__(self, model, backend=None, drafters=(), **settings):
        self.engine, self.swapper = start_engine_with_swapper(EngineConfig(str(model), **settings), backend, drafters)
        self.input_processor = InputProcessor(self.engine.info, self.engine.tokenizer)
        self.stats = self.engine.stats

    def with_free_tokens(self):
        """Whatever the clock says, tokens and drafters are as cheap as on a GPU, so wide trees are verified."""
        speculator = self.engine.speculator
        controller = speculator.controller
        controller.cost = FixedCost(1.0, 0.002)
        controller._plain_seconds, controller._actual_seconds = 0.0, 1e30
        controller.accounts = {drafter: Unlimited(0) for drafter in controller.accounts}
        controller._settle_accounts = lambda *_, **__: None
        if speculator.model:
            speculator.model.cost = FixedCost(0.002, 1e-5)
        return self

    def swap_drafter(self, drafter=None, method="auto"):
        """Returns the updates of the step that was in flight."""
        loaded, updates = self.swapper.load(DrafterSource(drafter and str(drafter), method)), self.engine.drain()
        self.swapper.swap(loaded)
        if isinstance(self.engine.speculator.controller.cost, FixedCost):
            self.with_free_tokens()
        return updates

    def count_moves(self):
        """A list that gets the depths of the nodes that are accepted off the trunk."""
        speculator, moved = self.engine.speculator, []
        observe = speculator.observe

        def count_and_observe(step, drafted, output, *others):
            for tree, nodes in zip(output.trees, output.nodes, strict=True):
                assert tree["num_nodes"] <= len(nodes), "the download must hold the whole tree"
                nodes = nodes[: tree["num_nodes"]]
                moved.extend(nodes["depth"][(nodes["outcome"] & ACCEPTED > 0) & (nodes["slot"] != nodes["depth"])])
            return observe(step, drafted, output, *others)

        speculator.observe = count_and_observe
        return moved

    def count_drafter_tokens(self):
        """A list that gets the number of tokens in each of the draft model's passes."""
        drafter, passes = self.engine.speculator.model, []
        runner, forward, whole_passes = drafter.runner, drafter.runner.forward, drafter._whole_passes

        def counting(run):
            return lambda *bound: (run(*bound), passes.append(len(runner.batch.tokens)))

        runner.forward, drafter._whole_passes = counting(forward), [*map(counting, whole_passes)]
        return passes

    def request(self, prompt, **params):
        """`prompt` is text, token ids or a conversation. Greedy unless told otherwise."""
        if not isinstance(prompt, str) and isinstance(prompt[0], dict):
            prompt = self.input_processor.encode(
                self.input_processor.render_chat(prompt, add_generation_prompt=True), False
            )
        tokens = self.input_processor.encode(prompt, True) if isinstance(prompt, str) else prompt
        return self.input_processor.request(tokens, SamplingParams(**{"temperature": 0} | params))

    def reply(self, request, index=0):
        """A choice outside the engine, to which a test commits tokens itself."""
        engine = self.engine
        grammar = engine.compiler.matcher(request.grammar) if request.grammar else None
        settings = OutputSettings(request, engine.info, engine.tokenizer, engine.compiler, grammar)
        return OutputProcessor(request, index, settings, list(request.prompt), None)

    def step(self):
        updates = self.engine.step()
        audit_blocks(self.engine.scheduler)
        return updates

    def run(self, requests):
        """For each request, the whole reply of each choice."""
        updates = []
        for request in requests:
            self.engine.add(request)
        while not self.engine.is_idle:
            updates += self.step()
        return join_updates(requests, updates)

    def one(self, prompt, **params):
        return self.run([self.request(prompt, **params)])[0][0]

    def cold(self, prompt, **params):
        self.engine.reset_prefix_cache()
        return self.one(prompt, **params)


@contextmanager
def state_slots(count):
    """Engines that start within get so many slots of recurrent state, the spare one among them, at a byte each."""
    with (
        mock.patch("specserve.config.limits._wanted_states", return_value=count),
        mock.patch("specserve.startup.model_plan.ModelPlan.state_bytes", return_value=min(count, 1)),
    ):
        yield


def preempt(scheduler, row):
    """As a shortage of blocks would, between two steps."""
    scheduler._preempt(_Plan(0, 0, is_overlapped=False), row, wants_blocks=True)


def audit_blocks(scheduler):
    """Every block is free, cached or held, and held exactly as often as running requests list it."""
    cache, rows, limits = scheduler.kv_cache, scheduler.running.rows.tolist(), scheduler.limits
    pool = cache.pool
    held = Counter(block for group in cache.groups for row in rows for block in group.held(row))
    assert sum(held.values()) == sum(pool._ref_counts)
    assert all(pool._ref_counts[block] == count for block, count in held.items())
    assert sorted([*held, *pool._free, *pool._cached]) == [*range(pool.num_blocks)]
    assert all(sequence.row is None for sequence in scheduler.waiting)
    assert cache.num_swapped_blocks == sum(swapped.num_blocks for swapped in cache._swapped.values())
    if states := cache.states:
        slots = [*states.slots[rows], *states.pool._free, *states.pool._snapshots]
        assert sorted(slots) == [*range(limits.num_states)]
        assert states._wanted.keys() <= {*rows}
    for row in rows:
        length, evicted = scheduler.running.lengths[row], cache.compression.num_evicted[row]
        assert length == len(scheduler.running.sequences[row].tokens)
        assert not (evicted and any(block in pool._key_of_block for block in cache.full.held(row)))
        lookahead = 2 + limits.num_lookahead_slots + limits.max_draft_tokens
        assert cache.full.ends[row] <= limits.blocks_for(length + lookahead - evicted)


def visible(reply):
    """All that a client can see of a reply. Floats compare bit for bit."""
    return reply.tokens, reply.text, reply.scores, reply.prompt_scores, reply.finish_reason, reply.stop_reason


class Oracle(Drafter):
    """Proposes the reply in `script`, up to `length` tokens at a time, but wrongly at the places in `wrong_at`."""

    def __init__(self):
        self.script, self.length, self.wrong_at = [], 0, ()

    def propose(self, drafts):
        for draft in drafts:
            start, guess = len(draft.tokens) - draft.prompt_length, None
            for place, token in list(enumerate(self.script))[start : start + self.length]:
                if not (guess := draft.add(token ^ (place in self.wrong_at), guess, 1.0)):
                    break


class SecondThoughts(Drafter):
    """Its first guess is wrong, and its second, a branch of two tokens, follows `script`."""

    def propose(self, drafts):
        for draft in drafts:
            if len(truth := self.script[len(draft.tokens) - draft.prompt_length :]) > 1:
                draft.add(truth[0] ^ 1, confidence=0.45)
                if guess := draft.add(truth[0], confidence=0.2):
                    draft.add(truth[1], guess, 0.9)


class WrongFirstAtEveryDepth(SecondThoughts):
    """So the right path leaves the trunk however many tokens a step that is still in flight will commit."""

    def propose(self, drafts):
        for draft in drafts:
            parent = None
            for token in self.script[len(draft.tokens) - draft.prompt_length :][:3]:
                draft.add(token ^ 1, parent, 0.5)
                if (parent := draft.add(token, parent, 0.45)) is None:
                    break
