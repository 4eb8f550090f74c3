"""Errors as Anthropic's API reports them. The log and the metrics keep the status that the other routes would send."""

from typing import Any

from fastapi.responses import JSONResponse

from specserve.server.http.errors import ApiError

MESSAGES_PATH = "/v1/messages"

_OVERLOADED = 529
_STATUS_BY_CODE = {
    "request_too_large": 413,
    **dict.fromkeys(("queue_full", "queue_timeout", "too_many_connections"), _OVERLOADED),
}
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    431: "request_too_large",
    503: "overloaded_error",
    _OVERLOADED: "overloaded_error",
}


def _status(error: ApiError) -> int:
    return _STATUS_BY_CODE.get(error.code or "", error.status)


def body(error: ApiError) -> dict[str, Any]:
    status = _status(error)
    kind = _TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
    return {"type": "error", "error": {"type": kind, "message": error.message}}


def response(error: ApiError, request_id: str) -> JSONResponse:
    return JSONResponse(body(error) | {"request_id": request_id}, _status(error), error.headers)
