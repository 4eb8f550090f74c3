from typing import Annotated, Any

from typer import Argument

from specserve.cli.common import plain_failures, read_settings
from specserve.cli.flags import with_server_flags


@with_server_flags
def serve(model: Annotated[str | None, Argument(help="A hub id or a folder.")] = None, **flags: Any) -> None:
    """Serve a model behind the OpenAI API."""
    from specserve.server import lifecycle
    from specserve.server.engine_client.link import EngineGoneError
    from specserve.server.monitoring.metrics import GateStatus

    with plain_failures(EngineGoneError):
        config, server = read_settings({"model": model, **flags})
        gate = GateStatus()
        if server.is_gated:
            from specserve_eval.admission import admit

            admission = admit(config, server.gate_record, server.override_gate, server.chat, server.gate)
            gate = GateStatus(admission.plan, None if admission.plan else server.override_gate)
            server.served_model_name = server.model_names(config.model)
            config = admission.config
        lifecycle.serve(config, server, gate)
