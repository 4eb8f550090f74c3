"""The user's own text for a KL guard, such as recorded traffic. It is read once, when the plan is made."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, Self

from specserve.chat.transcripts import transcribe, transcribe_traffic
from specserve.errors import GateError
from specserve.files.samples import SourceKind, read_samples, read_traffic, source_kind
from specserve.models.checkpoint import Checkpoint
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
    def read(cls, source: str, count: int, checkpoint: Checkpoint, context: int) -> Self:
        distinct: dict[Excerpt, None] = {}  # a repeat is no more evidence, and would narrow the interval
        for parts in _prompts_and_replies(source, checkpoint.tokenizer):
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


def _prompts_and_replies(source: str, tokenizer: Tokenizer) -> Iterator[tuple[list[int], list[int]]]:
    """In a random order that depends only on the data."""
    if source_kind(source) is SourceKind.TRAFFIC:
        # Calibration reads from the front, and a variant is closest to its baseline on the text that it was fitted to.
        yield from transcribe_traffic(read_traffic(source, backwards=True), tokenizer)
        return
    samples = islice(read_samples(source), _MOST_READ)
    for sample in sorted(samples, key=lambda sample: digest(repr((sample.messages, sample.text)))):
        prompt, reply = transcribe(sample, tokenizer)
        is_only_text = not (sample.messages or reply)
        yield ([], prompt) if is_only_text else (prompt, reply)
