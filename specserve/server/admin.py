"""The admin key, and the routes behind `specserve drafter`."""

import hmac
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from fastapi import APIRouter, Depends, Request

from specserve.config.speculation import DrafterSource
from specserve.errors import ConfigError
from specserve.server.admin_client import ADMIN_KEY_VARIABLE
from specserve.server.api.schemas import Body
from specserve.server.engine_client.drafter_loads import DrafterLoads
from specserve.server.http.bodies import Bodies
from specserve.server.http.errors import ApiError
from specserve.server.http.keys import bearer, digest
from specserve.server.settings import ServerConfig


class HasDrafters(Protocol):
    config: ServerConfig

    @property
    def all_drafters(self) -> Sequence[DrafterLoads]: ...

    def drafters_of(self, model: str | None, variant: str | None) -> DrafterLoads: ...


class DrafterOrder(Body):
    drafter: str | None = None
    method: str = "auto"
    variant: str | None = None


@contextmanager
def refusing() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        raise ApiError(409, str(error), code="refused") from error


def drafter_routes(service: HasDrafters) -> APIRouter:
    """Any route that is added to them needs the key too."""
    key, bodies = os.environ.get(ADMIN_KEY_VARIABLE, "").strip(), Bodies(service.config.client_timeout)

    async def check_key(request: Request) -> None:
        if not key:
            raise ApiError(403, f"the admin routes are off: the server was started without {ADMIN_KEY_VARIABLE}")
        if not hmac.compare_digest(digest(bearer(request.headers.get("authorization", ""))), digest(key)):
            raise ApiError(401, f"this needs the server's {ADMIN_KEY_VARIABLE}", code="invalid_api_key")

    router = APIRouter(prefix="/admin", dependencies=[Depends(check_key)], include_in_schema=False)

    @router.get("/drafters")
    async def status() -> dict[str, Any]:
        return {"version": 1, "variants": [drafters.status() for drafters in service.all_drafters]}

    @router.post("/drafters")
    async def load(request: Request) -> dict[str, Any]:
        async with bodies.reading(request) as content:
            order = DrafterOrder.parse(content)
        with refusing():
            source = DrafterSource(order.drafter, order.method)
            return {"version": 1, "engines": await service.drafters_of(order.model, order.variant).load(source)}

    return router
