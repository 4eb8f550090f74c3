"""Turns a user's file, data set or recorded traffic into windows of calibration tokens."""

import logging
from collections.abc import Iterable

import torch

from specserve.chat.transcripts import transcribe_traffic
from specserve.errors import ConfigError, RequestError
from specserve.files.samples import Sample, SourceKind, read_samples, source_kind
from specserve.models.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

# No tokenizer packs more into a token on average. Text past that is not even tokenized.
_CHARACTERS_PER_TOKEN = 32


def read_calibration(
    source: str, checkpoint: Checkpoint, num_samples: int, seq_len: int, spare_samples: int = 0
) -> torch.Tensor:
    """`spare_samples` further windows follow, as far as the source has them."""
    samples: Iterable[Sample] = read_samples(source)
    kind = source_kind(source)
    if kind is SourceKind.TRAFFIC:
        # Only the end of each, or a long system prompt that they all share would be most of the text.
        ends = ((prompt + reply)[-seq_len:] for prompt, reply in transcribe_traffic(samples, checkpoint.tokenizer))
        return cut_windows(ends, checkpoint, num_samples, seq_len, source, spare_samples)
    if kind is SourceKind.LINES:
        samples = [Sample(source, prompt="\n".join(sample.prompt for sample in samples))]
    most_characters = _CHARACTERS_PER_TOKEN * (num_samples + spare_samples) * seq_len
    documents = (_tokens(sample, checkpoint, most_characters) for sample in samples)
    return cut_windows(documents, checkpoint, num_samples, seq_len, source, spare_samples)


def cut_windows(
    documents: Iterable[list[int]], checkpoint: Checkpoint, num_samples: int, seq_len: int, source: str, spare: int = 0
) -> torch.Tensor:
    """The documents end to end, cut into [at most num_samples + spare, seq_len]. Reads no more than that takes."""
    tokens: list[int] = []
    for document in documents:
        tokens += [token for token in document if token < checkpoint.num_tokens]
        if len(tokens) >= (num_samples + spare) * seq_len:
            break
    if len(tokens) < 2:
        raise ConfigError(f"{source} has no text to calibrate on")
    length = min(seq_len, len(tokens))
    windows = min(num_samples + spare, len(tokens) // length)
    if windows * length < num_samples * seq_len:
        logger.warning("%s gives only %d of the %d calibration tokens", source, windows * length, num_samples * seq_len)
    return torch.tensor(tokens[: windows * length]).view(windows, length)


def _tokens(sample: Sample, checkpoint: Checkpoint, most_characters: int) -> list[int]:
    tokenizer = checkpoint.tokenizer
    try:
        text = tokenizer.render_chat_repeatably(sample.messages) if sample.messages else sample.text
    except RequestError as error:
        raise ConfigError(f"{sample.place}: {error}") from error
    if not text.strip():
        return []
    try:
        text = text[:most_characters]
        if sample.messages:
            return tokenizer.encode(text, add_special_tokens=False)
        return tokenizer.encode_with_one_bos(text)
    except TypeError as error:
        raise ConfigError(f"{sample.place} is not valid Unicode") from error
