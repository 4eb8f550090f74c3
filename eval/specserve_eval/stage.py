"""Holds one model in memory at a time, so that a baseline and its variants need not fit together."""

import gc
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.markup import escape
from rich.progress import MofNCompleteColumn, Progress

from specserve.config.engine import EngineConfig
from specserve.process.logs import without_start_up_log
from specserve.server.settings import ChatSettings
from specserve.startup.start import start_engine
from specserve_eval.lm import SpecserveLM

# A model stays for this many times as long as it took to load, which bounds both swapping and work done in vain.
_STAY = 10


class Stage:
    def __init__(self, show_progress: bool, chat: ChatSettings | None = None) -> None:
        """All models get the same chat settings, or their prompts would differ."""
        self._show_progress, self.chat = show_progress, chat or ChatSettings()
        self._config: EngineConfig | None = None
        self._model: SpecserveLM | None = None
        self._stay_until = 0.0

    def load(self, config: EngineConfig) -> SpecserveLM:
        """The model lasts until the next is loaded. Callers keep no reference, or both would be in memory."""
        if self._model is None or config is not self._config:
            self.clear()
            started = time.monotonic()
            with without_start_up_log():
                self._model = SpecserveLM(start_engine(config), use_tqdm=False, **vars(self.chat))
            self._config = config
            self._stay_until = time.monotonic() + _STAY * (time.monotonic() - started)
        return self._model

    def should_stay(self, config: EngineConfig) -> bool:
        return config is self._config and time.monotonic() < self._stay_until

    def clear(self) -> None:
        if self._model is not None:
            self._model = self._config = None
            gc.collect()

    @contextmanager
    def progress(self, description: str, done: float, total: int) -> Iterator[Callable[[float], None]]:
        """A bar, and the function that advances it."""
        columns = (*Progress.get_default_columns(), MofNCompleteColumn())
        console = Console(stderr=True)
        is_hidden = not (self._show_progress and console.is_terminal)
        with Progress(*columns, console=console, transient=True, disable=is_hidden, speed_estimate_period=600) as bar:
            task = bar.add_task(escape(description), total=total)
            bar.reset(task, completed=int(done))
            yield lambda amount: bar.advance(task, amount)
