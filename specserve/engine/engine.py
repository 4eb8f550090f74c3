"""The engine's step. Everything that a step does lives behind one of its four calls."""

import time
from dataclasses import replace

from specserve.engine.messages import EngineInfo, Request, Stats, Update
from specserve.engine.reply import Reply
from specserve.engine.verifier import Verdict, Verifier
from specserve.models.tokenizer import Tokenizer
from specserve.scheduling.scheduler import Scheduler
from specserve.scheduling.sequence import Sequence
from specserve.speculation.controller import Controller
from specserve_kernels.sampling import TokenScore


class Engine:
    """Not thread-safe. Requests come and go between steps, so no result can meet a sequence that has moved on."""

    def __init__(
        self, info: EngineInfo, tokenizer: Tokenizer, scheduler: Scheduler, controller: Controller, verifier: Verifier
    ) -> None:
        self.info, self.tokenizer, self.scheduler = info, tokenizer, scheduler
        self.controller, self.verifier = controller, verifier
        self._replies: dict[Sequence, Reply] = {}
        self._stats = Stats.empty(info.max_draft_tokens)

    @property
    def is_idle(self) -> bool:
        return not self._replies

    def add(self, request: Request) -> None:
        unscored: list[TokenScore | None] = [None] * request.scored_from
        prompt_scores = None if request.params.prompt_logprobs is None else unscored
        for index in range(request.params.n):
            reply = Reply(request, index, self.info, self.tokenizer, prompt_scores)
            self._replies[reply.sequence] = reply
            self.scheduler.add(reply.sequence)

    def cancel(self, request_ids: set[str]) -> None:
        for sequence in [sequence for sequence, reply in self._replies.items() if reply.request.id in request_ids]:
            self._retire(sequence)

    def step(self) -> list[Update]:
        step = self.scheduler.schedule()
        for work in step:
            self._replies[work.sequence].mark_scheduled()
        started = time.perf_counter()
        self.controller.draft(step)
        drafted = time.perf_counter()
        verdicts = self.verifier.verify(step)
        verified = time.perf_counter()
        updates = {verdict.work.sequence: update for verdict in verdicts if (update := self._commit(verdict))}

        # Before anything retires: a drafter records what it has left in a sequence's blocks.
        committed = sum(len(update.tokens) for update in updates.values())
        self.controller.observe(committed, drafted - started, verified - drafted)
        for sequence, update in updates.items():
            if update.finish_reason:
                self._retire(sequence)
        self._stats.steps += 1
        return list(updates.values())

    def stats(self) -> Stats:
        scheduler = self.scheduler
        return replace(
            self._stats,
            drafted_by_position=list(self._stats.drafted_by_position),
            accepted_by_position=list(self._stats.accepted_by_position),
            preemptions=scheduler.num_preemptions,
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            kv_usage=1 - scheduler.pool.num_available / scheduler.pool.num_blocks,
        )

    def _commit(self, verdict: Verdict) -> Update | None:
        work, sequence, stats = verdict.work, verdict.work.sequence, self._stats
        stats.rows += work.count + len(work.draft)
        is_mid_prompt = work.end < sequence.num_needed
        if sequence.prompt_scores is not None:
            sequence.prompt_scores += verdict.prompt_scores
        if is_mid_prompt:
            self.scheduler.advance(sequence, work.end)
            return None

        reply = self._replies[sequence]
        if sequence.num_generated == 0 and reply.index == 0:
            stats.prompt_tokens += sequence.prompt_length
            stats.cached_prompt_tokens += sequence.num_cached or 0
        update = reply.commit(verdict.tokens, verdict.scores)
        accepted = max(0, len(update.tokens) - 1)
        self.scheduler.advance(sequence, work.end + accepted)
        stats.generated_tokens += len(update.tokens)
        if work.draft:
            stats.count_draft(len(work.draft), accepted)
        return update

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        del self._replies[sequence]
