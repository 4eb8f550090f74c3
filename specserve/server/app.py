"""The routes."""

import time
from collections.abc import Callable
from datetime import UTC, datetime
from functools import partial
from importlib import metadata, resources
from typing import TypeVar

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.middleware.cors import CORSMiddleware
from fastapi.responses import HTMLResponse, JSONResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from specserve.server.api import openapi, tokenizing
from specserve.server.api.calls import Call, Context, Json
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.completions import CompletionCall
from specserve.server.api.generation import GenerationResponse
from specserve.server.api.message_schemas import CountTokensBody, MessagesBody
from specserve.server.api.messages import MessageCall, count_message_tokens
from specserve.server.api.response_history import not_stored
from specserve.server.api.response_schemas import ResponsesBody
from specserve.server.api.responses import ResponseCall, count_input_tokens
from specserve.server.api.schemas import Body, CompletionBody, Invocation
from specserve.server.http.bodies import Bodies
from specserve.server.http.errors import ApiError
from specserve.server.http.gateway import Exchange, Gateway, route_path
from specserve.server.http.sending import SlicedJsonResponse, in_slices, until_hang_up
from specserve.server.response_store import ResponseStore
from specserve.server.served_model import ServedModel
from specserve.server.service import Service

B = TypeVar("B", bound=Body)
T = TypeVar("T")

_VERSION = metadata.version("specserve")
_OPEN_PATHS = ("/health", "/ready", "/dashboard")
_LACKING = {
    "embeddings": ("/v1/embeddings", "/pooling", "/classify", "/score", "/v1/score", "/rerank", "/v1/rerank"),
    "changes to the LoRA adapters of --lora-modules at run time": ("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    "images": ("/v1/images",),
    "audio routes": ("/v1/audio", "/v1/realtime"),
    "message batches": ("/v1/messages/batches",),
    "conversations": ("/v1/conversations",),
    "background responses, compaction and lists of input items": ("/v1/responses/",),
}
_PAGE_POLICY = (
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; connect-src 'self'; img-src data:"
)


async def _no_such_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    path = route_path(request.scope)
    lacking = next((feature for feature, paths in _LACKING.items() if path.startswith(paths)), None)
    message = f"{lacking} are not supported" if lacking else f"{error.detail}: {request.method} {path[:200]}"
    response = Exchange.of(request.scope).error_response(ApiError(error.status_code, message))
    response.headers.update(error.headers or {})
    return response


def _model_routes(service: Service) -> APIRouter:
    router, bodies, created = APIRouter(), Bodies(service.config.client_timeout), int(time.time())
    store = service.responses

    async def check(request: Request, kind: type[B], use: Callable[[B, Context], T]) -> tuple[T, ServedModel]:
        exchange = Exchange.of(request.scope)
        service.check_is_open()
        exchange.caller.count_request()
        async with bodies.reading(request) as content:
            checked = await until_hang_up(check_content(exchange, content, kind, use), request.receive)
        service.check_is_open()
        return checked

    async def check_content(
        exchange: Exchange, content: bytes, kind: type[B], use: Callable[[B, Context], T]
    ) -> tuple[T, ServedModel]:
        threads, caller = bodies.threads_for(content), exchange.caller
        body = await threads.run(caller.scope, partial(kind.parse, content))
        exchange.model = model = service.model(body.model, body.user)
        priority = caller.priority(body.priority) if model.has_priorities else 0
        lora = body.model if body.model in service.lora_parents else None
        # The sample stands for the model's own replies, so an adapter's stay out of it.
        may_be_recorded = caller.may_be_recorded and body.may_be_recorded and lora is None
        slot = service.recorders.draw(model.name, len(content)) if may_be_recorded else None
        context = Context(model.input_processor, lora or model.name, model.config, caller.scope, priority, slot, lora)
        threads = bodies.threads_for(content, may_grow=isinstance(body, ResponsesBody) and body.reads_store)
        result = await threads.run(caller.scope, partial(use, body, context))
        if isinstance(result, Call):
            await bodies.try_grammar(result, caller.scope)
        return result, model

    def add_generation(path: str, kind: type[B], make_call: Callable[[B, Context], Call], summary: str) -> None:
        @router.post(path, summary=summary, openapi_extra=openapi.takes(kind, streams=True))
        async def generate(request: Request) -> Response:
            return GenerationResponse(*await check(request, kind, make_call))

    def add_query(path: str, kind: type[B], answer: Callable[[B, Context], Json], summary: str) -> None:
        @router.post(path, summary=summary, openapi_extra=openapi.takes(kind))
        async def query(request: Request) -> Response:
            return SlicedJsonResponse((await check(request, kind, answer))[0])

    def invoke(body: Invocation, context: Context) -> Call:
        fields = {name: value for name, value in body if name in body.model_fields_set}
        if "messages" in fields:
            return ChatCall(ChatBody.of(fields), context)
        return CompletionCall(CompletionBody.of(fields), context)

    add_generation("/v1/chat/completions", ChatBody, ChatCall, "Answer a conversation")
    add_generation("/v1/completions", CompletionBody, CompletionCall, "Continue a prompt")
    add_generation("/v1/responses", ResponsesBody, partial(ResponseCall.of, store), "Create a response")
    add_generation("/v1/messages", MessagesBody, MessageCall, "Answer a conversation, in Anthropic's API")
    add_generation("/invocations", Invocation, invoke, "A chat or a completion, for SageMaker")
    add_query("/v1/responses/input_tokens", ResponsesBody, partial(count_input_tokens, store), "Count input tokens")
    add_query("/v1/messages/count_tokens", CountTokensBody, count_message_tokens, "Count a conversation's tokens")
    add_query("/tokenize", tokenizing.TokenizeBody, tokenizing.tokenize, "Tokenize")
    add_query("/detokenize", tokenizing.DetokenizeBody, tokenizing.detokenize, "Detokenize")

    @router.get("/v1/models/{name:path}")
    async def model(name: str, request: Request) -> Json:
        length = service.model(name).input_processor.info.limits.max_model_len
        card = {"id": name or service.names[0], "object": "model", "created": created}
        if name in service.lora_parents:
            card["parent"] = service.lora_parents[name]
        if Exchange.of(request.scope).is_anthropic:
            since = datetime.fromtimestamp(created, UTC).isoformat()
            card |= {"type": "model", "display_name": card["id"], "created_at": since, "lifecycle": "active"}
            card |= {"max_input_tokens": length}
        return card | {"owned_by": "specserve", "max_model_len": length}

    @router.get("/v1/models")
    async def models(request: Request) -> Json:
        listing = {
            "object": "list",
            "data": [await model(name, request) for name in (*service.names, *service.lora_parents)],
        }
        return listing | ({"has_more": False} if Exchange.of(request.scope).is_anthropic else {})

    return router


def _stored_response_routes(store: ResponseStore) -> APIRouter:
    router = APIRouter(prefix="/v1/responses")

    def find(response_id: str, request: Request) -> bytes:
        caller = Exchange.of(request.scope).caller
        caller.count_request()
        if entry := store.get(caller.scope, response_id):
            return entry.response
        raise ApiError(404, not_stored(response_id), code="response_not_found")

    @router.get("/{response_id}")
    async def stored_response(response_id: str, request: Request) -> Response:
        if request.query_params.get("stream", "false").lower() != "false":
            raise ApiError(400, "stream is not supported for a stored response", "stream")
        return StreamingResponse(in_slices(find(response_id, request)), media_type="application/json")

    @router.delete("/{response_id}")
    async def delete_response(response_id: str, request: Request) -> Json:
        find(response_id, request)
        store.delete(Exchange.of(request.scope).caller.scope, response_id)
        return {"id": response_id, "object": "response", "deleted": True}

    return router


def _operating_routes(service: Service) -> APIRouter:
    router = APIRouter()
    page = resources.files("specserve.server.monitoring").joinpath("dashboard.html").read_bytes()

    @router.get("/health", response_class=Response)
    @router.get("/ping", response_class=Response)
    @router.post("/ping", response_class=Response)
    async def health() -> Response:
        service.check_health()
        return Response()

    @router.get("/ready", response_class=Response)
    async def ready() -> Response:
        service.check_is_open()
        return await health()

    @router.get("/load")
    async def load() -> dict[str, int]:
        return {"server_load": len(service.request_states())}

    @router.get("/version")
    async def version() -> dict[str, str]:
        return {"version": _VERSION}

    @router.get("/metrics", response_class=Response)
    async def metrics() -> Response:
        return Response(service.render_metrics(), media_type=CONTENT_TYPE_LATEST)

    @router.post("/reset_prefix_cache", response_class=Response)
    async def reset_prefix_cache() -> Response:
        service.reset_prefix_cache()
        return Response()

    @router.get("/dashboard", response_class=HTMLResponse)
    async def dashboard() -> Response:
        return HTMLResponse(page, headers={"Content-Security-Policy": _PAGE_POLICY})

    @router.get("/dashboard/data", include_in_schema=False)
    async def dashboard_data() -> Response:
        return JSONResponse(service.dashboard(), headers={"Cache-Control": "no-store"})

    return router


def create_app(service: Service, admin: APIRouter | None = None) -> FastAPI:
    """The routes of `admin` check a key of their own."""
    config = service.config
    app = FastAPI(title="specserve", version=_VERSION, docs_url=None, redoc_url=None, redirect_slashes=False)
    app.root_path = config.root_path or ""
    routers = [_model_routes(service), _stored_response_routes(service.responses), _operating_routes(service)]
    for router in routers + ([admin] if admin else []):
        app.include_router(router)
    open_paths = (*_OPEN_PATHS, *["/metrics"] * config.public_metrics)

    def is_open(path: str) -> bool:
        return path in open_paths or (admin is not None and path.startswith(f"{admin.prefix}/"))

    app.add_exception_handler(HTTPException, _no_such_route)
    app.add_middleware(Gateway, service.keys, is_open, service.history.open_exchanges.add, service.record)
    if config.allowed_origins:
        # Outside the gateway: a preflight request carries no key, and a page must be able to read an error.
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.allowed_origins,
            allow_methods=[method.upper() for method in config.allowed_methods],
            allow_headers=config.allowed_headers,
            allow_credentials=config.allow_credentials,
            expose_headers=["X-Request-Id", "Request-Id", "Retry-After"],
        )
    openapi.complete(app, is_open if service.keys else lambda path: True)
    return app
