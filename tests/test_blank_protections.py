"""A protection that is left blank, as by a variable that was not set, is an error and not off."""

import pytest

from specserve import ConfigError
from specserve.cli.common import read_settings
from specserve.deploy.deploy_file import read_deploy_file
from specserve.server.http.keys import KeyRing
from specserve.server.settings import ServerConfig

NAMES = ["api-key", "api-key-file", "require-gate", "gate-record"]


def write(tmp_path, text):
    (tmp_path / "file.yaml").write_text(text)
    return str(tmp_path / "file.yaml")


@pytest.mark.parametrize("blank", ["", "null", "''", "' '", "[]"])
@pytest.mark.parametrize("name", NAMES)
def test_in_a_config_file(tmp_path, name, blank):
    with pytest.raises(ConfigError, match=f"{name} is blank"):
        read_settings({"config": write(tmp_path, f"model: m\n{name}: {blank}\n")})


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("text", ["%s:\nmodels: {a: {model: m}}", "models:\n  a:\n    model: m\n    %s:\n"])
def test_in_a_deploy_file(tmp_path, name, text):
    with pytest.raises(ConfigError, match=f"{name} is blank"):
        read_deploy_file(write(tmp_path, text % name), {})


@pytest.mark.parametrize("name", ["requests-per-minute", "tokens-per-minute", "highest-priority"])
def test_in_a_key_file(tmp_path, name):
    with pytest.raises(ConfigError, match=f"{name} is blank"):
        KeyRing(ServerConfig(api_key_file=write(tmp_path, f"keys:\n- key: k\n  {name}:\n")))


def test_in_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "")
    with pytest.raises(ConfigError, match="VLLM_API_KEY is set but empty"):
        KeyRing(ServerConfig())
    monkeypatch.setenv("SPECSERVE_API_KEY", "k")
    assert len(KeyRing(ServerConfig())) == 1


def test_a_flag_fills_the_blank_and_other_settings_may_be_blank(tmp_path):
    config = write(tmp_path, "model: m\napi-key:\nport:\nmax-model-len:\n")
    _, server = read_settings({"config": config, "api_key": ["k"]})
    assert (server.api_key, server.port) == (["k"], 8000)
