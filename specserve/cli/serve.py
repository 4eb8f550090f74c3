from dataclasses import replace
from typing import Annotated, Any

from typer import Argument, Option

from specserve.cli.common import plain_failures, read_settings, with_engine_flags


@with_engine_flags
def serve(
    model: Annotated[str | None, Argument(help="A hub id or a folder.")] = None,
    host: Annotated[str | None, Option(help="Default: 127.0.0.1.")] = None,
    port: Annotated[int | None, Option(help="Default: 8000.")] = None,
    served_model_name: Annotated[list[str] | None, Option(help="The model's name in the API. Repeatable.")] = None,
    max_waiting_requests: Annotated[int | None, Option(help="Past this queue, answer 429. Default: 1024.")] = None,
    stall_timeout: Annotated[int | None, Option(help="Seconds for a step before /health fails. Default: 120.")] = None,
    shutdown_timeout: Annotated[int | None, Option(help="Seconds to drain after SIGTERM. Default: 10.")] = None,
    require_gate: Annotated[
        bool | None, Option(help="Start only on a PASS of `specserve eval` for these weights and settings.")
    ] = None,
    gate_record: Annotated[str | None, Option(metavar="PATH", help="Default: beside the model.")] = None,
    override_gate: Annotated[
        str | None, Option(metavar="REASON", help="Serve without a PASS. Logged, and shown in /metrics.")
    ] = None,
    **flags: Any,
) -> None:
    """Serve a model behind the OpenAI API."""
    from specserve.server import lifecycle
    from specserve.server.engine_client import EngineGoneError
    from specserve.server.metrics import GateStatus

    flags.update(
        model=model,
        host=host,
        port=port,
        served_model_name=served_model_name or None,
        max_waiting_requests=max_waiting_requests,
        stall_timeout=stall_timeout,
        shutdown_timeout=shutdown_timeout,
        require_gate=require_gate,
        gate_record=gate_record,
        override_gate=override_gate,
    )
    with plain_failures(EngineGoneError):
        config, server = read_settings(flags)
        gate = GateStatus()
        if server.is_gated:
            from specserve_eval.admission import admit

            admission = admit(config, server.gate_record, server.override_gate)
            gate = GateStatus(admission.plan, None if admission.plan else server.override_gate)
            # A hub id could come to mean other weights before the engine asks for them.
            server.served_model_name = server.model_names(config.model)
            config = replace(config, model=str(admission.folder))
        lifecycle.serve(config, server, gate)
