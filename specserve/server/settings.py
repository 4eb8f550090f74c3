"""The settings of `specserve serve` that concern the HTTP side."""

from dataclasses import dataclass

from specserve.config import integer, text


@dataclass
class ServerConfig:
    host: str = "127.0.0.1"
    port: int = 8000
    served_model_name: str | list[str] | None = None
    max_waiting_requests: int = 1024
    stall_timeout: int = 120
    shutdown_timeout: int = 10

    def __post_init__(self) -> None:
        self.host = text("host", self.host)
        self.port = integer("port", self.port, 0, 65535)
        self.max_waiting_requests = integer("max_waiting_requests", self.max_waiting_requests, 0, 2**20)
        self.stall_timeout = integer("stall_timeout", self.stall_timeout, 1, 86400)
        self.shutdown_timeout = integer("shutdown_timeout", self.shutdown_timeout, 0, 86400)

    def model_names(self, model: str) -> list[str]:
        """The names that requests may use. Replies carry the first."""
        names = self.served_model_name or model
        return [text("served_model_name", name) for name in (names if isinstance(names, list) else [names])]
