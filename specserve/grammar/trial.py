"""Tries each new grammar in a process of its own, since a bad one can take long to compile, or crash the library."""

import contextlib
import hashlib
import signal
import threading
import weakref
from collections.abc import Callable, Sequence

from specserve.errors import RequestError
from specserve.grammar.compiler import Compiler, error_of
from specserve.grammar.vocabulary import Vocabulary
from specserve.process.abandonment import Abandoned, stop_if_abandoned
from specserve.process.children import Child, connection_to_parent

SECONDS = 5
_REMEMBERED = 4096
_SECONDS_BETWEEN_CHECKS = 0.25  # so a quick trial never costs the next client a new process


def _digest(grammars: Sequence[str]) -> bytes:
    return hashlib.sha256(grammars[0].encode()).digest()


class Trials:
    """Each method takes a grammar, and after it any looser ones that may stand in for it."""

    def __init__(self, vocabulary: Callable[[], Vocabulary]) -> None:
        self._vocabulary, self._lock = vocabulary, threading.Lock()
        self._child: Child | None = None
        self._first_to_pass: dict[bytes, int] = {}

    def chosen(self, grammars: Sequence[str]) -> str | None:
        """What `choose` returns, if that needs no trial."""
        place = self._first_to_pass.get(_digest(grammars))
        return grammars[place] if place is not None and place < len(grammars) else None

    def choose(self, grammars: Sequence[str], param: str) -> str:
        """The first that compiles."""
        with self._lock:
            if known := self.chosen(grammars):
                return known
            if len(self._first_to_pass) == _REMEMBERED:
                self._first_to_pass.clear()
            for place, grammar in enumerate(grammars):
                if not (fault := self._try(grammar)):
                    self._first_to_pass[_digest(grammars)] = place
                    return grammar
            raise RequestError(f"{param} cannot be compiled: {fault}", param)

    def _try(self, grammar: str) -> str:
        if self._child is None or self._child.process.poll() is not None:
            self._child = Child(__name__, (self._vocabulary(), SECONDS))
            self._stop = weakref.finalize(self, self._child.kill)
        try:
            self._child.connection.send(grammar)
            while not self._child.connection.poll(_SECONDS_BETWEEN_CHECKS):
                stop_if_abandoned()
            return str(self._child.connection.recv())
        except Abandoned:
            self._stop()
            self._child = None
            raise
        except (EOFError, OSError):
            is_slow = self._child.process.wait() == -signal.SIGALRM
            self._stop()
            return f"it takes more than {SECONDS} seconds" if is_slow else "it is too complex"


def main() -> None:
    connection = connection_to_parent()
    with contextlib.suppress(EOFError, OSError):
        vocabulary, seconds = connection.recv()
        compiler = Compiler(lambda: vocabulary)
        try:
            _, unusable = compiler.tokenizer, ""
        except ValueError as error:
            unusable = f"this model's tokenizer cannot follow a grammar: {error}"
        while True:
            grammar = connection.recv()
            signal.setitimer(signal.ITIMER_REAL, seconds)
            fault = unusable or error_of(compiler.matcher(grammar))
            signal.setitimer(signal.ITIMER_REAL, 0)
            connection.send(fault)


if __name__ == "__main__":
    main()
