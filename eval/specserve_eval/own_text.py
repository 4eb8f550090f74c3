"""The user's own text for a KL guard, such as recorded traffic. It is read once, when the plan is made."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from specserve.chat.transcripts import transcribe, transcribe_traffic
from specserve.errors import GateError
from specserve.files.samples import Sample, SourceKind, read_samples, read_traffic, source_kind
from specserve.models.checkpoint import Checkpoint
from specserve.server.settings import ChatSettings
from specserve.tokenizer.tokenizer import Tokenizer
from specserve_eval.fingerprint import digest
from specserve_eval.settings import FEWEST_GUARD_SAMPLES

SCORED_TOKENS = 512  # of each sample
_MOST_READ = 10_000  # a data set may have no end


class Excerpt(NamedTuple):
    prompt: tuple[int, ...]
    scored: tuple[int, ...]  # if it is empty, the baseline has to answer the prompt


@dataclass(frozen=True)
class OwnText:
    source: str
    excerpts: list[Excerpt]

    @classmethod
    def read(
        cls, source: str, count: int, checkpoint: Checkpoint, context: int, chat: ChatSettings | None = None
    ) -> Self:
        distinct: dict[Excerpt, None] = {}  # a repeat is no more evidence, and would narrow the interval
        for parts in _prompts_and_replies(source, checkpoint.tokenizer, chat or ChatSettings()):
            prompt, reply = ([token for token in part if token < checkpoint.num_tokens] for part in parts)
            if not prompt:  # nothing predicts a first token
                prompt, reply = reply[:1], reply[1:]
            scored = reply[: min(SCORED_TOKENS, context // 2)]
            room = context - len(scored) if scored else context // 2
            if prompt:
                distinct[Excerpt(tuple(prompt[-room:]), tuple(scored))] = None
            if len(distinct) == count:
                break
        if len(distinct) < FEWEST_GUARD_SAMPLES:
            raise GateError(
                f"guard_text needs at least {FEWEST_GUARD_SAMPLES} different texts, and {source} has {len(distinct)}"
            )
        return cls(source, sorted(distinct))

    @property
    def guard_name(self) -> str:
        return f"KL on {Path(self.source).expanduser().absolute().name}"

    def describe(self) -> dict[str, Any]:
        """By its content alone, so a copy of the source gives the same plan, and a changed source another."""
        return {"samples": len(self.excerpts), "sha256": digest(self.excerpts)}


def _prompts_and_replies(
    source: str, tokenizer: Tokenizer, chat: ChatSettings
) -> Iterator[tuple[list[int], list[int]]]:
    """In a random order that depends only on the data."""

    def with_defaults(sample: Sample) -> Sample:
        variables = chat.default_chat_template_kwargs | (sample.chat_template_kwargs or {})
        return replace(sample, chat_template_kwargs=variables)

    if source_kind(source) is SourceKind.TRAFFIC:
        # Calibration reads from the front, and a variant is closest to its baseline on the text that it was fitted to.
        recorded = map(with_defaults, read_traffic(source, backwards=True))
        yield from transcribe_traffic(recorded, tokenizer, chat.tool_call_parser)
        return
    samples = islice(read_samples(source), _MOST_READ)
    for sample in sorted(samples, key=lambda sample: digest(repr((sample.messages, sample.text)))):
        prompt, reply = transcribe(with_defaults(sample), tokenizer, chat.tool_call_parser)
        is_only_text = not (sample.messages or reply)
        yield ([], prompt) if is_only_text else (prompt, reply)
