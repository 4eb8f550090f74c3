"""Log output for the command line and the engine process. As a library, specserve configures none."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from typing import Any

LOGGERS = ("specserve", "specserve_eval", "specserve_kernels")


def with_fields(**fields: Any) -> dict[str, Any]:
    """The `extra` of a record that has fields beside its message."""
    return {"fields": {name: value for name, value in fields.items() if value is not None}}


class _TextFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        fields = "".join(f" {name}={json.dumps(value)}" for name, value in getattr(record, "fields", {}).items())
        return f"{self.formatTime(record, '%H:%M:%S')} {record.levelname} {record.message}{fields}"


class _JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        time = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        line = {"time": time, "level": record.levelname, "message": record.getMessage()}
        trace = {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        return json.dumps(line | getattr(record, "fields", {}) | trace)


def log_to_stderr(style: str = "text", *others: str) -> None:
    """`others` are the loggers of libraries, which should read the same."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter() if style == "json" else _TextFormatter())
    for name in (*LOGGERS, *others):
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False


def current_format() -> str | None:
    """For a child process to log alike. None if the log is left to the user's program."""
    kinds = {type(handler.formatter) for handler in logging.getLogger(LOGGERS[0]).handlers}
    return "json" if _JsonFormatter in kinds else "text" if _TextFormatter in kinds else None


@contextmanager
def without_start_up_log() -> Iterator[None]:
    """For an engine that is only a step of other work. Warnings still show."""
    loggers = [logging.getLogger(f"specserve.{name}") for name in ("engine", "models", "startup")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
