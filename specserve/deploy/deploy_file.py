"""Reads the file that `specserve deploy` serves."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote

from specserve.config.checks import choice, mapping, number, refuse_blank, text
from specserve.config.engine import EngineConfig
from specserve.config.files import read_config, with_our_spelling
from specserve.deploy.judge import RolloutRules
from specserve.deploy.scaling import Autoscaling, section
from specserve.errors import ConfigError
from specserve.server.settings import PROTECTIONS, TLS_SETTINGS, ServerConfig, split_settings
from specserve_eval.settings import GateSettings

# There is one endpoint, so all models have the same.
_OF_THE_ENDPOINT = (
    *("host", "port", "api_key", "api_key_file", "public_metrics"),
    *("client_timeout", "shutdown_timeout", "log_format", "disable_log_stats", "root_path", "otlp_traces_endpoint"),
    *(*TLS_SETTINGS, "allowed_origins", "allowed_methods", "allowed_headers", "allow_credentials"),
    *("response_store_bytes", "response_store_entries", "response_store_ttl"),
)
# All variants of a model are recorded in one sample.
_OF_THE_RECORDING = ("record_traffic", "traffic_max_requests", "traffic_max_bytes")
# A variant can neither rename its model nor choose the gate that it must pass.
_OF_THE_MODEL = ("served_model_name", "require_gate", "gate")
# A variant does not inherit these: they speak of other weights.
_OF_THE_WEIGHTS = ("revision", "gate_record", "override_gate")


def check_label(label: object) -> str:
    if not (isinstance(label, str) and re.fullmatch(r"[\w.-]{1,64}", label, re.ASCII)):
        raise ConfigError(f"a variant's name has up to 64 letters, digits and _.-, got {str(label)[:80]!r}")
    return label


def label_for(model: str) -> str:
    return re.sub(r"[^\w.-]", "_", Path(model).name, flags=re.ASCII)[:56] or "model"


class Exposure(NamedTuple):
    """How a variant meets traffic."""

    mode: str  # stable, rollout, split or shadow
    percent: float = 0.0

    @classmethod
    def read(cls, split: object, shadow: object) -> "Exposure":
        if split is not None and shadow is not None:
            raise ConfigError("a variant has a split or a shadow, not both")
        if split is None and shadow is None:
            return cls("rollout")
        mode = "shadow" if split is None else "split"
        return cls(mode, number(f"{mode}, in percent,", shadow if split is None else split, 0.1, 100))


@dataclass
class ModelEntry:
    name: str
    settings: dict[str, Any]  # of `serve`
    autoscaling: Autoscaling
    rules: RolloutRules
    routing: str
    cpus: float | None
    gpus: float | None
    variants: dict[str, tuple[dict[str, Any], Exposure]]

    def configs(self, changes: Mapping[str, Any] | None = None) -> tuple[EngineConfig, ServerConfig]:
        """Of the model itself, or of the variant with these changes, which the gate must pass."""
        settings = self.settings
        if changes is not None:
            if shared := changes.keys() & {*_OF_THE_ENDPOINT, *_OF_THE_RECORDING, *_OF_THE_MODEL}:
                raise ConfigError(f"a variant cannot set {min(shared)}")
            inherited = {name: value for name, value in settings.items() if name not in _OF_THE_WEIGHTS}
            same = {"revision": settings.get("revision")} if "model" not in changes else {}
            settings = inherited | same | with_our_spelling(dict(changes)) | {"require_gate": True}
        engine, server = split_settings(settings, f"the model {self.name}")
        adapters = engine.lora_modules or {}
        if changes is not None and adapters.keys() != set(self.adapter_names):
            raise ConfigError(
                "a variant must have adapters of the same names as its model's, to take the same requests"
            )
        # A replica has another working directory.
        paths = {
            name: _absolute(getattr(engine, name)) for name in ("model", "spec_model", "tokenizer", "chat_template")
        }
        if "model" in engine.speculative_config:
            paths["speculative_config"] = engine.speculative_config | {
                "model": _absolute(engine.speculative_config["model"])
            }
        paths["lora_modules"] = {name: _absolute(path) for name, path in adapters.items()} or None
        paths["download_dir"] = engine.download_dir and str(Path(engine.download_dir).expanduser().absolute())
        gate = _absolute(server.gate) if server.gate and Path(server.gate).expanduser().is_file() else server.gate
        return replace(engine, **paths), replace(server, gate_record=_absolute(server.gate_record), gate=gate)

    def recording_config(self) -> ServerConfig:
        """Each model has a folder of its own inside the given one, since its drafter and calibration are its own."""
        config = ServerConfig(**{name: self.settings[name] for name in _OF_THE_RECORDING if name in self.settings})
        if config.record_traffic:
            folder = re.sub(r"^\.", "%2E", quote(self.name, safe=""))  # neither hidden nor `..`
            config.record_traffic = str(Path(config.record_traffic) / folder)
        return config

    @cached_property
    def adapter_names(self) -> list[str]:
        return list(self.configs()[0].lora_modules or ())

    @property
    def names(self) -> list[str]:
        return list(
            dict.fromkeys(
                [
                    self.name,
                    *ServerConfig(served_model_name=self.settings.get("served_model_name")).model_names(self.name),
                ]
            )
        )


def _absolute(name: Any) -> Any:
    is_path = isinstance(name, str) and "{" not in name and len(name) < 256 and Path(name).expanduser().exists()
    return str(Path(name).expanduser().absolute()) if is_path else name


def read_deploy_file(name: str, flags: Mapping[str, Any]) -> tuple[list[ModelEntry], ServerConfig]:
    """Settings beside `models` are defaults for all. Flags beat the file."""
    defaults = read_config(name, "deploy file", "configs/deployments")
    models = defaults.pop("models", None)
    if not isinstance(models, dict) or not models:
        raise ConfigError(f"{name} needs `models`, as in `models: {{chat: {{model: ID_OR_FOLDER}}}}`")
    refuse_blank(defaults, PROTECTIONS, name)
    entries = []
    for model, own in models.items():
        try:
            refuse_blank(mapping("its entry", own, keeps_nulls=True), PROTECTIONS, "its entry")
            entries.append(_entry(model, defaults | with_our_spelling(mapping("its entry", own)) | dict(flags)))
        except ConfigError as error:
            raise ConfigError(f"{name}, model {model}: {error}") from error
    names = [one for entry in entries for one in entry.names]
    if len(set(names)) < len(names):
        raise ConfigError(f"{name} gives two models the same name")
    endpoint: dict[str, Any] = {}
    for key, value in (
        (key, entry.settings[key]) for entry in entries for key in _OF_THE_ENDPOINT if key in entry.settings
    ):
        if endpoint.setdefault(key, value) != value:
            raise ConfigError(f"{name} has two values for {key}, which all models share")
    return entries, ServerConfig(**endpoint)


def _entry(name: str, settings: dict[str, Any]) -> ModelEntry:
    cpus, gpus = (
        None if (value := settings.pop(key, None)) is None else number(key, value, 0, 1024) for key in ("cpus", "gpus")
    )
    entry = ModelEntry(
        text("its name", name),
        settings,
        section(Autoscaling, "autoscaling", settings.pop("autoscaling", None)),
        section(RolloutRules, "rollout", settings.pop("rollout", None)),
        choice("routing", settings.pop("routing", "prefix"), ("prefix", "round-robin")),
        cpus,
        gpus,
        {},
    )
    declared = mapping("variants", settings.pop("variants", None), keeps_nulls=True)
    entry.settings = {key: value for key, value in settings.items() if value is not None}
    if gate := entry.configs()[1].gate:
        GateSettings.read(gate, {})
    for label, given in declared.items():
        changes = mapping(f"the variant {check_label(label)}", given)
        if (exposure := Exposure.read(changes.pop("split", None), changes.pop("shadow", None))).mode == "rollout":
            raise ConfigError(f"the variant {label} needs a split or a shadow, in percent of the traffic")
        entry.configs(changes)
        entry.variants[label] = changes, exposure
    if sum(exposure.percent for _, exposure in entry.variants.values() if exposure.mode == "split") > 100:
        raise ConfigError("its splits add up to more than 100 percent")
    return entry
