"""The engine's step: schedule, draft, verify, commit."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from specserve.checkpoint.peft import LoraUpdate
from specserve.engine.lora_slots import LoraSlots
from specserve.engine.messages import EngineInfo, Request, Stats, Update
from specserve.engine.output_processor import OutputProcessor, OutputSettings
from specserve.grammar.compiler import Compiler
from specserve.runner.inputs import StepInputs, step_inputs
from specserve.runner.masks import pass_masks
from specserve.runner.output import RunnerOutput
from specserve.runner.target_runner import Handover, TargetRunner
from specserve.scheduler.output import BatchUpdate, SchedulerOutput
from specserve.scheduler.scheduler import Scheduler
from specserve.scheduler.score_table import PromptScores
from specserve.scheduler.sequence import Sequence
from specserve.speculation.model_drafter import ModelDrafter
from specserve.speculation.speculator import DraftRound, Speculator
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_kernels.ops import Stopwatch
from specserve_kernels.records import Records
from specserve_kernels.step_ops import Lookup


@dataclass(frozen=True)
class _Verifying:
    """A step whose forward pass has been launched."""

    step: SchedulerOutput
    inputs: StepInputs
    drafted: DraftRound
    stopwatch: Stopwatch
    wait_for_trees: Callable[[], list[Records]] | None  # if a grammar needs them


@dataclass(frozen=True)
class _InFlight:
    """A step that has been launched to its end, and not yet committed."""

    step: SchedulerOutput
    drafted: DraftRound
    stopwatch: Stopwatch
    wait: Callable[[], RunnerOutput]


class Engine:
    """Not thread-safe. A request that ends while a step of it is in flight leaves a result that nobody reads."""

    def __init__(
        self,
        info: EngineInfo,
        tokenizer: Tokenizer,
        scheduler: Scheduler,
        speculator: Speculator,
        runner: TargetRunner,
        overlaps: bool,
    ) -> None:
        self._overlaps = overlaps
        self.info, self.tokenizer = info, tokenizer
        self.scheduler, self.speculator, self.runner = scheduler, speculator, runner
        self.compiler = Compiler(
            partial(tokenizer.vocabulary, info.eos_tokens), partial(tokenizer.encode, add_special_tokens=False)
        )
        # Prompts point to these, where an int object for each of their tokens would take five times the memory.
        self._token_ids = list(range(info.num_tokens))
        lora = runner.model.decoder.lora
        self.loras = LoraSlots(lora.limits.slots if lora else 0)
        self._outputs: dict[Sequence, OutputProcessor] = {}
        self._stats = Stats(max_draft_tokens=info.max_draft_tokens)
        self._at_last_swap = Stats()  # the speculator counts drafts from there
        self.scheduled: SchedulerOutput | None = None
        self._has_scheduled = False
        self._in_flight: _InFlight | None = None
        self._device_seconds = 0.0  # of the current step, in which the host ran the target or waited for it

    @property
    def is_idle(self) -> bool:
        return not self._outputs

    @property
    def running_requests(self) -> set[str]:
        return {self._outputs[sequence].request.id for sequence in self.scheduler.running.all()}

    @property
    def running_rows(self) -> dict[str, int]:
        """The row of each running request in the persistent batch; of its last choice, if it has several."""
        return {self._outputs[one].request.id: one.row for one in self.scheduler.running.all() if one.row is not None}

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
                output = OutputProcessor(request, index, settings, prompt, None if tokens else prompt_scores)
                self.loras.apply(request.lora, output.sequence)
                output.resume(tokens)
                if sibling:
                    output.sequence.copy_block_hashes(sibling, self.info.limits.block_size)
                sibling = output.sequence
                self._outputs[output.sequence] = output
                self.scheduler.add(output.sequence)
                yield

    def load_lora(self, name: str, digest: str, updates: Mapping[str, LoraUpdate]) -> None:
        """It may take the slot of another adapter, so the engine must be idle."""
        assert self.is_idle
        self.runner.store_lora(self.loras.assign(name, digest), updates)

    def cancel(self, request_ids: set[str]) -> None:
        for sequence in [sequence for sequence, output in self._outputs.items() if output.request.id in request_ids]:
            self._retire(sequence)

    def reset_prefix_cache(self) -> None:
        """Empties the prefix cache, and what lookup has kept."""
        self.scheduler.kv_cache.reset_prefix_cache()
        self.speculator.forget()

    def schedule(self) -> set[str]:
        """Fixes the next step ahead of `step`, which must follow at once. Returns the requests that start in it."""
        self.scheduled = self.scheduler.schedule(is_overlapped=self._in_flight is not None)
        self._has_scheduled = True
        new_requests = self.scheduled.update.new_requests if self.scheduled else ()
        starting = set()
        for request in new_requests:
            output = self._outputs[self.scheduler.running.sequences[request.row]]
            if not output.has_started:
                output.has_started = True
                starting.add(output.request.id)
        return starting

    def step(self) -> list[Update]:
        """Runs one step. With overlap scheduling, it returns the updates of the step before."""
        stopwatch, drafting_before = Stopwatch(), self.speculator.host_seconds
        self._device_seconds = 0.0
        if not self._has_scheduled:
            self.schedule()
        step, previous = self.scheduled, self._in_flight
        self.scheduled = self._in_flight = None
        self._has_scheduled = False

        updates = self._run_overlapped(step, previous) if self._overlaps else self._run(step)

        seconds = stopwatch.lap()
        self._stats.busy_seconds += seconds
        drafting = self.speculator.host_seconds - drafting_before
        self.speculator.controller.note_host_time(max(0.0, seconds - drafting - self._device_seconds))
        return updates

    def drain(self) -> list[Update]:
        """Commits the step that is in flight, if there is one."""
        in_flight, self._in_flight = self._in_flight, None
        return self._commit(in_flight) if in_flight else []

    def detach_runners(self) -> Handover:
        """Frees the buffers and the drafter's KV of an engine that is drained. `attach_runners` must follow."""
        assert not (self._in_flight or self._has_scheduled)
        handover, self._at_last_swap = self.runner.hand_over(), self.stats()
        del self.runner
        self.speculator.model = None
        return handover

    def attach_runners(self, runner: TargetRunner, lookup: Lookup | None, model: ModelDrafter | None) -> None:
        """The requests go on where they were, with another drafter."""
        self.speculator.replace_model(runner.state, lookup, model)
        runner.resume()
        self.runner = runner

    def stats(self) -> Stats:
        scheduler, speculator, stats, earlier = self.scheduler, self.speculator, self._stats, self._at_last_swap
        if earlier.drafts + speculator.totals.num_drafts != stats.drafts:
            stats.drafts = earlier.drafts + speculator.totals.num_drafts
            stats.drafted = earlier.drafted + _by_name_and_depth(speculator.names, speculator.totals.num_verified)
            stats.accepted = earlier.accepted + _by_name_and_depth(speculator.names, speculator.totals.num_accepted)
        stats.preemptions, stats.swapped_in_tokens = scheduler.num_preemptions, scheduler.kv_cache.num_swapped_in_tokens
        stats.running, stats.waiting = len(scheduler.running), len(scheduler.waiting)
        stats.kv_usage, stats.kv_fill = scheduler.kv_usage()
        return stats.copy()

    def _run(self, step: SchedulerOutput | None) -> list[Update]:
        if not step:
            return []
        verifying = self._draft_and_verify(step)
        return self._commit(self._sample_and_accept(verifying))

    def _run_overlapped(self, step: SchedulerOutput | None, previous: _InFlight | None) -> list[Update]:
        """Launches this step, and commits the previous one while the device works."""
        if not step:
            return self._commit(previous) if previous else []
        verifying = self._draft_and_verify(step)
        if not verifying.wait_for_trees:
            self._in_flight = self._sample_and_accept(verifying)
            return self._commit(previous) if previous else []
        # A grammar's masks need the previous step's tokens. So that step is committed first, while the target runs.
        updates = self._commit(previous) if previous else []
        if not self.is_idle:  # otherwise it has ended the last request
            self._in_flight = self._sample_and_accept(verifying)
        return updates

    def _draft_and_verify(self, step: SchedulerOutput) -> _Verifying:
        runner, inputs = self.runner, step_inputs(step)
        runner.update(step.update)
        drafted = self.speculator.plan(step, inputs)
        runner.load(inputs)
        self.speculator.draft(step, drafted)
        if drafted.model:
            self.scheduler.note_draft_model(step, drafted.model.entries)

        stopwatch = runner.backend.stopwatch()
        runner.choose(inputs.num_drafting)
        wait_for_trees = runner.download_trees(inputs) if step.has_constraints else None
        runner.forward(inputs.num_tokens + inputs.max_draft_tokens, inputs.num_outputs + inputs.max_draft_tokens)
        return _Verifying(step, inputs, drafted, stopwatch, wait_for_trees)

    def _sample_and_accept(self, verifying: _Verifying) -> _InFlight:
        runner, step, inputs = self.runner, verifying.step, verifying.inputs
        masks = pass_masks(step, *verifying.wait_for_trees()) if verifying.wait_for_trees else None
        runner.sample(masks, inputs.wants_logprobs)
        runner.accept(inputs.max_draft_tokens)
        verifying.stopwatch.stop()
        return _InFlight(step, verifying.drafted, verifying.stopwatch, runner.download(inputs))

    def _commit(self, in_flight: _InFlight) -> list[Update]:
        step, stats, waiting = in_flight.step, self._stats, Stopwatch()
        output, verify_seconds = in_flight.wait(), in_flight.stopwatch.seconds()
        self._device_seconds += waiting.lap() if self.runner.backend.is_async else verify_seconds

        updates = self._process_outputs(step, output)
        gained = [len(update.tokens) if update else 0 for update in updates]
        num_new = np.array(gained, np.int64)
        self.scheduler.commit(step, output.results, num_new)
        seconds, plain_seconds = self.speculator.observe(step, in_flight.drafted, output, num_new, verify_seconds)
        stats.decode_seconds += seconds
        stats.plain_decode_seconds += plain_seconds
        stats.steps += 1
        stats.known_tokens += sum(output.results["num_known"].tolist())
        stats.generated_tokens += sum(gained)
        for sequence, update in zip(step.sequences, updates, strict=True):
            if update and update.finish_reason:
                self._retire(sequence)
        return [update for update in updates if update]

    def _process_outputs(self, step: SchedulerOutput, output: RunnerOutput) -> list[Update | None]:
        """For each entry, what its reply has gained."""
        processors, token_lists = [*map(self._outputs.get, step.sequences)], output.token_lists()
        needs_slow_path = np.logical_or(step.wants_logprobs, output.results["ends_in_nan"])
        needs_slow_path[step.num_decodes :] = True
        updates = [
            processor.commit(tokens) if processor and tokens and not is_slow else None
            for processor, tokens, is_slow in zip(processors, token_lists, needs_slow_path.tolist(), strict=True)
        ]
        for entry in needs_slow_path.nonzero()[0].tolist():
            if processor := processors[entry]:
                updates[entry] = self._process_entry(step, output, entry, processor, token_lists[entry])
        return updates

    def _process_entry(
        self, step: SchedulerOutput, output: RunnerOutput, entry: int, processor: OutputProcessor, tokens: list[int]
    ) -> Update | None:
        """One that is in its prefill, wants logprobs or has met a NaN."""
        sequence, result, vocab = processor.sequence, output.results[entry], self.info.num_tokens
        if not result["num_known"]:
            return None
        if entry >= step.num_decodes:
            start, end = int(step.positions[entry]), int(step.positions[entry] + step.num_tokens[entry])
            is_mid_prompt = end < min(len(sequence.tokens), step.max_computed[entry])
            if sequence.is_scoring and sequence.prompt_scores is not None:
                count = max(0, min(end, sequence.prompt_length - 1) - max(start, int(step.first_outputs[entry])))
                sequence.prompt_scores.extend(
                    output.prompt_scores(entry, count, min(sequence.rule.num_prompt_logprobs, vocab))
                )
            if sequence.num_generated == 0 and processor.index == 0:
                self._count_prefill(processor, end if is_mid_prompt else sequence.prompt_length)
            if is_mid_prompt:
                return None
        if len(sequence.tokens) == sequence.max_length:  # max_tokens is 0
            return processor.commit([])
        num_top = sequence.rule.num_logprobs
        scores = [] if num_top is None else output.sampled_scores(entry, min(num_top, vocab))
        return processor.commit(tokens, scores, bool(result["ends_in_nan"]))

    def _count_prefill(self, processor: OutputProcessor, end: int) -> None:
        """Chunk by chunk, so that a long prompt shows while it runs. What a preemption repeats is counted once."""
        if processor.num_counted == 0:
            self._stats.cached_prompt_tokens += processor.sequence.num_cached or 0
        self._stats.prompt_tokens += max(0, end - processor.num_counted)
        processor.num_counted = max(end, processor.num_counted)

    def _retire(self, sequence: Sequence) -> None:
        self.scheduler.remove(sequence)
        self.speculator.retire(sequence)
        del self._outputs[sequence]
        if self.is_idle:
            self._in_flight = None
            if ops := self.scheduler.kv_cache.take_ops():  # or what they free would be held until the next request
                self.runner.update(BatchUpdate(cache_ops=ops))


def _by_name_and_depth(names: list[str], counts: NDArray[np.int64]) -> Counter[tuple[str, int]]:
    totals = Counter[tuple[str, int]]()
    for drafter, depth in np.argwhere(counts).tolist():
        totals[names[drafter], depth] += int(counts[drafter, depth])
    return totals
