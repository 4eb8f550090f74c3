"""TLS, CORS, the root path and tracing."""

import json
import socket
import ssl
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import httpx
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from specserve.deploy.deploy_file import read_deploy_file
from specserve.errors import ConfigError
from specserve.server import admin_client
from specserve.server.http.connections import raise_open_files_limit
from specserve.server.lifecycle import _DrainingServer
from specserve.server.settings import TLS_SETTINGS, ServerConfig, split_settings
from tests.support.engines import HI, Rig
from tests.support.local_service import LocalService, local_service
from tests.support.servers import free_port, running_server, wait_until

KEY = {"Authorization": "Bearer sk-a"}
SHORT = {"messages": HI, "max_tokens": 3, "ignore_eos": True}
OPEN_FILES = 256


@pytest.fixture(scope="module")
def rig(tiny):
    return Rig(tiny)


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    """A certificate with its key. It is its own authority, and serves the client too."""
    path = tmp_path_factory.mktemp("tls") / "both.pem"
    request = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test -keyout - -out -"
    made = subprocess.run([*request.split(), "-addext", "subjectAltName=IP:127.0.0.1"], capture_output=True, check=True)
    path.write_bytes(made.stdout)
    return str(path)


def trusting(pem, shows_certificate=True):
    context = ssl.create_default_context(cafile=pem)
    if shows_certificate:
        context.load_cert_chain(pem)
    return context


@pytest.fixture(scope="module")
def secure(endless, pem):
    """Its collector is dead."""
    flags = ["--ssl-certfile", pem, "--ssl-keyfile", pem, "--ssl-ca-certs", pem, "--ssl-cert-reqs", 2]
    flags += ["--root-path", "/llm", "--api-key", "sk-a", "--max-model-len", 512]
    flags += ["--otlp-traces-endpoint", f"grpc://127.0.0.1:{free_port()}"]
    launcher = ["sh", "-c", f'ulimit -n {OPEN_FILES} && {admin_client.ADMIN_KEY_VARIABLE}=admin exec "$@"', "sh"]
    with running_server(endless, *flags, wait=False, launcher=launcher, is_forked=False) as server:
        server.url = f"https://127.0.0.1:{server.port}/llm"
        server.http.close()
        server.http = httpx.Client(base_url=server.url, verify=trusting(pem), headers=KEY, timeout=30)
        wait_until(lambda: server.health() == 200)
        yield server
        server.http.close()
        server.process.terminate()
        assert server.process.wait(10) == 0
        assert "Traceback" not in server.log()


def test_streams_and_the_admin_client_work_over_tls_under_a_root_path(secure, pem, monkeypatch):
    stream = secure.http.post("/v1/messages", json=SHORT | {"stream": True, "max_tokens": 200})
    assert '"output_tokens":200' in stream.text and stream.text.endswith('{"type":"message_stop"}\n\n')
    assert f"at {secure.url}/v1" in secure.log()
    monkeypatch.setenv(admin_client.ADMIN_KEY_VARIABLE, "admin")
    monkeypatch.setenv(admin_client.CERTIFICATE_VARIABLE, pem)
    with pytest.raises(ConfigError, match="CERTIFICATE_VERIFY_FAILED"):
        admin_client.ask(secure.url, "drafters")
    monkeypatch.setenv("SSL_CERT_FILE", pem)
    assert admin_client.ask(f"{secure.url}/v1", "drafters")["version"] == 1


def test_failed_and_unfinished_handshakes_and_silent_clients_do_not_use_up_the_connections(secure, pem):
    raise_open_files_limit()
    for url, context in ((secure.url, trusting(pem, False)), (secure.url.replace("https", "http"), trusting(pem))):
        with pytest.raises(httpx.TransportError):
            httpx.get(f"{url}/health", verify=context)
    context, address = trusting(pem), ("127.0.0.1", secure.port)
    for _ in range(OPEN_FILES):
        socket.create_connection(address).close()
    for wrap in (lambda plain: plain, lambda plain: context.wrap_socket(plain, server_hostname=address[0])):
        with ExitStack() as held:
            for _ in range(OPEN_FILES * 3 // 4):
                held.enter_context(wrap(socket.create_connection(address, timeout=20)))
            assert httpx.get(f"{secure.url}/health", verify=context, timeout=20).status_code == 200


def test_a_certificate_that_cannot_be_used_is_named(rig, pem, tmp_path):
    for settings in ({"ssl_certfile": str(tmp_path / "absent")}, {"ssl_certfile": pem, "ssl_ciphers": "nonsense"}):
        with pytest.raises(ConfigError, match=f"cannot use TLS with .*{list(settings)[-1]}="):
            _DrainingServer(LocalService(rig, **settings), None)


@pytest.mark.parametrize(
    "settings",
    [
        {"ssl_keyfile": "key.pem"},
        {"ssl_certfile": None},
        {"ssl_cert_reqs": 2, "ssl_certfile": "chain.pem"},
        {"allowed_origins": "example.com"},
        {"allowed_origins": '["https://a.example"'},
        {"allowed_headers": ["a\r\nb"]},
        {"root_path": "llm"},
    ],
    ids=str,
)
def test_a_setting_that_would_silently_do_nothing_is_refused(settings):
    with pytest.raises(ConfigError, match=next(iter(settings)).replace("_", ".")):
        split_settings({"model": "m", **settings}, "the file")


def test_a_deploy_file_sets_them_for_its_endpoint(tmp_path):
    endpoint = {"ssl_certfile": "a.pem", "allowed_origins": ["*"], "root_path": "/llm", "response_store_ttl": 5}
    (file := tmp_path / "deploy.json").write_text(json.dumps(endpoint | {"models": {"chat": {"model": "m"}}}))
    assert read_deploy_file(str(file), {})[1] == ServerConfig(**endpoint)


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_the_same_paths_are_open_with_and_without_the_root_path(rig, prefix):
    with local_service(rig, root_path="/llm/", api_key="sk-a") as service:
        paths = ("/health", "/dashboard", "/dashboard/data", "/v1/models", "/llm/llm/health")
        assert [service.http.get(prefix + path).status_code for path in paths] == [200, 200, 401, 401, 401]
        assert service.http.post(f"{prefix}/v1/messages").json()["type"] == "error"
        assert service.http.post(f"{prefix}/v1/chat/completions", json=SHORT, headers=KEY).is_success
        assert "embeddings" in service.http.post(f"{prefix}/v1/embeddings", headers=KEY).text
        assert service.http.get(f"{prefix}/openapi.json", headers=KEY).json()["servers"] == [{"url": "/llm"}]


def test_cors_is_off_until_origins_are_listed_and_a_preflight_needs_no_key(rig):
    def preflight(service, origin, method="POST"):
        asked = {"Access-Control-Request-Method": method, "Access-Control-Request-Headers": "x-api-key"}
        answer = service.http.options("/v1/messages", headers={"Origin": origin, **asked})
        return answer.is_success and answer.headers["access-control-allow-origin"]

    with local_service(rig) as service:
        assert not preflight(service, "https://a.example")
    settings = {"allowed_origins": '["https://A.example/"]', "allowed_methods": "post", "allow_credentials": True}
    with local_service(rig, api_key="sk-a", **settings) as service:
        assert preflight(service, "https://a.example") == "https://a.example"
        assert not preflight(service, "https://b.example") and not preflight(service, "https://a.example", "DELETE")
        for key, status in (({}, 401), (KEY, 200)):
            headers = {"Origin": "https://a.example", **key}
            answer = service.http.post("/v1/messages", json=SHORT | {"stream": True}, headers=headers)
            assert (answer.status_code, answer.headers["access-control-allow-origin"]) == (status, headers["Origin"])
            assert answer.headers["access-control-allow-credentials"] == "true"


@contextmanager
def grpc_collector(exports):
    class Collector(trace_service_pb2_grpc.TraceServiceServicer):
        def Export(self, request, context):
            exports.append(request)
            return trace_service_pb2.ExportTraceServiceResponse()

    server = grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(Collector(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    try:
        yield f"grpc://127.0.0.1:{port}"
    finally:
        server.stop(0)


@contextmanager
def http_collector(exports):
    class Collector(BaseHTTPRequestHandler):
        def do_POST(self):
            content = self.rfile.read(int(self.headers["content-length"]))
            exports.append(trace_service_pb2.ExportTraceServiceRequest.FromString(content))
            self.send_response(200)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Collector) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1/traces"


@pytest.mark.parametrize(("protocol", "collector"), [("grpc", grpc_collector), ("http/protobuf", http_collector)])
def test_a_span_joins_the_clients_trace_and_holds_no_text(rig, monkeypatch, protocol, collector):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", protocol)
    exports, trace, parent, before = [], "ab" * 16, "cd" * 8, time.time_ns()
    body = SHORT | {"messages": [{"role": "user", "content": "Otters"}], "user": "Otters", "top_p": 0.5}
    with (
        collector(exports) as endpoint,
        local_service(rig, otlp_traces_endpoint=endpoint) as service,
        service.tracing.running(),
    ):
        answer, *_ = (
            service.http.post("/v1/chat/completions", json=body, headers={"traceparent": header})
            for header in (f"00-{trace}-{parent}-01", f"00-{trace}-{parent}-00", "damaged")
        )
        service.http.get("/v1/models")
    joined, alone = (span for export in exports for span in export.resource_spans[0].scope_spans[0].spans)
    assert (joined.name, joined.trace_id.hex(), joined.parent_span_id.hex()) == ("llm_request", trace, parent)
    assert alone.parent_span_id == b""
    assert before < joined.start_time_unix_nano < joined.end_time_unix_nano < time.time_ns()
    values = {one.key.removeprefix("gen_ai."): one.value.ListFields()[0][1] for one in joined.attributes}
    usage = answer.json()["usage"]
    assert (values["usage.prompt_tokens"], values["usage.completion_tokens"]) == (usage["prompt_tokens"], 3)
    assert (values["request.id"], values["request.top_p"]) == (answer.headers["x-request-id"], 0.5)
    assert 0 < values["latency.time_in_model_prefill"] < values["latency.time_to_first_token"] < values["latency.e2e"]
    assert "Otters" not in str(exports)


def test_an_unknown_protocol_is_refused(rig, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL", "http/json")
    with pytest.raises(ConfigError, match="grpc or http/protobuf"):
        LocalService(rig, otlp_traces_endpoint="http://127.0.0.1:1")


def test_a_bad_tracestate_stays_out_of_the_log(rig, caplog):
    headers = {"traceparent": f"00-{'ab' * 16}-{'cd' * 8}-00", "tracestate": "Otters float"}
    with (
        local_service(rig, otlp_traces_endpoint=f"grpc://127.0.0.1:{free_port()}") as service,
        service.tracing.running(),
    ):
        assert service.http.post("/v1/chat/completions", json=SHORT, headers=headers).is_success
    assert "Otters" not in caplog.text


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"ssl_certfile": "chain.pem", "ssl_ca_certs": "ca.pem"}, "clients need no certificate"),
        ({"allow_credentials": True}, "CORS is off"),
        ({"allow_credentials": True, "allowed_origins": ["*"]}, "any web page"),
    ],
)
def test_settings_that_mislead_get_a_warning(settings, words):
    (warning,) = ServerConfig(**settings).warnings()
    assert words in warning
    assert not list(ServerConfig().warnings())


@pytest.mark.parametrize("name", TLS_SETTINGS)
@pytest.mark.parametrize("blank", [None, "", " "])
def test_a_blank_tls_setting_in_a_deploy_file_is_refused(tmp_path, name, blank):
    (file := tmp_path / "deploy.json").write_text(json.dumps({name: blank, "models": {"chat": {"model": "m"}}}))
    with pytest.raises(ConfigError, match="blank"):
        read_deploy_file(str(file), {})
