"""Opens the port, runs a service behind it, and drains it at a signal."""

import asyncio
import ipaddress
import logging
import socket
import time
from contextlib import nullcontext
from functools import partial
from types import FrameType

import uvicorn
import uvloop
from fastapi import APIRouter

from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError
from specserve.process.logs import log_to_stderr
from specserve.server.admin import drafter_routes
from specserve.server.app import create_app
from specserve.server.http.connections import LISTEN_BACKLOG, Connections, HttpConnection, raise_open_files_limit
from specserve.server.http.errors import ApiError
from specserve.server.monitoring.metrics import GateStatus
from specserve.server.service import Service, shutting_down
from specserve.server.settings import TLS_SETTINGS, ServerConfig
from specserve.server.single_engine import SingleEngine
from specserve.server.tasks import first_failure, tune_interpreter

logger = logging.getLogger(__name__)

_SECONDS_TO_SEND_ERRORS = 2


def serve(engine_config: EngineConfig, config: ServerConfig, gate: GateStatus) -> None:
    """Runs until a signal. Raises EngineGoneError if the engine cannot start, or cannot be replaced."""
    service = SingleEngine(engine_config, config, gate)
    run_service(service, drafter_routes(service))


def run_service(service: Service, admin: APIRouter | None = None) -> None:
    log_to_stderr(service.config.log_format, "uvicorn", "opentelemetry")
    tune_interpreter()
    tracing = service.tracing.running() if service.tracing else nullcontext()
    # First of all, so that a busy port is not found out after the model has loaded.
    with _listen(service.config) as listener, service.recorders.running(), tracing:
        uvloop.run(_DrainingServer(service, admin).run_on(listener))


def _listen(config: ServerConfig) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family, backlog=LISTEN_BACKLOG)
    except OSError as error:
        raise ConfigError(f"cannot listen on {config.host}:{config.port}: {error}") from error
    # Each connection inherits these.
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for option, value in (
        (socket.TCP_NODELAY, 1),  # or a token's chunk can wait for the client to acknowledge the last
        # The kernel drops a client that takes no data for this long, or that has vanished while it waits.
        (socket.TCP_USER_TIMEOUT, 1000 * config.client_timeout),
        (socket.TCP_KEEPIDLE, -(-config.client_timeout // 2)),
        (socket.TCP_KEEPINTVL, -(-config.client_timeout // 6)),
    ):
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


class _DrainingServer(uvicorn.Server):
    """The port stays open while it drains, so that probes and late requests hear why."""

    def __init__(self, service: Service, admin: APIRouter | None) -> None:
        self._service, self._deadline = service, float("inf")
        tls = {name: value for name in TLS_SETTINGS if (value := getattr(service.config, name))}
        config = uvicorn.Config(
            create_app(service, admin),
            log_config=None,
            log_level="warning",
            access_log=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_SECONDS_TO_SEND_ERRORS,
            ssl_keyfile_password="-",  # or OpenSSL would wait for an encrypted key's password on the terminal
            **tls,
        )
        try:
            config.load()
        except OSError as error:
            given = ", ".join(f"{name}={value}" for name, value in tls.items())
            raise ConfigError(f"cannot use TLS with {given}: {error}. It takes unencrypted PEM files.") from error
        super().__init__(config)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """A second signal does not wait."""
        service = self._service
        self._deadline = time.monotonic() + (0 if service.is_draining else service.config.shutdown_timeout)
        service.is_draining = True

    async def run_on(self, listener: socket.socket) -> None:
        service = self._service
        connections = Connections(raise_open_files_limit(), service.config.client_timeout, self.config.ssl)
        protocol = partial(HttpConnection, config=self.config, server_state=self.server_state, app_state={})
        accepting = asyncio.create_task(connections.accept(listener, protocol))
        serving = asyncio.create_task(self.serve(sockets=[]))  # uvicorn's own accept loop has no limit
        working = asyncio.create_task(first_failure(service.run(), service.keep_history(), self._announce(listener)))
        while not (working.done() or serving.done() or self._is_drained()):
            await asyncio.wait([working, serving], timeout=0.1, return_when=asyncio.FIRST_COMPLETED)
        failure = working.exception() if working.done() else None
        service.is_draining = self.should_exit = True
        accepting.cancel()
        for state in service.request_states():
            state.fail(ApiError(503, str(failure), code="engine_failed") if failure else shutting_down())
        await asyncio.wait([serving, accepting])
        working.cancel()
        await asyncio.wait([working])
        serving.result()
        if failure:
            raise failure

    def _is_drained(self) -> bool:
        return self._service.is_draining and (not self._service.request_states() or time.monotonic() >= self._deadline)

    async def _announce(self, listener: socket.socket) -> None:
        host, port = listener.getsockname()[:2]
        if not (self._service.keys or ipaddress.ip_address(host).is_loopback):
            logger.warning("No API key is set, so anyone who reaches this port can use the model")
        for warning in self._service.config.warnings():
            logger.warning(warning)
        await self._service.has_opened.wait()
        scheme, root = "https" if self.config.ssl else "http", self._service.config.root_path or ""
        address = f"{scheme}://{f'[{host}]' if ':' in host else host}:{port}{root}"
        logger.info("Serving %s at %s/v1, with a dashboard at %s/dashboard", self._service.names[0], address, address)
