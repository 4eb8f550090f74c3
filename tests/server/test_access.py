"""Keys, rates and what stays out of the log."""

import json

import pytest

from specserve import ConfigError
from specserve.server.http.keys import KeyRing
from specserve.server.settings import ServerConfig
from tests.support.engines import Rig
from tests.support.local_service import local_service

KEYS = """version: 1
keys:
  - sk-Free
  - {name: few, key: sk-few, requests-per-minute: 2}
  - {name: terse, key: sk-terse, tokens-per-minute: 60}
  - {name: batch, key: sk-batch, highest-priority: 5}
"""


@pytest.fixture(scope="module")
def guarded(tiny, tmp_path_factory):
    (path := tmp_path_factory.mktemp("keys") / "keys.yaml").write_text(KEYS)
    with local_service(Rig(tiny), api_key_file=str(path), api_key="sk-flag") as service:
        yield service


def ask(service, key, scheme="Bearer", **fields):
    body = {"prompt": [5] * 40, "max_tokens": 1, "ignore_eos": True} | fields
    return service.http.post("/v1/completions", json=body, headers={"Authorization": f"{scheme} {key}"})


def test_every_route_but_three_needs_a_key(guarded):
    paths = guarded.http.get("/openapi.json", headers={"Authorization": "Bearer sk-flag"}).json()["paths"]
    routes = [(method, path) for path, methods in paths.items() for method in methods]
    routes += [("get", path) for path in ("/openapi.json", "/dashboard/data", "/absent", "/health/", "/health%2F..")]
    for headers in (
        {},
        {"Authorization": "Bearer sk-free"},
        {"Authorization": "sk-flag"},
        {"Authorization": b"Bearer \xff"},
    ):
        answered = {
            path for method, path in routes if guarded.http.request(method, path, headers=headers).status_code != 401
        }
        assert answered == {"/health", "/ready", "/dashboard"}
    assert len(routes) > 20


def test_metrics_can_be_public(guarded):
    with local_service(guarded.rig, api_key=["k"], public_metrics=True) as service:
        assert [service.http.get(path).status_code for path in ("/metrics", "/version")] == [200, 401]


def test_keys_share_no_cache_however_the_header_is_spelled(guarded):
    replies = [ask(guarded, "sk-Free"), ask(guarded, "sk-flag"), ask(guarded, " sk-Free", "bearer")]
    assert [reply.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 32]


def test_rates_are_each_keys_own_and_say_when_to_return(guarded):
    replies = [ask(guarded, "sk-few") for _ in range(3)]
    assert [reply.status_code for reply in replies] == [200, 200, 429]
    assert 20 < int(replies[-1].headers["retry-after"]) <= 30
    first, second = ask(guarded, "sk-terse", max_tokens=50), ask(guarded, "sk-terse")
    assert (first.status_code, second.json()["error"]["code"]) == (200, "rate_limit_exceeded")
    assert 20 < int(second.headers["retry-after"]) <= 31
    assert ask(guarded, "sk-flag").status_code == 200


def test_a_key_cannot_exceed_its_priority(guarded):
    assert ask(guarded, "sk-batch", priority=4).status_code == 403
    for key, fields in (("sk-batch", {}), ("sk-batch", {"priority": 6}), ("sk-flag", {"priority": -1})):
        ask(guarded, key, **fields)
    assert [request.priority for request in guarded.seen[-3:]] == [5, 6, -1]


def test_an_internal_error_is_logged_by_id_without_its_text(guarded, monkeypatch, caplog):
    monkeypatch.setattr(guarded.rig.input_processor, "encode", lambda text, *_: {}[text])
    reply = ask(guarded, "sk-flag", prompt=(prompt := "my secret"))
    assert reply.status_code == 500
    assert reply.headers["x-request-id"] in reply.json()["error"]["message"]
    assert "KeyError" in caplog.text
    assert prompt not in caplog.text


def ring(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    return KeyRing(ServerConfig(api_key_file=str(tmp_path / name)))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("keys", "# ours\n\n sk-A \nsk-B"),
        ("keys.YML", "Keys:\n- Key: sk-A\n  Tokens_Per_Minute: 1k\n\n- sk-B"),
        ("keys.json", json.dumps({"keys": [{"key": "sk-A"}, "sk-B"]}, indent=1)),
    ],
)
def test_key_files_as_people_save_them(tmp_path, name, text):
    keys = ring(tmp_path, name, text.replace("\n", "\r\n").encode("utf-8-sig"))
    assert [keys.identify(f"Bearer sk-{letter}").name for letter in "AB"] == ["key-1", "key-2"]


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("k.txt", "# none yet", "no keys"),
        ("k.txt", "sk-secret\nsk-secret", "line 2 repeats"),
        ("k.txt", "me: sk-secret", "no spaces"),
        ("k.yaml", "keys: [sk-secret", "line 1"),
        ("k.yaml", "sk-secret: {name: me}", "a list under 'keys'"),
        ("k.yaml", "keys: [{sk-secret: me}]", "entry 1 must have a key"),
        ("k.yaml", "keys: [{key: 12345}]", "quote it"),
        ("k.yaml", "keys: [{key: sk-secret, requests-per-minute: 0}]", "requests_per_minute of"),
        ("k.yaml", "version: 2\nkeys: [sk-secret]", "version 2"),
    ],
    ids=range(9),
)
def test_a_bad_key_file_names_the_cause_and_no_key(tmp_path, name, text, message):
    with pytest.raises(ConfigError, match=message) as refusal:
        ring(tmp_path, name, text.encode())
    assert "secret" not in str(refusal.value)


def test_a_key_from_the_environment_and_never_an_empty_one(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "sk-env")
    assert KeyRing(ServerConfig()).identify("Bearer sk-env").name
    for empty in ("", []):
        with pytest.raises(ConfigError, match="needs a key"):
            KeyRing(ServerConfig(api_key=empty))
