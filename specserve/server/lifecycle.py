"""Starts the two processes, and ends them together."""

import asyncio
import importlib
import logging
import signal
import socket

import uvicorn

from specserve.config import EngineConfig
from specserve.errors import ConfigError
from specserve.server.app import Service, create_app
from specserve.server.engine_client import EngineClient, EngineGoneError
from specserve.server.garbage import long_lived_objects
from specserve.server.metrics import GateStatus, Metrics
from specserve.server.settings import ServerConfig

logger = logging.getLogger(__name__)

_SECONDS_TO_SEND_ERRORS = 2


def serve(engine_config: EngineConfig, config: ServerConfig, gate: GateStatus) -> None:
    """Runs until a signal. Raises EngineGoneError if the engine cannot start, or dies."""
    names = config.model_names(engine_config.model)
    try:  # first of all, so that a busy port is not found out after the model has loaded
        family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
        listener = socket.create_server((config.host, config.port), family=family)
    except OSError as error:
        raise ConfigError(f"cannot listen on {config.host}:{config.port}: {error}") from error
    # Inherited by each connection. Without it, a token's chunk can wait for the client to acknowledge the last.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with listener:
        asyncio.run(_run(engine_config, config, names, Metrics(names[0], gate), listener))


class _DrainingServer(uvicorn.Server):
    """At the deadline it ends the engine, so that open requests get an error and not just a closed socket."""

    def __init__(self, service: Service) -> None:
        self._service, self._deadline = service, service.config.shutdown_timeout
        last_resort = self._deadline + _SECONDS_TO_SEND_ERRORS
        app = create_app(service)
        super().__init__(
            uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=last_resort)
        )
        self.engine_failure: str | None = None

    def stop(self, *_: object) -> None:
        self.should_exit = True

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        engine = self._service.engine
        self.engine_failure = engine.gone.result() if engine.gone.done() else None
        asyncio.get_running_loop().call_later(self._deadline, engine.close)
        await super().shutdown(sockets)


async def _run(
    engine_config: EngineConfig, config: ServerConfig, names: list[str], metrics: Metrics, listener: socket.socket
) -> None:
    engine = EngineClient(engine_config, metrics.record_report)
    try:
        service = Service(config, names, engine, metrics)
        server = _DrainingServer(service)
        # uvicorn raises a signal again once it has drained. By default that would end us before the engine.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, server.stop)
        opening = asyncio.create_task(_open_for_requests(service, engine_config, listener))
        opening.add_done_callback(lambda task: server.stop() if task.cancelled() or task.exception() else None)
        engine.gone.add_done_callback(server.stop)
        await server.serve([listener])
        if server.engine_failure:
            raise EngineGoneError(server.engine_failure)
        if opening.done():
            opening.result()
    finally:
        engine.close()


async def _open_for_requests(service: Service, engine_config: EngineConfig, listener: socket.socket) -> None:
    host, port = listener.getsockname()[:2]
    # transformers takes seconds to import and a tokenizer to load. Both happen while the engine starts.
    with long_lived_objects():
        await asyncio.to_thread(importlib.import_module, "specserve.engine.intake")
        from specserve.engine.intake import Intake
        from specserve.models.tokenizer import Tokenizer

        info = await service.engine.described
        stand_in_size = info.num_tokens if engine_config.has_dummy_weights else None
        tokenizer = await asyncio.to_thread(Tokenizer, info.folder, stand_in_size)
    await service.engine.warm
    service.metrics.describe_engine(info)
    service.intake = Intake(info, tokenizer, engine_config.seed)
    logger.info("Serving %s at http://%s:%d/v1", service.model_names[0], f"[{host}]" if ":" in host else host, port)
