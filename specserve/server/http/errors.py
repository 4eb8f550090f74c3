"""Errors as OpenAI's API reports them."""

import logging
import math
import traceback
from typing import Any

from fastapi.responses import JSONResponse

from specserve.errors import ContextError, RequestError
from specserve.process.logs import with_fields

logger = logging.getLogger(__name__)

_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class ApiError(Exception):
    def __init__(
        self, status: int, message: str, param: str | None = None, code: str | None = None, retry_after: float = 1
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code, self._retry_after = status, param, code, retry_after

    @classmethod
    def of(cls, error: RequestError) -> "ApiError":
        return cls(400, str(error), error.param, "context_length_exceeded" if isinstance(error, ContextError) else None)

    @property
    def message(self) -> str:
        return str(self).encode(errors="replace").decode()

    @property
    def headers(self) -> dict[str, str]:
        if self.status in (429, 503):
            return {"Retry-After": str(max(1, math.ceil(self._retry_after)))}
        return {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        return JSONResponse(self.body(), self.status, self.headers)


def internal_error(fault: Exception, request_id: str) -> ApiError:
    """Logs where the fault arose, but not its message, which may quote a prompt."""
    frames = "".join(traceback.format_tb(fault.__traceback__))
    logger.error("Traceback of %s:\n%s", type(fault).__name__, frames, extra=with_fields(request_id=request_id))
    return ApiError(500, f"internal error; see request {request_id} in the server's log")


def too_many_connections() -> ApiError:
    return ApiError(429, "the server has too many open connections; try again shortly", code="too_many_connections")
