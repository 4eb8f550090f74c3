"""Lets the target answer prompts in the serving engine, and keeps its distributions and hidden states as it goes.

So each token is computed once, with the quantization and the kernels that will serve it.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
import torch

from specserve.config.engine import EngineConfig
from specserve.engine.input_processor import InputProcessor
from specserve.engine.messages import Update
from specserve.errors import TrainingError
from specserve.models.config import ModelConfig
from specserve.process.logs import without_start_up_log
from specserve.sampling_params import SamplingParams
from specserve.startup.start import start_engine
from specserve.training.prompts import Prompt, Prompts
from specserve.training.replies import Reply
from specserve_kernels.records import MAX_LOGPROBS

FEWEST_GENERATED = 2  # a reply's first token comes from the prefill, so only the second can be guessed
_MOST_EMPTY_REPLIES = 1000  # in a row
_MUTE = "the model ends every reply at once; check the prompts and the chat template"
_REQUEST_TOKENS = 96  # of a request that the model writes
# Warm enough to vary, and without the tail from which a small model takes nonsense.
_REQUEST_SAMPLING = SamplingParams(temperature=0.9, min_p=0.01)


class Lengths(NamedTuple):
    prompt: int
    reply: int
    concurrency: int

    @classmethod
    def of(cls, target: ModelConfig, on_gpu: bool) -> "Lengths":
        """On a CPU, many short replies teach more in the time than a few long ones."""
        prompt, reply, concurrency = (4096, 1024, 256) if on_gpu else (1024, 256, 48)
        reply = min(reply, target.rope.max_positions // 4)
        return cls(min(prompt, target.rope.max_positions - reply), reply, concurrency)


@dataclass
class _Running:
    prompt: Prompt
    seed: int
    row: int = 0
    text: str = ""
    tokens: list[int] = field(default_factory=list)
    tops: list[list[tuple[int, float]]] = field(default_factory=list)


class Generator:
    def __init__(self, config: EngineConfig, hidden_layers: Sequence[int], lengths: Lengths, prompts: Prompts) -> None:
        # A full batch is bound by arithmetic, so drafts would gain nothing.
        limits = replace(config, max_num_seqs=lengths.concurrency, max_model_len=lengths.prompt + lengths.reply)
        with without_start_up_log():
            self._engine = start_engine(replace(limits, spec_method="none"), hidden_layers=hidden_layers)
        self._input_processor = InputProcessor(self._engine.info, self._engine.tokenizer)
        self._lengths, self._prompts = lengths, prompts
        self._running: dict[str, _Running] = {}
        self._num_empty = 0
        self._bytes_per_token = 2 * len(hidden_layers) * self._engine.runner.model.model_config.hidden_size + 4

    @property
    def unfinished_bytes(self) -> int:
        """About what the running replies would take as they are."""
        replies = [one for one in self._running.values() if one.tops]
        num_generated = sum(len(one.tops) for one in replies)
        num_tokens = num_generated + sum(len(one.prompt.tokens) for one in replies)
        return num_tokens * self._bytes_per_token + num_generated * 6 * MAX_LOGPROBS

    def answer(self, seeded: Iterable[tuple[int, Prompt]], stops: Callable[[], bool]) -> Iterator[tuple[Prompt, Reply]]:
        """Yields replies as they end. Once it `stops`, it yields the others as far as they have come.

        It does not stop before one reply is long enough to learn from.
        """
        waiting, engine, running = iter(seeded), self._engine, self._running
        has_reply = False
        try:
            while not (has_reply and stops()):
                while len(running) < self._lengths.concurrency and (next_one := next(waiting, None)):
                    self._add(*next_one)
                if not running:
                    if not has_reply:
                        raise TrainingError(_MUTE)
                    return
                for update in self._step():
                    one = running[update.request_id]
                    has_reply |= len(one.tops) >= FEWEST_GENERATED
                    if update.finish_reason:
                        yield from self._finish(running.pop(update.request_id), update)
            rows = engine.running_rows
            for request, one in running.items():  # in an order that the seed fixes
                if request not in rows:
                    continue
                # After a preemption, it may not have got its hidden states back yet.
                if engine.scheduler.running.num_computed[one.row] >= len(one.prompt.tokens) + len(one.tokens) - 1:
                    yield from self._reply(one)
        finally:
            engine.cancel(set(running))
            running.clear()

    def _add(self, seed: int, prompt: Prompt) -> None:
        if prompt.opening is None:
            asked = SamplingParams(
                temperature=prompt.temperature, max_tokens=self._lengths.reply, logprobs=MAX_LOGPROBS
            )
        else:
            asked = replace(_REQUEST_SAMPLING, max_tokens=min(_REQUEST_TOKENS, self._lengths.reply))
        request = self._input_processor.request(prompt.tokens, replace(asked, seed=seed))
        self._running[request.id] = _Running(prompt, seed)
        self._engine.add(request)

    def _step(self) -> list[Update]:
        self._engine.schedule()
        for request, row in self._engine.running_rows.items():
            self._running[request].row = row
        updates = self._engine.step()
        for update in updates:
            one = self._running[update.request_id]
            one.text += update.text
            one.tokens += update.tokens
            one.tops += [score.top for score in update.scores]
        return updates

    def _finish(self, one: _Running, last: Update) -> Iterator[tuple[Prompt, Reply]]:
        if last.finish_reason == "error":
            raise TrainingError(f"the model cannot answer a prompt: {last.stop_reason}")
        if one.prompt.opening is not None:
            self._add(one.seed, self._prompts.completed(one.prompt, one.text))
            return
        self._num_empty = self._num_empty + 1 if len(one.tops) < FEWEST_GENERATED else 0
        if self._num_empty == _MOST_EMPTY_REPLIES:
            raise TrainingError(_MUTE)
        yield from self._reply(one)

    def _reply(self, one: _Running) -> Iterator[tuple[Prompt, Reply]]:
        if len(one.tops) >= FEWEST_GENERATED:
            tokens, tops = torch.tensor(one.prompt.tokens + one.tokens), torch.from_numpy(np.array(one.tops))
            hidden = self._hidden_states(one.row, len(tokens) - 1)
            yield one.prompt, Reply(tokens.int(), tops[..., 0].int(), tops[..., 1].half(), hidden)

    def _hidden_states(self, row: int, count: int) -> torch.Tensor:
        """A request that has just ended has given up its row and its blocks, but only the next step writes to them."""
        runner, block_size = self._engine.runner, self._engine.info.limits.block_size
        if not (cache := runner.model_runner.hidden_states):
            return torch.empty(count, 0, dtype=torch.bfloat16)
        positions = torch.arange(count, device=runner.backend.device)
        slots = runner.state.block_tables[0, row, positions // block_size] * block_size + positions % block_size
        return cache.rows.data[slots].to("cpu", torch.bfloat16)
