"""Drives an engine step by step, auditing its blocks."""

from collections import Counter

from specserve import Drafter, SamplingParams
from specserve.config.engine import EngineConfig
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import join_updates
from specserve.engine.output_processor import OutputProcessor, OutputSettings
from specserve.speculation.account import Account
from specserve.speculation.costs import StepCost
from specserve.startup.start import start_engine

LOOP = "red green blue pink gray red green blue pink gray red"
HI = [{"role": "user", "content": "Hi"}]
TINY_KV_BYTES = 2 * 2 * 2 * 16 * 2  # a token in the default tiny model


class FixedCost(StepCost):
    def observe(self, load, seconds):
        pass


class Unlimited(Account):
    is_solvent = True


class Rig:
    def __init__(self, model, backend=None, drafters=(), **settings):
        self.engine = start_engine(EngineConfig(str(model), **settings), backend, drafters)
        self.input_processor = InputProcessor(self.engine.info, self.engine.tokenizer)
        self.stats = self.engine.stats

    def with_free_rows(self):
        """Whatever the clock says, rows and drafters are as cheap as on a GPU, so wide trees are verified."""
        controller = self.engine.controller
        controller._cost = FixedCost(1.0, 0.002)
        controller._plain_seconds, controller._actual_seconds = 0.0, 1e30
        for source in controller._sources.values():
            source.account, source.drafter._cost = Unlimited(0), FixedCost(0.002, 1e-5)
        return self

    def count_moves(self):
        """A list that gets the slots of the rows that are accepted off the trunk."""
        runner, moved = self.engine.verifier.runner, []
        move = runner.move
        runner.move = lambda pairs: (moved.extend(pairs), move(pairs))
        return moved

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
        audit_blocks(self.engine.scheduler, self.engine._ahead.step if self.engine._ahead else ())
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
        self.engine.forget_earlier_requests()
        return self.one(prompt, **params)


def audit_blocks(scheduler, running_ahead=()):
    """Every block is free, cached or held, and held exactly as often as running sequences list it."""
    pool = scheduler.pool
    held = Counter(block for sequence in scheduler.running for block in sequence.blocks)
    if scheduler.limits.windows:
        held.update(~block for sequence in scheduler.running for block in sequence.blocks[sequence.num_behind :])
    assert held == pool._holders
    cached = [page for key in pool._cached for page in pool._pages(key)]
    assert len(cached) == pool.num_cached
    assert sorted([*(page for key in held for page in pool._pages(key)), *pool._free, *cached]) == [
        *range(pool.num_blocks)
    ]
    assert not any(block in pool._digest_of_block for one in scheduler.running if one.evicted for block in one.blocks)
    assert not any(sequence.blocks for sequence in scheduler.waiting)
    ends = {work.sequence: max(row.position + 1 for row in work.draft) for work in running_ahead if work.draft}
    for sequence in scheduler.running:
        assert len(sequence.blocks) <= scheduler.limits.blocks_for(
            ends.get(sequence, len(sequence.tokens)) - sequence.evicted
        )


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
