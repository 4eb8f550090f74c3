"""Log output for the command line and the engine process. As a library, specserve configures none."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager

LOGGERS = ("specserve", "specserve_eval")


def log_to_stderr() -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    for name in LOGGERS:
        logger = logging.getLogger(name)
        logger.handlers = [handler]
        logger.setLevel(logging.INFO)
        logger.propagate = False


@contextmanager
def without_start_up_log() -> Iterator[None]:
    """For an engine that is only a step of other work. Warnings still show."""
    loggers = [logging.getLogger(f"specserve.{name}") for name in ("engine", "models")]
    levels = [logger.level for logger in loggers]
    for logger in loggers:
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)
