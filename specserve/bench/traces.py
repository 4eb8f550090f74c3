"""Reads the times and lengths of recorded traffic, and scales them to a smaller machine."""

import random
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

from specserve.config.checks import integer, number
from specserve.errors import ConfigError
from specserve.files.records import JSON_SUFFIXES, read_records
from specserve.files.tables import read_table

_AZURE = ("timestamp", "contexttokens", "generatedtokens")
_MOONCAKE = ("timestamp", "input_length", "output_length")
_MOONCAKE_BLOCK = 512
_TOKENS = range(64, 256)  # ordinary ones in any vocabulary


@dataclass(frozen=True)
class Arrival:
    seconds: float
    prompt_tokens: int
    output_tokens: int
    label: str = ""
    priority: int = 0
    blocks: tuple[int, ...] = ()  # equal ids stand for equal parts of prompts
    block_size: int = _MOONCAKE_BLOCK

    @property
    def kind(self) -> str:
        return self.label or ("high priority" if self.priority < 0 else "low priority" if self.priority else "normal")

    def prompt(self, seed: int) -> list[int]:
        """Traces hold no text, so the tokens are random."""
        blocks = self.blocks[: -(-self.prompt_tokens // self.block_size)]
        tokens = [t for block in blocks for t in random.Random(f"block {block}").choices(_TOKENS, k=self.block_size)]
        tokens += random.Random(seed).choices(_TOKENS, k=self.prompt_tokens - len(tokens))
        return tokens[: self.prompt_tokens]


def read_trace(path: Path) -> list[Arrival]:
    """Azure's CSV or Mooncake's JSON Lines, in order of time, from 0."""
    if path.suffix.lower() in JSON_SUFFIXES:
        arrivals = [_arrival(row, place, _MOONCAKE, 1000) for place, row in read_records(path)]
    else:
        rows = read_table(path, set(_AZURE).issubset, "TIMESTAMP, ContextTokens and GeneratedTokens")
        arrivals = [_arrival(row, place, _AZURE, 1) for place, row in rows]
    if not arrivals:
        raise ConfigError(f"{path} has no requests")
    arrivals.sort(key=lambda arrival: arrival.seconds)
    return [replace(arrival, seconds=arrival.seconds - arrivals[0].seconds) for arrival in arrivals]


def _arrival(row: Any, place: str, names: tuple[str, str, str], ticks_a_second: int) -> Arrival:
    if not isinstance(row, dict) or not isinstance(blocks := row.get("hash_ids") or [], list):
        raise ConfigError(f"{place} must be an object with {', '.join(names)}, and a list as hash_ids")
    prompt, output = (_integer(f"{name} in {place}", row.get(name), 0, 2**24) for name in names[1:])
    return Arrival(
        _time(row.get("timestamp"), place) / ticks_a_second,
        max(1, prompt),
        max(1, output),
        label=str(row.get("label") or ""),
        priority=_integer(f"priority in {place}", row.get("priority") or 0, -(2**31), 2**31),
        blocks=tuple(_integer(f"hash_ids in {place}", block, 0, 2**64) for block in blocks),
    )


def _integer(name: str, value: Any, low: int, high: int) -> int:
    """Spreadsheets and pandas write whole numbers as 6755.0 or 1.374E+03."""
    if isinstance(value, str | float):
        with suppress(ArithmeticError):
            exact = Decimal(value)
            if low <= exact <= high and exact == int(exact):
                return int(exact)
    return integer(name, value, low, high)


def _time(value: Any, place: str) -> float:
    with suppress(TypeError, ValueError):
        if ":" in value:
            moment = datetime.fromisoformat(value)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return number(f"timestamp in {place}, unless it reads like 2024-01-31 18:15:46,", value, 0, 1e15)


def scale(
    trace: list[Arrival], lengths: float, rate: float | None, duration: float | None, high_priority: float
) -> list[Arrival]:
    """With `rate`, time is stretched evenly, so bursts stay bursts."""
    stretch = 1.0
    if rate:
        count = max(1, round(rate * duration)) if duration else len(trace)
        if count > len(trace):
            raise ConfigError(f"that rate and duration take {count} requests, and the trace has {len(trace)}")
        trace = trace[:count]
        stretch = (count - 1) / rate / (trace[-1].seconds or 1)
    elif duration:
        trace = [arrival for arrival in trace if arrival.seconds < duration]
    chance = random.Random(0).random
    return [
        replace(
            arrival,
            seconds=arrival.seconds * stretch,
            prompt_tokens=max(1, round(arrival.prompt_tokens * lengths)),
            output_tokens=max(1, round(arrival.output_tokens * lengths)),
            block_size=max(1, round(arrival.block_size * lengths)),
            priority=-1 if chance() < high_priority else arrival.priority,
        )
        for arrival in trace
    ]
