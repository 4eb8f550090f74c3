"""Reads CSV as spreadsheets save it."""

import csv
import io
from collections.abc import Callable, Iterator
from pathlib import Path

from specserve.errors import ConfigError
from specserve.files.records import read_text

_DELIMITERS = ",;\t|"
_LINES_BEFORE_HEADER = 20


class NoHeaderError(ConfigError):
    pass


def read_table(path: Path, is_header: Callable[[list[str]], bool], wanted: str) -> list[tuple[str, dict[str, str]]]:
    """The rows that are not empty, each after the words that locate it, by column name in lower case.

    The header decides the delimiter, and may have a title above it. `wanted` describes it for an error.
    """
    lines = io.StringIO(read_text(path)).readlines()
    for number, line in enumerate(lines[: _LINES_BEFORE_HEADER + 1], 1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line[: csv.field_size_limit()]], delimiter=delimiter, skipinitialspace=True))
            names = [cell.strip().lower() for cell in cells]
            if is_header(names):
                while not names[-1]:
                    names.pop()
                if repeated := [name for name in names if name and names.count(name) > 1]:
                    raise ConfigError(f"{path}, line {number} has two columns named {repeated[0]}")
                return list(_rows(path, lines, number, delimiter, names))
    raise NoHeaderError(f"{path} has no header row with {wanted}")


def _rows(
    path: Path, lines: list[str], header_line: int, delimiter: str, names: list[str]
) -> Iterator[tuple[str, dict[str, str]]]:
    reader = csv.reader(lines[header_line:], delimiter=delimiter, skipinitialspace=True, strict=True)
    place = f"{path}, line {header_line + 1}"
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise ConfigError(f"{place} has more cells than the header; put text with {delimiter!r} in quotes")
            if (
                any(cells) and [cell.lower() for cell in cells[: len(names)]] != names
            ):  # files joined end to end repeat it
                yield place, dict(zip(names, cells, strict=False))
            place = f"{path}, line {header_line + reader.line_num + 1}"
    except csv.Error as error:
        raise ConfigError(f"{place} is not valid CSV: {error}") from error
