"""What every HTTP request passes through: its id, its key, its errors and its line in the log."""

import logging
import re
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from starlette.datastructures import Headers
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from specserve.errors import RequestError
from specserve.process.logs import with_fields
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http import anthropic_errors
from specserve.server.http.errors import ApiError, internal_error, too_many_connections
from specserve.server.http.keys import Caller, KeyRing

if TYPE_CHECKING:
    from specserve.server.served_model import ServedModel

logger = logging.getLogger(__name__)

HUNG_UP = 499  # as nginx logs it
_METHODS = ("GET", "HEAD", "POST", "PUT", "DELETE", "PATCH", "OPTIONS")
_PROBES = ("/health", "/ready", "/ping", "/load", "/metrics", "/dashboard", "/dashboard/data")
_TRACE_HEADERS = ("traceparent", "tracestate")


@dataclass(eq=False)
class Exchange:
    """One HTTP request. It holds no text of the client's but the id, which is checked, and the trace headers."""

    id: str
    method: str
    arrived: float = field(default_factory=time.monotonic)
    ended: float = 0.0
    route: str = "none"
    caller: Caller = field(default_factory=Caller)
    status: int = HUNG_UP  # for a stream, that of its ending
    code: str | None = None
    model: "ServedModel | None" = None
    request_state: RequestState | None = None
    is_anthropic: bool = False  # whether the client expects Anthropic's shapes
    trace_headers: dict[str, str] = field(default_factory=dict)

    @staticmethod
    def of(scope: Scope) -> "Exchange":
        exchange: Exchange = scope["exchange"]
        return exchange

    @property
    def is_probe(self) -> bool:
        return self.route in _PROBES

    def error_response(self, error: ApiError) -> Response:
        return anthropic_errors.response(error, self.id) if self.is_anthropic else error.response()

    def summary(self) -> dict[str, Any]:
        """Its sizes, and where its time went, or has gone so far. The phases add up to `seconds`."""
        end = self.ended or time.monotonic()
        facts = {"request_id": self.id, "status": self.status, "seconds": round(end - self.arrived, 3)}
        if not (state := self.request_state):
            return facts
        started, first = state.started or end, state.first_token or end
        paused_in_prefill, paused_in_decode = state.paused_seconds(end)
        phases = {
            "check": state.queued - self.arrived,
            "queue": started - state.queued + paused_in_prefill + paused_in_decode,
            "prefill": first - started - paused_in_prefill,
            "decode": end - first - paused_in_decode,
        }
        sizes = ("priority", "prompt_tokens", "cached_tokens", "generated_tokens", "replays")
        seconds = {f"{name}_seconds": round(max(0.0, span), 3) for name, span in phases.items()}
        ttft = round(state.first_token - self.arrived, 3) if state.first_token else None
        return facts | {name: getattr(state, name) for name in sizes} | seconds | {"ttft_seconds": ttft}


def route_path(scope: Scope) -> str:
    """The path without --root-path, which a proxy may or may not have removed."""
    path: str = scope["path"]
    root = scope.get("root_path", "")
    return path.removeprefix(root) if path.startswith(f"{root}/") else path


class Gateway:
    def __init__(
        self,
        app: ASGIApp,
        keys: KeyRing,
        is_open: Callable[[str], bool],
        on_start: Callable[[Exchange], None],
        on_end: Callable[[Exchange], None],
    ) -> None:
        self._app, self._keys, self._is_open, self._on_start, self._on_end = app, keys, is_open, on_start, on_end

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers, path = Headers(scope=scope), route_path(scope)
        # With the prefix always there, the router takes off just that, and routes the path whose key is checked here.
        scope["path"] = scope.get("root_path", "") + path
        given = headers.get("x-request-id", "")
        scope["exchange"] = exchange = Exchange(
            given if re.fullmatch(r"[\w.:-]{1,128}", given, re.ASCII) else uuid.uuid4().hex,
            scope["method"] if scope["method"] in _METHODS else "OTHER",
            is_anthropic=path.startswith(anthropic_errors.MESSAGES_PATH) or "anthropic-version" in headers,
            trace_headers={name: headers[name][:512] for name in _TRACE_HEADERS if name in headers},
        )
        id_headers = (b"x-request-id", b"request-id") if exchange.is_anthropic else (b"x-request-id",)
        has_answered = False

        async def send_with_id(message: Message) -> None:
            nonlocal has_answered
            if message["type"] == "http.response.start":
                has_answered, exchange.status = True, message["status"]
                message["headers"] = [*message["headers"], *((name, exchange.id.encode()) for name in id_headers)]
            await send(message)

        self._on_start(exchange)
        try:
            if scope.get("state", {}).get("is_over_capacity") and path not in _PROBES:
                raise too_many_connections()
            if not self._is_open(path):
                exchange.caller = self._keys.identify(headers.get("authorization", ""), headers.get("x-api-key", ""))
            await self._app(scope, receive, send_with_id)
        except Exception as fault:
            error = _as_api_error(fault, exchange)
            _drop_tracebacks(fault)
            if not has_answered:
                await exchange.error_response(error)(scope, receive, send_with_id)
            exchange.status, exchange.code = error.status, error.code
        finally:
            exchange.ended, exchange.route = time.monotonic(), getattr(scope.get("route"), "path", "none")
            self._on_end(exchange)
            if not exchange.is_probe:
                fields = exchange.summary() | {"key": exchange.caller.name, "error": exchange.code}
                # A path that matches no route is the client's own text, so it is cut short and escaped.
                shown = ascii(path[:100]) if exchange.status == 404 and "route" not in scope else exchange.route
                logger.info("%s %s", exchange.method, shown, extra=with_fields(**fields))
        return None


def _drop_tracebacks(fault: BaseException | None) -> None:
    """Their frames hold the parsed body, and the fault itself. Such cycles would pile up until a full collection,
    which then pauses every stream."""
    while fault:
        fault.__traceback__ = None
        fault = fault.__context__


def _as_api_error(fault: Exception, exchange: Exchange) -> ApiError:
    if isinstance(fault, ApiError):
        return fault
    if isinstance(fault, RequestError):
        return ApiError.of(fault)
    if isinstance(fault, ClientDisconnect):
        return ApiError(HUNG_UP, "the client has hung up")
    return internal_error(fault, exchange.id)
