"""The engine's step. Everything that a step does lives behind one of its four calls."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

from llguidance import LLMatcher

from specserve.engine.messages import EngineInfo, Request, Stats, Update
from specserve.engine.output_processor import OutputProcessor, OutputSettings
from specserve.engine.verifier import Verdict, Verification, Verifier
from specserve.grammar.compiler import Compiler
from specserve.scheduler.scheduler import Scheduler
from specserve.scheduler.score_table import PromptScores
from specserve.scheduler.sequence import Sequence, Work
from specserve.speculation.controller import Controller, Round
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_kernels.ops import Stopwatch


class _Flight(NamedTuple):
    step: list[Work]
    drafted: Round
    verification: Verification
    verifying: Stopwatch


class Engine:
    """Not thread-safe. A sequence that ends while a step of it is running leaves a result that nobody reads."""

    def __init__(
        self, info: EngineInfo, tokenizer: Tokenizer, scheduler: Scheduler, controller: Controller, verifier: Verifier
    ) -> None:
        self.info, self.tokenizer, self.scheduler = info, tokenizer, scheduler
        self.controller, self.verifier = controller, verifier
        self.compiler = Compiler(
            partial(tokenizer.vocabulary, info.eos_tokens), partial(tokenizer.encode, add_special_tokens=False)
        )
        self.on_start: Callable[[set[str]], None] = lambda request_ids: None  # called before their first step
        # Prompts point to these, where an int object for each of their tokens would take five times the memory.
        self._token_ids = list(range(info.num_tokens))
        self._replies: dict[Sequence, OutputProcessor] = {}
        self._stats = Stats(max_draft_tokens=info.max_draft_tokens)
        self._ahead: _Flight | None = None

    @property
    def is_idle(self) -> bool:
        return not self._replies

    @property
    def running_requests(self) -> set[str]:
        return {self._replies[sequence].request.id for sequence in self.scheduler.running}

    def add(self, request: Request) -> None:
        for _ in self.add_gradually([request], self.compiler.matcher(request.grammar) if request.grammar else None):
            pass

    def add_gradually(self, requests: list[Request], grammar: LLMatcher | None) -> Iterator[None]:
        """Adds one choice at each iteration. The requests are of one call, so only their prompts differ."""
        settings = OutputSettings(requests[0], self.info, self.tokenizer, self.compiler, grammar)
        for request in requests:
            prompt = [self._token_ids[token] for token in request.prompt]
            prompt_scores = None if request.params.prompt_logprobs is None else PromptScores(request.scored_from)
            sibling: Sequence | None = None
            for index, tokens in request.choices.items():
                reply = OutputProcessor(request, index, settings, prompt, None if tokens else prompt_scores)
                reply.resume(tokens)
                if sibling:
                    reply.sequence.copy_digests(sibling, self.info.limits.block_size)
                sibling = reply.sequence
                self._replies[reply.sequence] = reply
                self.scheduler.add(reply.sequence)
                yield

    def cancel(self, request_ids: set[str]) -> None:
        for sequence in [sequence for sequence, reply in self._replies.items() if reply.request.id in request_ids]:
            self._retire(sequence)

    def forget_earlier_requests(self) -> None:
        """Empties the prefix cache, and what lookup has kept."""
        self.scheduler.pool.forget_prefixes()
        self.controller.forget()

    def step(self) -> list[Update]:
        """Finishes one step. On a GPU it first starts the next, where that cannot depend on this one's tokens."""
        started = time.perf_counter()
        current, self._ahead = self._ahead or self._launch(self.scheduler.schedule()), None
        if self.verifier.runner.backend.is_async:
            self._run_ahead(current)
        updates = self._land(current)
        self._stats.busy_seconds += time.perf_counter() - started
        return updates

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return self._stats.copy(
            preemptions=scheduler.num_preemptions,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=1 - scheduler.pool.num_available / scheduler.pool.num_blocks,
            kv_fill=scheduler.kv_fill,
            swapped_in_tokens=scheduler.swap.num_restored * scheduler.limits.block_size if scheduler.swap else 0,
        )

    def _launch(self, step: list[Work]) -> _Flight:
        backend = self.verifier.runner.backend
        if starting := [reply for work in step if not (reply := self._replies[work.sequence]).has_started]:
            for reply in starting:
                reply.has_started = True
            self.on_start({reply.request.id for reply in starting})
        drafted = self.controller.draft(step)
        verifying = backend.stopwatch()
        verification = self.verifier.start(step)
        verifying.stop()
        return _Flight(step, drafted, verification, verifying)

    def _run_ahead(self, current: _Flight) -> None:
        step = [work for work in current.step if work.sequence in self._replies]
        if not all(work.is_foreseeable for work in step):
            return
        with self.scheduler.presuming(step, current.verification.promises):
            # A preemption would take the blocks that the running step is about to publish.
            if not self.scheduler.would_preempt and (following := self.scheduler.schedule(may_preempt=False)):
                self._ahead = self._launch(following)

    def _land(self, flight: _Flight) -> list[Update]:
        verdicts = [v for v in self.verifier.finish(flight.verification) if v.work.sequence in self._replies]
        self.verifier.keep_accepted(verdicts)
        updates = {verdict.work.sequence: update for verdict in verdicts if (update := self._commit(verdict))}
        # Before anything retires: a drafter records what it has left in a sequence's blocks.
        accepted = Counter(row.drafter for verdict in verdicts for row in verdict.accepted)
        seconds, plain_seconds = self.controller.observe(flight.drafted, accepted, flight.verifying.seconds())
        self._stats.decode_seconds += seconds
        self._stats.plain_decode_seconds += plain_seconds
        for sequence, update in updates.items():
            if update.finish_reason:
                self._retire(sequence)
        self.controller.after_step()
        self._stats.steps += 1
        return list(updates.values())

    def _commit(self, verdict: Verdict) -> Update | None:
        work, sequence, stats = verdict.work, verdict.work.sequence, self._stats
        stats.rows += work.count + len(work.draft)
        is_mid_prompt = work.end < sequence.num_needed
        if sequence.prompt_scores is not None:
            sequence.prompt_scores.extend(verdict.prompt_scores)
        reply = self._replies[sequence]
        if sequence.num_generated == 0 and reply.index == 0:
            self._count_prefill(reply, work.end if is_mid_prompt else sequence.prompt_length)
        if is_mid_prompt:
            self.scheduler.advance(work)
            return None

        update = reply.commit(verdict.tokens, verdict.scores, verdict.ends_in_nan)
        accepted = max(0, len(update.tokens) - 1)
        self.scheduler.advance(work, accepted)
        stats.generated_tokens += len(update.tokens)
        if work.draft:
            stats.count_draft(work.draft, verdict.accepted[:accepted])
        return update

    def _count_prefill(self, reply: OutputProcessor, end: int) -> None:
        """Chunk by chunk, so that a long prompt shows while it runs. What a preemption repeats is counted once."""
        if reply.num_counted == 0:
            self._stats.cached_prompt_tokens += reply.sequence.num_cached or 0
        self._stats.prompt_tokens += max(0, end - reply.num_counted)
        reply.num_counted = max(end, reply.num_counted)

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.controller.retire(sequence)
        del self._replies[sequence]
        if not self._replies:
            self._ahead = None
