"""/openapi.json. The routes read their bodies themselves, so FastAPI has to be told what they take."""

from collections.abc import Callable
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

_REFERENCE = "#/components/schemas/{model}"


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class Error(BaseModel):
    error: ErrorDetail


def _content(model: type[BaseModel]) -> dict[str, Any]:
    return {"application/json": {"schema": model.model_json_schema(ref_template=_REFERENCE)}}


def takes(body: type[BaseModel], streams: bool = False) -> dict[str, Any]:
    stream: dict[str, Any] = {"responses": {"200": {"content": {"text/event-stream": {}}}}} if streams else {}
    return {"requestBody": {"required": True, "content": _content(body)}, **stream}


def complete(app: FastAPI, is_open: Callable[[str], bool]) -> None:
    """Adds the errors, the key, and the schemas that the bodies refer to."""
    document = app.openapi()
    components = document.setdefault("components", {})
    components["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = {"description": "An error", "content": _content(Error)}
            operation["security"] = [] if is_open(path) else [{"key": []}]
            for holder in filter(None, (operation.get("requestBody"), operation["responses"]["default"])):
                components.setdefault("schemas", {}).update(
                    holder["content"]["application/json"]["schema"].pop("$defs", {})
                )
