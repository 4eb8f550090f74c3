"""The routes behind `specserve rollout`."""

import hmac
import os
from typing import Any, Literal

from fastapi import APIRouter, Depends, Request

from specserve.deploy.client import ADMIN_KEY_VARIABLE
from specserve.deploy.deploy_file import Exposure, check_label
from specserve.deploy.front import Front
from specserve.errors import ConfigError
from specserve.server.api.schemas import Body
from specserve.server.http.bodies import Bodies
from specserve.server.http.errors import ApiError
from specserve.server.http.keys import bearer, digest


class Order(Body):
    action: Literal["start", "promote", "rollback"]
    name: str | None = None
    settings: dict[str, Any] | None = None
    split: float | None = None
    shadow: float | None = None


def admin_routes(front: Front) -> APIRouter:
    key, bodies = os.environ.get(ADMIN_KEY_VARIABLE, "").strip(), Bodies(front.config.client_timeout)

    async def check_key(request: Request) -> None:
        if not key:
            raise ApiError(403, f"rollouts are off: the deployment was started without {ADMIN_KEY_VARIABLE}")
        if not hmac.compare_digest(digest(bearer(request.headers.get("authorization", ""))), digest(key)):
            raise ApiError(401, f"this needs the deployment's {ADMIN_KEY_VARIABLE}", code="invalid_api_key")

    router = APIRouter(prefix="/admin", dependencies=[Depends(check_key)], include_in_schema=False)

    @router.get("/rollouts")
    async def status() -> dict[str, Any]:
        return {"version": 1, "models": front.status()}

    @router.post("/rollouts")
    async def act(request: Request) -> dict[str, Any]:
        async with bodies.reading(request) as content:
            order = Order.parse(content)
        try:
            traffic = front.traffic(order.model or "")
            if order.action == "start":
                label = None if order.name is None else check_label(order.name)
                await traffic.start(label, order.settings or {}, Exposure.read(order.split, order.shadow))
            elif order.action == "promote":
                traffic.promote("by command")
            elif traffic.challenger:
                traffic.roll_back("by command")
            else:
                await traffic.undo_promotion("by command")
        except ConfigError as error:
            raise ApiError(409, str(error), code="refused") from error
        return await status()

    return router
