"""The settings of `specserve serve` that do not concern the engine."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

from specserve.chat.reasoning import REASONING_PARSERS
from specserve.chat.tool_formats import TOOL_PARSERS
from specserve.config import vllm_settings
from specserve.config.checks import (
    boolean,
    choice,
    integer,
    mapping,
    optional_text,
    refuse_blank,
    refuse_unknown,
    text,
)
from specserve.config.engine import EngineConfig
from specserve.errors import ConfigError

MAX_REASON_CHARACTERS = 500
PROTECTIONS = ("api_key", "api_key_file", "require_gate", "gate_record")


@dataclass
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | list[str] | None = None
    max_waiting_requests: int = 1024
    stall_timeout: int = 120
    shutdown_timeout: int = 10
    require_gate: bool | None = None
    gate_record: str | None = None
    override_gate: str | None = None
    queue_timeout: int = 300
    client_timeout: int = 60
    api_key: str | list[str] | None = field(default=None, repr=False)
    api_key_file: str | None = None
    public_metrics: bool = False
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    default_chat_template_kwargs: dict[str, Any] = field(default_factory=dict)
    log_format: str = "text"
    disable_log_stats: bool = False

    def __post_init__(self) -> None:
        self.host = text("host", self.host)
        self.port = integer("port", self.port, 0, 65535)
        self.max_waiting_requests = integer("max_waiting_requests", self.max_waiting_requests, 0, 2**20)
        self.stall_timeout = integer("stall_timeout", self.stall_timeout, 1, 86400)
        self.shutdown_timeout = integer("shutdown_timeout", self.shutdown_timeout, 0, 86400)
        self.require_gate = None if self.require_gate is None else boolean("require_gate", self.require_gate)
        self.gate_record = optional_text("gate_record", self.gate_record)
        self.queue_timeout = integer("queue_timeout", self.queue_timeout, 1, 86400)
        self.client_timeout = integer("client_timeout", self.client_timeout, 1, 3600)
        self.api_key_file = optional_text("api_key_file", self.api_key_file)
        boolean("public_metrics", self.public_metrics)
        boolean("disable_log_stats", self.disable_log_stats)
        for name, choices in (("tool_call_parser", TOOL_PARSERS), ("reasoning_parser", REASONING_PARSERS)):
            if (value := getattr(self, name)) is not None:
                setattr(self, name, choice(name, value, choices))
        self.default_chat_template_kwargs = mapping("default_chat_template_kwargs", self.default_chat_template_kwargs)
        self.log_format = choice("log_format", self.log_format, ("text", "json"))
        if self.override_gate is not None:
            self.override_gate = text("override_gate", self.override_gate).strip()
            if not (0 < len(self.override_gate) <= MAX_REASON_CHARACTERS and self.override_gate.isprintable()):
                raise ConfigError(f"override_gate needs a reason: one line of 1 to {MAX_REASON_CHARACTERS} characters")

    @property
    def is_gated(self) -> bool:
        """Whoever names a record expects it to be checked."""
        has_record = self.gate_record is not None and self.require_gate is not False
        return bool(self.require_gate or has_record or self.override_gate)

    def model_names(self, model: str) -> list[str]:
        """The names that requests may use. Replies carry the first."""
        names = self.served_model_name or model
        return [text("served_model_name", name) for name in (names if isinstance(names, list) else [names])]


def split_settings(
    settings: Mapping[str, Any], where: str, on_server: Callable[[ServerConfig], None] = lambda server: None
) -> tuple[EngineConfig, ServerConfig]:
    """`on_server` is called before the engine's settings are read, which may log."""
    own = [setting.name for setting in fields(ServerConfig)]
    refuse_unknown(f"setting in {where}", settings, [*EngineConfig.setting_names(), *own, *vllm_settings.NAMES])
    refuse_blank(settings, PROTECTIONS, where)
    on_server(server := ServerConfig(**{name: settings[name] for name in own if settings.get(name) is not None}))
    return EngineConfig.from_settings({name: value for name, value in settings.items() if name not in own}), server
