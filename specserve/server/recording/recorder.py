"""Chooses the requests to record, and hands them to a thread that writes them. No request ever waits for it."""

import json
import logging
import queue
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from specserve.config.limits import size_text
from specserve.files.traffic import FORMAT_VERSION, MAX_REQUEST_BYTES, Json, RequestKey
from specserve.server.recording.reservoir import Reservoir
from specserve.server.settings import ServerConfig

logger = logging.getLogger(__name__)

MAX_UNWRITTEN = 64
_IDLE_SECONDS = 10  # between looks at a folder to which nothing is written
_SECONDS_TO_FINISH = 2

Describe = Callable[[], Json]  # makes a record, on the writer's thread


@dataclass(frozen=True)
class Slot:
    """A request's place in the sample, which it takes only if it finishes."""

    recorder: "Recorder"
    key: RequestKey

    def fill(self, describe: Describe) -> None:
        self.recorder.submit(self.key, describe)


class Recorder:
    def __init__(self, model_name: str, reservoir: Reservoir) -> None:
        self._model_name, self._reservoir = model_name, reservoir
        self._unwritten = queue.Queue[tuple[RequestKey, Describe] | None](MAX_UNWRITTEN)
        self._reported: set[str] = set()

    @contextmanager
    def running(self) -> Iterator[None]:
        reservoir = self._reservoir
        reservoir.open()
        logger.warning(
            "Storing users' prompts and replies in %s: a sample of up to %d requests and %s, of which it has %d",
            *(reservoir.folder, reservoir.max_requests, size_text(reservoir.max_bytes), len(reservoir)),
        )
        # A daemon, so that a disk which hangs cannot keep the server from ending.
        writer = threading.Thread(target=self._write_until_stopped, name="traffic-recorder", daemon=True)
        writer.start()
        try:
            yield
        finally:
            with suppress(queue.Full):
                self._unwritten.put(None, timeout=_SECONDS_TO_FINISH)
                writer.join(_SECONDS_TO_FINISH)

    def draw(self, body_bytes: int) -> Slot | None:
        """At a request's arrival. Once the folder is full, most get None, and nothing of them is held."""
        key = RequestKey.draw()
        if key.priority <= self._reservoir.threshold or self._is_too_large(body_bytes):
            return None
        return Slot(self, key)

    def submit(self, key: RequestKey, describe: Describe) -> None:
        try:
            self._unwritten.put_nowait((key, describe))
        except queue.Full:
            self._report_once("requests finish faster than they can be written")

    def _write_until_stopped(self) -> None:
        while True:
            try:
                try:
                    if (request := self._unwritten.get(timeout=_IDLE_SECONDS)) is None:
                        break
                    self._write(*request)
                except queue.Empty:
                    self._reservoir.notice_changes()
            except OSError as error:
                self._report_once(error.strerror or type(error).__name__)
            except Exception as error:  # its message could quote the request
                self._report_once(f"a request cannot be stored ({type(error).__name__})")
        self._reservoir.close()

    def _write(self, key: RequestKey, describe: Describe) -> None:
        arrived = datetime.fromtimestamp(key.time, UTC).isoformat()
        record = {"version": FORMAT_VERSION, "time": arrived, "model": self._model_name, **describe()}
        content = f"{json.dumps(record, ensure_ascii=False)}\n".encode()
        if not self._is_too_large(len(content)):
            self._reservoir.add(key, content)

    def _is_too_large(self, size: int) -> bool:
        if size > MAX_REQUEST_BYTES:
            self._report_once(f"a request is larger than {size_text(MAX_REQUEST_BYTES)}")
        return size > MAX_REQUEST_BYTES

    def _report_once(self, cause: str) -> None:
        if cause not in self._reported:
            self._reported.add(cause)
            logger.warning("Some traffic is not recorded in %s: %s. This is logged once", self._reservoir.folder, cause)


class Recorders:
    """Of a server's models, by name. A model whose traffic is not recorded has none."""

    def __init__(self, configs: Mapping[str, ServerConfig]) -> None:
        self._recorders = {
            name: Recorder(name, Reservoir(Path(folder).expanduser(), one.traffic_max_requests, one.traffic_max_bytes))
            for name, one in configs.items()
            if (folder := one.record_traffic)
        }

    def draw(self, model_name: str, body_bytes: int) -> Slot | None:
        recorder = self._recorders.get(model_name)
        return recorder.draw(body_bytes) if recorder else None

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as stack:
            for recorder in self._recorders.values():
                stack.enter_context(recorder.running())
            yield
