"""The settings of `specserve serve` that do not concern the engine."""

import json
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Annotated, Any

from specserve.chat.reasoning import REASONING_PARSERS
from specserve.chat.tool_formats import TOOL_PARSERS
from specserve.config import vllm_settings
from specserve.config.checks import mapping, refuse_blank, refuse_unknown, text
from specserve.config.engine import EngineConfig
from specserve.config.setting import Setting, check_settings, checked_later, declared, integer_in, one_of, switch
from specserve.errors import ConfigError
from specserve.files.traffic import MAX_REQUEST_BYTES

MAX_REASON_CHARACTERS = 500
TLS_SETTINGS = ("ssl_keyfile", "ssl_certfile", "ssl_ca_certs", "ssl_cert_reqs", "ssl_ciphers")
PROTECTIONS = ("api_key", "api_key_file", "require_gate", "gate", "gate_record", *TLS_SETTINGS)


def _reason(name: str, value: object) -> str:
    reason = text(name, value).strip()
    if not (0 < len(reason) <= MAX_REASON_CHARACTERS and reason.isprintable()):
        raise ConfigError(f"{name} needs a reason: one line of 1 to {MAX_REASON_CHARACTERS} characters")
    return reason


def _header_words(name: str, value: object) -> list[str]:
    """A list, or its JSON as in vLLM, or one word."""
    words = value
    if isinstance(value, str):
        try:
            words = json.loads(value) if value.lstrip().startswith("[") else [value]
        except (ValueError, RecursionError) as error:
            raise ConfigError(f"{name} is not valid JSON: {error}") from error
    if not (isinstance(words, list) and all(isinstance(one, str) and re.fullmatch("[!-+.-~-]+", one) for one in words)):
        raise ConfigError(f"{name} must be a JSON list of words without spaces or commas, got {reprlib.repr(value)}")
    return words


def _origins(name: str, value: object) -> list[str]:
    """As a browser sends them, since anything else would silently match nothing."""
    origins = [origin.lower().removesuffix("/") for origin in _header_words(name, value)]
    for origin in origins:
        if not re.fullmatch(r"\*|null|[a-z][a-z0-9+.-]*://[^/*]+", origin):
            raise ConfigError(f"{name} takes * or origins such as https://example.com, got {reprlib.repr(origin)}")
    return origins


def _root_path(name: str, value: object) -> str:
    if not (isinstance(value, str) and re.fullmatch(r"(/[\w.~:@+-]+)*/?", value, re.ASCII)):
        raise ConfigError(f"{name} must be a path such as /llm, got {reprlib.repr(value)}")
    return value.removesuffix("/")


@dataclass(frozen=True)
class ChatSettings:
    """Those of the server's settings that shape a chat's prompt and the reading of its reply. The gate needs them."""

    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    reasoning_parser: str | None = None
    tool_call_parser: str | None = None

    @classmethod
    def names(cls) -> list[str]:
        return [one.name for one in fields(cls)]


@dataclass
class ServerConfig:
    host: Annotated[str, Setting(text, "ADDRESS", "The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Setting(integer_in(0, 65535), "N", "The port to listen on.")] = 8000
    served_model_name: Annotated[
        str | list[str] | None,
        Setting(
            checked_later,
            "NAME",
            "The name of the model in the API. Default: the model's hub id or folder.",
            repeatable=True,
        ),
    ] = None
    max_waiting_requests: Annotated[
        int,
        Setting(
            integer_in(0, 2**20), "N", "The maximum number of requests in the queue. Further requests get HTTP 429."
        ),
    ] = 1024
    stall_timeout: Annotated[
        int, Setting(integer_in(1, 86400), "SECONDS", "The engine is restarted if one step takes longer than this.")
    ] = 120
    shutdown_timeout: Annotated[
        int, Setting(integer_in(0, 86400), "SECONDS", "The time that running requests get to finish after SIGTERM.")
    ] = 10
    require_gate: Annotated[
        bool | None, switch("Start only if `specserve eval` has recorded a PASS for these weights and settings.")
    ] = None
    gate_record: Annotated[
        str | None, Setting(text, "PATH", "The gate record to check. Default: the one beside the model.")
    ] = None
    override_gate: Annotated[
        str | None, Setting(_reason, "REASON", "Serve even without a PASS. The reason is logged and shown in /metrics.")
    ] = None
    queue_timeout: Annotated[
        int, Setting(integer_in(1, 86400), "SECONDS", "The maximum time that a request may wait in the queue.")
    ] = 300
    client_timeout: Annotated[
        int,
        Setting(
            integer_in(1, 3600),
            "SECONDS",
            "The maximum time that a client may take to send its request body, or to resume reading the response.",
        ),
    ] = 60
    api_key: Annotated[
        str | list[str] | None,
        Setting(
            checked_later,
            "KEY",
            "Require this API key. Default: the environment variable SPECSERVE_API_KEY or VLLM_API_KEY.",
            repeatable=True,
        ),
    ] = field(default=None, repr=False)
    api_key_file: Annotated[
        str | None,
        Setting(
            text,
            "FILE",
            "A file with one API key per line, or a YAML file that gives each key its rate limits and its highest "
            "priority.",
        ),
    ] = None
    public_metrics: Annotated[bool, switch("Serve /metrics without an API key.")] = False
    tool_call_parser: Annotated[
        str | None,
        Setting(
            one_of(*TOOL_PARSERS),
            "NAME",
            f"The format of the model's tool calls: {', '.join(TOOL_PARSERS)}. Default: detected from the chat "
            "template.",
        ),
    ] = None
    reasoning_parser: Annotated[
        str | None,
        Setting(
            one_of(*REASONING_PARSERS),
            "NAME",
            f"The format of the model's reasoning: {', '.join(REASONING_PARSERS)}. Those of Gemma 4 and gpt-oss are "
            "detected from the chat template. Otherwise, without a parser, the reasoning stays in the content.",
        ),
    ] = None
    default_chat_template_kwargs: Annotated[
        dict[str, Any],
        Setting(mapping, "JSON", "Default variables for the chat template. A request's own variables override them."),
    ] = field(default_factory=dict)
    record_traffic: Annotated[
        str | None,
        Setting(
            text,
            "DIR",
            "Store a sample of users' prompts and replies in this folder, for training a drafter, calibration and "
            "the gate.",
        ),
    ] = None
    traffic_max_requests: Annotated[
        int, Setting(integer_in(1, 100_000), "N", "The maximum number of requests that --record-traffic keeps.")
    ] = 10_000
    traffic_max_bytes: Annotated[
        int,
        Setting(integer_in(MAX_REQUEST_BYTES, 2**40), "BYTES", "The maximum size of all that --record-traffic keeps."),
    ] = 256 << 20
    log_format: Annotated[str, Setting(one_of("text", "json"), "NAME", "The format of the log: text or json.")] = "text"
    disable_log_stats: Annotated[bool, switch("Do not log statistics every ten seconds.")] = False
    gate: Annotated[
        str | None,
        Setting(
            text, "FILE", "Start only on a PASS from a plan that is at least as strict as this gate file or preset."
        ),
    ] = None
    ssl_certfile: Annotated[str | None, Setting(text, "FILE", "Serve HTTPS with this certificate chain.")] = None
    ssl_keyfile: Annotated[
        str | None, Setting(text, "FILE", "The certificate's private key, if it is not in the same file.")
    ] = None
    ssl_ca_certs: Annotated[
        str | None, Setting(text, "FILE", "The authorities that may sign the certificates of clients.")
    ] = None
    ssl_cert_reqs: Annotated[
        int, Setting(integer_in(0, 2), "N", "A client's certificate is ignored (0), optional (1) or required (2).")
    ] = 0
    ssl_ciphers: Annotated[
        str | None, Setting(text, "CIPHERS", "The cipher suites for TLS 1.2, in OpenSSL's notation.")
    ] = None
    allowed_origins: Annotated[
        list[str], Setting(_origins, "JSON", "The origins whose web pages may call the server (CORS). Default: none.")
    ] = field(default_factory=list)
    allowed_methods: Annotated[
        list[str], Setting(_header_words, "JSON", "The HTTP methods that those pages may use. Default: all.")
    ] = field(default_factory=lambda: ["*"])
    allowed_headers: Annotated[
        list[str], Setting(_header_words, "JSON", "The headers that those pages may send. Default: all.")
    ] = field(default_factory=lambda: ["*"])
    allow_credentials: Annotated[bool, switch("Let those pages send cookies and client certificates.")] = False
    root_path: Annotated[
        str | None, Setting(_root_path, "PATH", "The prefix under which a proxy publishes the server, such as /llm.")
    ] = None
    otlp_traces_endpoint: Annotated[
        str | None, Setting(text, "URL", "Send an OpenTelemetry span for each request to this collector.")
    ] = None
    response_store_bytes: Annotated[
        int,
        Setting(
            integer_in(0, 2**40),
            "BYTES",
            "The memory for stored responses, which the API keys share equally. 0 stores none.",
        ),
    ] = 256 << 20
    response_store_entries: Annotated[
        int, Setting(integer_in(1, 10**7), "N", "The maximum number of stored responses for each API key.")
    ] = 10_000
    response_store_ttl: Annotated[
        int, Setting(integer_in(1, 30 * 86400), "SECONDS", "The time for which a response is stored.")
    ] = 3600

    def __post_init__(self) -> None:
        check_settings(self)
        if not self.ssl_certfile and (given := [name for name in TLS_SETTINGS if getattr(self, name)]):
            raise ConfigError(f"{given[0]} needs ssl_certfile; without it the server would use plain HTTP")
        if self.ssl_cert_reqs and not self.ssl_ca_certs:
            raise ConfigError("ssl_cert_reqs needs ssl_ca_certs, the authorities that sign the clients' certificates")
        if self.gate is not None and self.require_gate is False:
            raise ConfigError("gate names a gate to require, but require_gate is off; leave one of them out")

    def warnings(self) -> Iterator[str]:
        """About settings that vLLM takes too, but that are unlikely to do what was meant."""
        if self.ssl_ca_certs and not self.ssl_cert_reqs:
            yield "--ssl-ca-certs has no effect without --ssl-cert-reqs, so clients need no certificate"
        if not self.allowed_origins and (
            self.allow_credentials or self.allowed_methods != ["*"] or self.allowed_headers != ["*"]
        ):
            yield "CORS is off, and its other settings have no effect, until --allowed-origins lists an origin"
        if self.allow_credentials and "*" in self.allowed_origins:
            yield "With --allow-credentials for every origin, any web page can act with its visitors' credentials"

    @property
    def is_gated(self) -> bool:
        """Whoever names a record or a gate expects it to be checked."""
        has_record = self.gate_record is not None and self.require_gate is not False
        return bool(self.require_gate or has_record or self.gate or self.override_gate)

    @property
    def chat(self) -> ChatSettings:
        return ChatSettings(**{name: getattr(self, name) for name in ChatSettings.names()})

    def model_names(self, model: str) -> list[str]:
        """The names that requests may use. Replies carry the first."""
        names = self.served_model_name or model
        return [text("served_model_name", name) for name in (names if isinstance(names, list) else [names])]


def split_chat_settings(settings: Mapping[str, Any]) -> tuple[ChatSettings, dict[str, Any]]:
    """Checks those, and returns the others as they are."""
    own = {name: settings[name] for name in ChatSettings.names() if settings.get(name) is not None}
    return ServerConfig(**own).chat, {name: one for name, one in settings.items() if name not in ChatSettings.names()}


def split_settings(
    settings: Mapping[str, Any], where: str, on_server: Callable[[ServerConfig], None] = lambda server: None
) -> tuple[EngineConfig, ServerConfig]:
    """`on_server` is called before the engine's settings are read, which may log."""
    own = list(declared(ServerConfig))
    refuse_unknown(f"setting in {where}", settings, [*EngineConfig.setting_names(), *own, *vllm_settings.NAMES])
    refuse_blank(settings, PROTECTIONS, where)
    on_server(server := ServerConfig(**{name: settings[name] for name in own if settings.get(name) is not None}))
    return EngineConfig.from_settings({name: value for name, value in settings.items() if name not in own}), server
