"""Errors as OpenAI's API reports them."""

import math
from typing import Any

from fastapi.responses import JSONResponse

from specserve.errors import ContextError, RequestError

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

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        message = str(self).encode(errors="replace").decode()
        return {"error": {"message": message, "type": kind, "param": self.param, "code": self.code}}

    def response(self) -> JSONResponse:
        headers = {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        if self.status in (429, 503):
            headers["Retry-After"] = str(max(1, math.ceil(self._retry_after)))
        return JSONResponse(self.body(), self.status, headers)


def too_many_connections() -> ApiError:
    return ApiError(429, "the server has too many open connections; try again shortly", code="too_many_connections")
