"""One OpenTelemetry span for each call that reached the queue, under vLLM's names. No span holds a client's text."""

import logging
import os
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry.sdk.resources import SERVICE_NAME, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor, SpanExporter
from opentelemetry.trace import SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from specserve.errors import ConfigError
from specserve.server.engine_client.request_state import RequestState
from specserve.server.http.gateway import Exchange

_PROTOCOL_VARIABLES = ("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "OTEL_EXPORTER_OTLP_PROTOCOL")
_SECONDS_TO_FLUSH = 2


def _exporter(endpoint: str) -> SpanExporter:
    protocol = next(filter(None, map(os.environ.get, _PROTOCOL_VARIABLES)), "grpc")
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(endpoint)
    raise ConfigError(f"{_PROTOCOL_VARIABLES[0]} must be grpc or http/protobuf, got {protocol!r}")


class Tracing:
    """A thread exports the spans from a bounded queue, so no request waits for the collector."""

    def __init__(self, endpoint: str) -> None:
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)  # it quotes a client's bad tracestate
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "specserve"}))
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(_exporter(endpoint)))
        self._tracer = self._provider.get_tracer("specserve")

    @contextmanager
    def running(self) -> Iterator[None]:
        try:
            yield
        finally:
            # The exporter would retry a dead collector for longer than a shutdown may take.
            flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
            flushing.start()
            flushing.join(_SECONDS_TO_FLUSH)

    def record(self, exchange: Exchange) -> None:
        if not (exchange.request_state and exchange.model):
            return
        attributes: dict[str, Any] = _attributes(exchange.request_state) | {
            "gen_ai.request.id": exchange.id,
            "gen_ai.response.model": exchange.request_state.requests[0].lora or exchange.model.name,
            "gen_ai.latency.e2e": exchange.ended - exchange.arrived,
            "http.route": exchange.route,
            "http.response.status_code": exchange.status,
        }
        start = time.time_ns() - round((time.monotonic() - exchange.arrived) * 1e9)
        parent = TraceContextTextMapPropagator().extract(exchange.trace_headers)
        span = self._tracer.start_span("llm_request", parent, SpanKind.SERVER, attributes, start_time=start)
        if exchange.status >= 400:
            span.set_attribute("error.type", exchange.code or str(exchange.status))
        if exchange.status >= 500:
            span.set_status(StatusCode.ERROR)
        span.end()


def _attributes(state: RequestState) -> dict[str, Any]:
    params = state.requests[0].params
    attributes = {
        "gen_ai.usage.prompt_tokens": state.prompt_tokens,
        "gen_ai.usage.completion_tokens": state.generated_tokens,
        "gen_ai.usage.num_sequences": len(state.choices),
        **{f"gen_ai.request.{name}": getattr(params, name) for name in ("max_tokens", "temperature", "top_p", "n")},
    }
    phases = {
        "time_in_queue": (state.queued, state.started),
        "time_to_first_token": (state.arrived, state.first_token),
        "time_in_model_prefill": (state.started, state.first_token),
        "time_in_model_decode": (state.first_token, state.last_token),
        "time_in_model_inference": (state.started, state.last_token),
    }
    return attributes | {f"gen_ai.latency.{name}": end - start for name, (start, end) in phases.items() if end}
