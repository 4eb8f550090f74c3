"""The routes behind `specserve rollout`."""

from typing import Any, Literal

from fastapi import APIRouter, Request

from specserve.deploy.deploy_file import Exposure, check_label
from specserve.deploy.front import Front
from specserve.server.admin import drafter_routes, refusing
from specserve.server.api.schemas import Body
from specserve.server.http.bodies import Bodies


class Order(Body):
    action: Literal["start", "promote", "rollback"]
    name: str | None = None
    settings: dict[str, Any] | None = None
    split: float | None = None
    shadow: float | None = None


def admin_routes(front: Front) -> APIRouter:
    router, bodies = drafter_routes(front), Bodies(front.config.client_timeout)

    @router.get("/rollouts")
    async def status() -> dict[str, Any]:
        return {"version": 1, "models": front.status()}

    @router.post("/rollouts")
    async def act(request: Request) -> dict[str, Any]:
        async with bodies.reading(request) as content:
            order = Order.parse(content)
        with refusing():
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
        return await status()

    return router
