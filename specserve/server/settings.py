"""The settings of `specserve serve` that do not concern the engine."""

from collections.abc import Callable, Mapping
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
PROTECTIONS = ("api_key", "api_key_file", "require_gate", "gate", "gate_record")


def _reason(name: str, value: object) -> str:
    reason = text(name, value).strip()
    if not (0 < len(reason) <= MAX_REASON_CHARACTERS and reason.isprintable()):
        raise ConfigError(f"{name} needs a reason: one line of 1 to {MAX_REASON_CHARACTERS} characters")
    return reason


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

    def __post_init__(self) -> None:
        check_settings(self)
        if self.gate is not None and self.require_gate is False:
            raise ConfigError("gate names a gate to require, but require_gate is off; leave one of them out")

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
