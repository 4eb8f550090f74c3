"""One set of weights and settings, and the replicas that serve it."""

import asyncio
import contextlib
import logging
import secrets
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

from specserve.checkpoint.folder import locate
from specserve.checkpoint.peft_config import base_model
from specserve.config.engine import EngineConfig
from specserve.deploy.deploy_file import Exposure, ModelEntry, label_for
from specserve.deploy.evidence import Evidence
from specserve.deploy.replica_listener import Hello, Line
from specserve.deploy.replica_process import Orders
from specserve.deploy.routing import Replica, by_prefix_and_load
from specserve.deploy.scaling import Load, Scaler
from specserve.engine.messages import EngineInfo
from specserve.server.engine_client.dispatcher import Dispatcher
from specserve.server.engine_client.drafter_loads import DrafterLoads
from specserve.server.engine_client.link import EngineGoneError, EngineLink
from specserve.server.engine_client.messages import Credentials
from specserve.server.engine_client.request_state import RequestState
from specserve.server.monitoring.metrics import GateStatus, Metrics
from specserve.server.served_model import ServedModel
from specserve.server.single_engine import for_serving, make_input_processor

logger = logging.getLogger(__name__)

_LOAD_SECONDS = 10  # that rates are taken over
_FAILED_STARTS = 3  # in a row, without a word


def _download_tokenizer(config: EngineConfig, info: EngineInfo) -> Path:
    find = partial(locate, weights=False, download_dir=config.download_dir)
    if config.tokenizer:
        return find(config.tokenizer)
    folder = find(config.model, config.revision)
    return find(*base_model(folder)) if info.tokenizer.folder == info.base_folder else folder


class Variant(Dispatcher[Replica]):
    def __init__(
        self,
        entry: ModelEntry,
        label: str,
        changes: dict[str, Any] | None,
        exposure: Exposure,
        on_submit: Callable[["Variant", RequestState], None],
    ) -> None:
        self.entry, self.label, self.changes, self.exposure = entry, label, changes, exposure
        config, self.config = entry.configs(changes)
        self.orders = Orders.of(for_serving(config), self.config)
        self.pool = f"specserve-{label_for(entry.name)}-{label}-{secrets.token_hex(3)}"  # its name in Serve
        self.metrics, self.evidence = Metrics(entry.name, GateStatus(), label), Evidence()
        super().__init__(self.metrics.record_stats)
        self.drafters = DrafterLoads(self, self.metrics)
        self.model: ServedModel | None = None
        self.fingerprint: str | None = None
        self.opened: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()  # with why it cannot serve
        self.fault: str | None = None  # why its last replica could not start
        self.losses = 0  # of replicas that were wanted
        self.heir: Variant | None = None  # takes its calls where it cannot
        self._on_submit = on_submit
        self.scaler = Scaler(entry.autoscaling, time.time())
        self.wanted = self.scaler.serving + entry.autoscaling.warm_spares
        self._credentials: Credentials | None = None
        self._links: set[EngineLink] = set()
        self._failed_starts, self._turns, self._arrivals = 0, count(), 0
        self._counts = deque([(time.monotonic(), 0, 0.0)])  # of arrivals and of busy seconds

    @property
    def active(self) -> Sequence[Replica]:
        return self.handles[: self.scaler.serving]

    @property
    def request_states(self) -> list[RequestState]:
        return list(self.model.admission_queue.request_states) if self.model else []

    def route(self, request_state: RequestState, handles: Sequence[Replica]) -> Replica:
        request_state.fingerprint = self.fingerprint
        if self.entry.routing == "prefix":
            return by_prefix_and_load(request_state, handles)
        return handles[next(self._turns) % len(handles)]

    def submit(self, request_state: RequestState) -> None:
        self._arrivals += 1
        self._on_submit(self, request_state)
        super().submit(request_state)

    def withdraw(self, request_state: RequestState) -> None:
        super().withdraw(request_state)
        if self.heir:
            self.heir.withdraw(request_state)

    def reset_prefix_cache(self) -> None:
        super().reset_prefix_cache()
        for replica in self.handles:
            replica.seen.clear()

    def fits(self, request_state: RequestState) -> bool:
        context = self.model.input_processor.info.limits.max_model_len if self.model else 0
        return all(
            len(request.prompt) + (request.params.max_tokens or 0) <= context for request in request_state.requests
        )

    def hand_over(self, which: Callable[[RequestState], bool]) -> None:
        for request_state in [
            *self.unsent,
            *(request_state for replica in self.handles for request_state in replica.sent),
        ]:
            if self.heir and which(request_state) and self.heir.fits(request_state):
                super().withdraw(request_state)
                self.heir.submit(request_state)

    def tick(self, floor: int) -> None:
        now, busy = time.monotonic(), self.metrics.stats.busy_seconds
        self._counts.append((now, self._arrivals, busy))
        while self._counts[1][0] < now - _LOAD_SECONDS:
            self._counts.popleft()
        (then, arrivals, busy_then), stats = self._counts[0], self.metrics.stats
        seconds = max(_LOAD_SECONDS, now - then)
        kv_usage = sum(replica.stats.kv_usage for replica in self.handles)
        calls = len(self.unsent) + sum(len(replica.sent) for replica in self.handles)
        waiting = max(stats.waiting, len(self.unsent) + sum(len(one.sent) - len(one.started) for one in self.handles))
        load = Load(
            len(self.active),
            calls,
            waiting,
            (self._arrivals - arrivals) / seconds,
            kv_usage,
            (busy - busy_then) / seconds,
        )
        if self._is_closed:
            return
        self.scaler.update(time.time(), load, len(self.handles), floor if self.model else 1)
        if (wanted := self.scaler.serving + self.entry.autoscaling.warm_spares) != self.wanted:
            logger.info(
                "Scaling %s, variant %s, from %d replicas to %d", self.entry.name, self.label, self.wanted, wanted
            )
            self.wanted = wanted
        if self.model:
            self.model.slots = max(1, len(self.active)) * self.model.input_processor.info.limits.max_num_seqs
        self._share_the_queue()
        self.dispatch()

    async def employ(self, hello: Hello, line: Line) -> None:
        """A replica's whole life, from the moment that it dials."""
        link = EngineLink(line)
        self._links.add(link)
        try:
            orders = replace(self.orders, drafter=self.drafters.source)
            line.connection.send(orders)
            replica = await self._admit(link, str(hello.node))
            await self.drafters.catch_up(link, orders.drafter)
        except (EngineGoneError, OSError, ValueError) as error:
            self._failed_starts += 1
            if link.refusal or not link.ended.done() or self._failed_starts >= _FAILED_STARTS:
                logger.error("A replica of %s, variant %s, cannot start: %s", self.entry.name, self.label, error)
                self.fault = str(error)
                self._open(self.fault)
        else:
            self.drafters.note_engine(link)
            self.attach(replica)
            self._open(None)
            reason = await self.follow(replica, self.config.stall_timeout)
            if len(self.handles) <= self.wanted and not self._is_closed:
                logger.error(
                    "Replaying %d requests of %s, variant %s: %s",
                    len(replica.sent),
                    self.entry.name,
                    self.label,
                    reason,
                )
                self.losses += 1
                self.metrics.count_restart()
            self.detach(replica)
        finally:
            link.close()
            self._links.discard(link)

    def close(self) -> None:
        self.wanted = -1
        for link in self._links:
            link.close()

    @property
    def _is_closed(self) -> bool:
        return self.wanted < 0

    def _open(self, fault: str | None) -> None:
        with contextlib.suppress(asyncio.InvalidStateError):
            self.opened.set_result(fault)

    async def _admit(self, link: EngineLink, node: str) -> Replica:
        warm, info, credentials = await link.warm_up(), link.described.result(), link.credentials
        assert credentials
        first = self._credentials = self._credentials or credentials
        if credentials.fingerprint != first.fingerprint:
            raise EngineGoneError("its files, or how it would run them, differ from the first replica's")
        if credentials.backend != first.backend:
            logger.warning("Replicas run on %s and on %s, whose replies can differ", first.backend, credentials.backend)
        if self.model is None:
            await self._describe(info, credentials)
        assert self.model
        if info.limits.max_model_len < self.model.input_processor.info.limits.max_model_len:
            raise EngineGoneError(f"it has room for only {info.limits.max_model_len} tokens of context")
        self.fault, self._failed_starts = None, 0
        self.model.admission_queue.forget_pause()
        tokens = info.limits.num_blocks * info.limits.block_size * info.prefix_caching
        return Replica(link, node=node, pid=credentials.pid, device_bytes=warm.device_bytes, cache_tokens=tokens)

    async def _describe(self, info: EngineInfo, credentials: Credentials) -> None:
        config = self.orders.config
        # A branch of the hub could come to mean other weights. Its cache names each folder after the commit.
        revision = config.revision if info.folder == Path(config.model) else info.folder.name
        config = replace(config, revision=revision, max_model_len=info.limits.max_model_len, device=info.device)
        self.orders = replace(self.orders, config=config)
        if not info.tokenizer.folder.exists():  # it is in another machine's cache
            folder = await asyncio.to_thread(_download_tokenizer, config, info)
            info = replace(info, tokenizer=replace(info.tokenizer, folder=folder))
        input_processor = await asyncio.to_thread(make_input_processor, info, config, self.config)
        self.fingerprint = f"{self.label}-{credentials.fingerprint[:8]}"
        self.metrics.gate = GateStatus(
            credentials.passed_plan, None if credentials.passed_plan else self.config.override_gate
        )
        self.metrics.describe_engine(info)
        has_priorities = config.scheduling_policy == "priority"
        self.model = self.model or ServedModel(
            self.entry.name, self.config, input_processor, self, self.metrics, has_priorities, info.limits.max_num_seqs
        )

    def _share_the_queue(self) -> None:
        """Calls that wait on one replica are routed anew once another, perhaps a new one, has none waiting."""
        queues = [
            [request_state for request_state in replica.sent if request_state not in replica.started]
            for replica in self.handles
        ]
        if any(not queue for queue in queues[: len(self.active)]) and len(longest := max(queues, key=len)) > 1:
            for request_state in longest[len(longest) // 2 :]:
                super().withdraw(request_state)
                self.unsent[request_state] = None
