"""A replica's engine process. It checks the gate itself, on the bytes and the device that it is about to use."""

import os
import threading
from dataclasses import dataclass, field

from specserve.config.engine import EngineConfig
from specserve.config.lora import PinnedAdapter
from specserve.config.speculation import DrafterSource
from specserve.errors import CheckpointError, ConfigError, GateError
from specserve.process.children import connection_to_parent
from specserve.process.garbage import long_lived_objects
from specserve.process.logs import log_to_stderr
from specserve.server import engine_process
from specserve.server.engine_client.messages import Credentials, StartupFailure
from specserve.server.engine_client.wire import MessageWriter
from specserve.server.settings import ChatSettings, ServerConfig


@dataclass(frozen=True)
class Orders:
    config: EngineConfig
    log_format: str
    is_gated: bool
    gate_record: str | None
    override_gate: str | None
    drafter: DrafterSource | None = None  # that has replaced the configured one
    chat: ChatSettings = field(default_factory=ChatSettings)
    gate: str | None = None

    @classmethod
    def of(cls, config: EngineConfig, server: ServerConfig) -> "Orders":
        gating = server.is_gated, server.gate_record, server.override_gate
        return cls(config, server.log_format, *gating, chat=server.chat, gate=server.gate)


def _check(orders: Orders) -> tuple[EngineConfig, Credentials]:
    from specserve.startup.model_plan import ModelPlan
    from specserve_eval.admission import admit
    from specserve_eval.fingerprint import digest, identify, pin

    config, passed_plan = orders.config, None
    if orders.is_gated:
        admission = admit(config, orders.gate_record, orders.override_gate, orders.chat, orders.gate)
        config, identity, passed_plan = admission.config, admission.identity, admission.plan
    elif config.has_dummy_weights:
        return config, Credentials("dummy", "", None, os.getpid())
    else:
        target = ModelPlan.for_target(config)
        identity = identify(config, target, orders.chat)
        config = pin(config, target, target.checkpoint.tokenizer.templates)
    fingerprint = identity.fingerprint
    if config.lora_modules:  # replicas of one variant must have the same adapters too
        pinned = config.lora_modules.items()
        fingerprint = digest(
            [fingerprint, {name: one.digest for name, one in pinned if isinstance(one, PinnedAdapter)}]
        )
    return config, Credentials(fingerprint, identity.backend, passed_plan, os.getpid())


def _end_with_the_replica() -> None:
    os.read(0, 1)  # the replica holds the other end
    os._exit(0)


def main() -> None:
    threading.Thread(target=_end_with_the_replica, daemon=True).start()
    front = connection_to_parent()
    orders = front.recv()
    log_to_stderr(orders.log_format)
    try:
        with long_lived_objects():
            config, credentials = _check(orders)
    except (ConfigError, CheckpointError, GateError) as error:
        MessageWriter(front).send(StartupFailure(str(error)))
        return
    MessageWriter(front).send(credentials)
    engine_process.run(front, config, orders.log_format, orders.drafter)


if __name__ == "__main__":
    main()
