"""The prompts that the target answers: the user's, or ones that it writes itself."""

import logging
import random
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import takewhile
from typing import NamedTuple, Self

import torch

from specserve import sample_text
from specserve.chat.transcripts import transcribe, transcribe_traffic
from specserve.errors import ConfigError
from specserve.files.samples import Sample, SourceKind, read_samples, source_kind
from specserve.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

MAX_PROMPTS, MAX_PROMPT_TOKENS = 200_000, 32_000_000  # that are read
HELD_OUT_PROMPTS = 48
_FEW_PROMPTS = 100
_MOST_CHARACTERS = 1 << 20  # of a plain text; more are not even tokenized
# A prompt is first answered greedily. Later answers must differ, or they would teach nothing new.
_LATER_TEMPERATURE = 0.7
_LATER_ANSWERS_TOGETHER = 3  # which share the prefill
_PLACEHOLDER = "REQUEST0GOES0HERE"
_UNGUIDED_SHARE = 0.3


class Prompt(NamedTuple):
    tokens: list[int]
    temperature: float = 0.0
    # If the model is to write the request first: its opening words, which `tokens` end with.
    opening: str | None = None


class Prompts(ABC):
    """An endless sequence, which a number is enough to resume."""

    @abstractmethod
    def held_out(self) -> list[Prompt]: ...

    @abstractmethod
    def for_training(self, number: int) -> Prompt: ...

    def completed(self, prompt: Prompt, written: str) -> Prompt:
        """The prompt that the model has made of an opening."""
        raise NotImplementedError


class GivenPrompts(Prompts):
    def __init__(self, prompts: list[Prompt]) -> None:
        self.all, self._num_held_out = prompts, min(HELD_OUT_PROMPTS, max(1, len(prompts) // 10))

    @classmethod
    def read(cls, source: str, checkpoint: Checkpoint, max_length: int, seed: int, seconds: float) -> Self:
        """A data set may have no end, so reading stops after so many seconds."""
        deadline, distinct, total = time.monotonic() + seconds, dict[tuple[int, ...], Prompt](), 0
        for tokens, temperature in _tokenized(source, checkpoint):
            if tokens := _shortened([token for token in tokens if token < checkpoint.num_tokens], max_length):
                distinct.setdefault(tuple(tokens), Prompt(tokens, temperature or 0.0))
            total += len(tokens)
            is_late = len(distinct) >= _FEW_PROMPTS and time.monotonic() > deadline
            if len(distinct) == MAX_PROMPTS or total >= MAX_PROMPT_TOKENS or is_late:
                logger.info("Using the first %d prompts of %s", len(distinct), source)
                break
        if len(distinct) < 2:
            raise ConfigError(f"{source} must have at least two different prompts, since one is held out")
        if len(distinct) < _FEW_PROMPTS:
            logger.warning("%s has only %d different prompts; a thousand or more teach far more", source, len(distinct))
        return cls(random.Random(seed).sample([*distinct.values()], len(distinct)))

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, torch.Tensor]) -> Self:
        tokens = (part.tolist() for part in tensors["tokens"].split(tensors["lengths"].tolist()))
        return cls([*map(Prompt, tokens, tensors["temperatures"].tolist())])

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            "tokens": torch.tensor([token for prompt in self.all for token in prompt.tokens], dtype=torch.int32),
            "lengths": torch.tensor([len(prompt.tokens) for prompt in self.all]),
            "temperatures": torch.tensor([prompt.temperature for prompt in self.all], dtype=torch.float64),
        }

    def held_out(self) -> list[Prompt]:
        return self.all[: self._num_held_out]

    def for_training(self, number: int) -> Prompt:
        count = len(self.all) - self._num_held_out
        if number < count:
            return self.all[self._num_held_out + number]
        prompt = self.all[self._num_held_out + (number - count) // _LATER_ANSWERS_TOGETHER % count]
        return prompt._replace(temperature=max(prompt.temperature, _LATER_TEMPERATURE))


class OwnPrompts(Prompts):
    """A chat model that is given the start of a user's turn goes on to write a request. Opening words vary its kind."""

    def __init__(self, checkpoint: Checkpoint, max_length: int, seed: int) -> None:
        self._checkpoint, self._max_length, self._seed = checkpoint, max_length, seed
        self._is_chat = checkpoint.tokenizer.has_chat_template
        texts = sample_text.read()
        self._examples = texts.requests if self._is_chat else texts.openings
        self._before = self._render(_PLACEHOLDER).partition(_PLACEHOLDER)[0]

    def held_out(self) -> list[Prompt]:
        return [self._opening(-1 - number, 0.0) for number in range(HELD_OUT_PROMPTS)]

    def for_training(self, number: int) -> Prompt:
        return self._opening(number, _LATER_TEMPERATURE if number % 2 else 0.0)

    def completed(self, prompt: Prompt, written: str) -> Prompt:
        return Prompt(self._encode(self._render(f"{prompt.opening}{written}".strip() or "Hello")), prompt.temperature)

    def _opening(self, number: int, temperature: float) -> Prompt:
        choices = random.Random(f"{self._seed} {number}")
        is_guided = not self._before or choices.random() > _UNGUIDED_SHARE
        words = " ".join(choices.choice(self._examples).split()[: choices.choice((1, 1, 2, 3))]) if is_guided else ""
        return Prompt(self._encode(self._before + words), temperature, words)

    def _render(self, request: str) -> str:
        if not self._is_chat:
            return request
        messages = [{"role": "user", "content": request}]
        return self._checkpoint.tokenizer.render_chat_repeatably(messages, add_generation_prompt=True)

    def _encode(self, text: str) -> list[int]:
        tokens = self._checkpoint.tokenizer.encode(text, add_special_tokens=not self._is_chat)
        return _shortened([token for token in tokens if token < self._checkpoint.num_tokens], self._max_length)


def _tokenized(source: str, checkpoint: Checkpoint) -> Iterator[tuple[list[int], float | None]]:
    tokenizer, latest = checkpoint.tokenizer, list[Sample]()

    def asked() -> Iterator[Sample]:
        for sample in _without_answers(read_samples(source), tokenizer.has_chat_template):
            latest[:] = [sample]
            yield sample

    if source_kind(source) == SourceKind.TRAFFIC:
        transcripts = transcribe_traffic(asked(), tokenizer)
    else:
        transcripts = (transcribe(sample, tokenizer) for sample in asked())
    return ((transcript.prompt, latest[0].temperature) for transcript in transcripts)


def _without_answers(samples: Iterable[Sample], is_chat_model: bool) -> Iterator[Sample]:
    """The target answers each again: the drafter is to guess its words, and nobody else's."""
    for sample in samples:
        if sample.messages:
            num_answers = len([*takewhile(lambda message: message["role"] == "assistant", reversed(sample.messages))])
            if messages := sample.messages[: len(sample.messages) - num_answers]:
                yield replace(sample, messages=messages)
        elif prompt := sample.prompt[:_MOST_CHARACTERS]:
            is_request = is_chat_model and not sample.is_raw_prompt
            messages = [{"role": "user", "content": prompt}] if is_request else []
            yield replace(sample, messages=messages or None, prompt=prompt, completion=None)


def _shortened(tokens: list[int], max_length: int) -> list[int]:
    """Its start says what the model is to be, and its end what it is to answer."""
    kept = max_length // 4
    return tokens if len(tokens) <= max_length else tokens[:kept] + tokens[kept - max_length :]
