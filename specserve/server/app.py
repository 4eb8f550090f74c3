"""The routes."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from specserve.errors import ContextError, RequestError
from specserve.server.api_errors import ApiError
from specserve.server.calls import Call
from specserve.server.chat import ChatCall
from specserve.server.completions import CompletionCall
from specserve.server.engine_client import EngineClient
from specserve.server.generation import GenerationResponse
from specserve.server.metrics import CallTimer, Metrics
from specserve.server.schemas import ChatBody, CompletionBody, GenerationBody
from specserve.server.settings import ServerConfig

if TYPE_CHECKING:
    from specserve.engine.intake import Intake

MAX_BODY_BYTES = 8 << 20

Body = TypeVar("Body", bound=GenerationBody)


@dataclass
class Service:
    config: ServerConfig
    model_names: list[str]
    engine: EngineClient
    metrics: Metrics
    intake: "Intake | None" = None  # set once the engine is warm

    def require_ready(self) -> "Intake":
        if self.engine.gone.done():
            raise ApiError(503, self.engine.gone.result())
        if self.intake is None:
            raise ApiError(503, "the model is still loading")
        if (stalled := self.engine.seconds_stalled()) > self.config.stall_timeout:
            raise ApiError(503, f"the engine has not finished a step for {stalled:.0f} seconds")
        return self.intake

    def require_model(self, name: str) -> None:
        if name not in self.model_names:
            message = f"The model {name[:200]!r} does not exist. This server has {self.model_names[0]!r}."
            raise ApiError(404, message, "model", "model_not_found")

    async def generate(
        self, request: Request, body_type: type[Body], make_call: Callable[[Body, "Intake", str, str], Call]
    ) -> Response:
        arrived, intake = time.monotonic(), self.require_ready()
        content = await _read_body(request)

        def check_in_full() -> Call:
            body = body_type.parse(content)
            self.require_model(body.model or self.model_names[0])
            return make_call(body, intake, self.model_names[0], request.headers.get("authorization", ""))

        call = await asyncio.to_thread(check_in_full)
        capacity = intake.info.limits.max_num_seqs + self.config.max_waiting_requests
        return GenerationResponse(call, self.engine, CallTimer(self.metrics, call.requests, arrived), capacity)


async def _read_body(request: Request) -> bytes:
    content = bytearray()
    async for piece in request.stream():
        content += piece
        if len(content) > MAX_BODY_BYTES:
            raise RequestError(f"the body is larger than {MAX_BODY_BYTES} bytes")
    return bytes(content)


async def _answer_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestError):
        error = ApiError(
            400, str(error), error.param, "context_length_exceeded" if isinstance(error, ContextError) else None
        )
    elif isinstance(error, HTTPException):
        error = ApiError(error.status_code, f"{error.detail}: {request.method} {request.url.path}")
    elif isinstance(error, ClientDisconnect):
        error = ApiError(400, "the body was cut short")
    return (error if isinstance(error, ApiError) else ApiError(500, "internal error; see the server's log")).response()


def create_app(service: Service) -> FastAPI:
    app = FastAPI(openapi_url=None)
    for kind in (ApiError, RequestError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    created = int(time.time())

    def model_card(name: str) -> dict[str, Any]:
        length = service.require_ready().info.limits.max_model_len
        return {"id": name, "object": "model", "created": created, "owned_by": "specserve", "max_model_len": length}

    @app.post("/v1/chat/completions")
    async def chat(request: Request) -> Response:
        return await service.generate(request, ChatBody, ChatCall)

    @app.post("/v1/completions")
    async def complete(request: Request) -> Response:
        return await service.generate(request, CompletionBody, CompletionCall)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [model_card(name) for name in service.model_names]}

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> dict[str, Any]:
        service.require_model(name)
        return model_card(name)

    @app.get("/health")
    async def health() -> Response:
        service.require_ready()
        return Response()

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(service.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @app.post("/reset_prefix_cache")
    async def reset_prefix_cache() -> Response:
        service.require_ready()
        service.engine.reset_prefix_cache()
        return Response()

    return app
