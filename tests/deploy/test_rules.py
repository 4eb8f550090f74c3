"""Scaling, judging, routing and the files, without Ray."""

import json
import random
from datetime import UTC, datetime

import pytest

from specserve import ConfigError, SamplingParams
from specserve.deploy.deploy_file import read_deploy_file
from specserve.deploy.judge import RolloutRules, Sample, judge
from specserve.deploy.routing import Replica, by_prefix_and_load
from specserve.deploy.scaling import Autoscaling, Load, Scaler
from specserve.deploy.state import StateFile
from specserve.engine.messages import Request
from specserve.server.engine_client.request_state import RequestState

MONDAY = datetime(2024, 1, 1, tzinfo=UTC).timestamp()


def scaled(loads, warm=None, **settings):
    """The replicas that serve after each second."""
    scaler, counts = Scaler(Autoscaling(scale_up_after=2, scale_down_after=3, **settings), MONDAY), []
    for second, load in enumerate(loads):
        scaler.update(MONDAY + second, Load(scaler.serving, **load), warm or scaler.serving)
        counts.append(scaler.serving)
    return counts


@pytest.mark.parametrize(
    "peak", [{"waiting": 6}, {"kv_usage": 1.0}, {"requests_per_second": 15}, {"device_usage": 0.9}]
)
def test_each_signal_scales_up_after_a_while_and_down_after_longer(peak):
    settings = {"max_replicas": 2, "target_requests_per_second": 10, "target_device_usage": 0.7}
    assert scaled([peak] * 3 + [{}] * 5, **settings) == [1, 1, 2, 2, 2, 2, 1, 1]
    assert scaled([peak, {}, peak, {}], **settings) == [1] * 4
    assert scaled([peak], warm=2, **settings) == [2]  # a spare needs no patience


def test_zero_when_idle_and_one_at_once_for_a_call():
    assert scaled([{}] * 5 + [{"open_calls": 1, "waiting": 1}], min_replicas=0) == [1, 1, 1, 1, 0, 1]


def test_a_schedule_in_its_own_zone_and_over_midnight():
    night = {"from": 22 * 60, "to": "01:30", "days": ["Sun"], "min_replicas": 3}
    zones = ["UTC", "Europe/Oslo", "Europe/Helsinki"]
    assert [scaled([{}], schedule=[night], timezone=zone) for zone in zones] == [[3], [3], [1]]


def samples(rng, count, slowdown=1.0, errors=0.0, length=1.0):
    made = []
    for _ in range(count):
        ttft, tokens = rng.lognormvariate(-1, 0.7), round(length * rng.lognormvariate(4, 0.6))
        has_failed = rng.random() < errors
        made.append(
            Sample(
                slowdown * ttft, slowdown * (ttft + 0.02 * tokens / length), None if has_failed else tokens, has_failed
            )
        )
    return made


@pytest.mark.parametrize(
    ("fault", "word"), [({"slowdown": 4}, "limit for"), ({"errors": 0.2}, "failed"), ({"length": 0.4}, "tokens")]
)
def test_a_bad_canary_is_found_out(fault, word):
    for rng in map(random.Random, range(10)):
        assert word in judge(samples(rng, 60, **fault), samples(rng, 500), RolloutRules()).breach


def test_an_equal_canary_is_never_rolled_back_however_often_it_is_judged_and_moves_on():
    for rng in map(random.Random, range(20)):
        canary, stable = samples(rng, 100, errors=0.005), samples(rng, 900, errors=0.005)
        verdicts = [judge(canary[:count], stable[: 9 * count], RolloutRules()) for count in range(1, 100, 3)]
        assert not any(verdict.breach for verdict in verdicts)
        assert all(verdict.objection for verdict in verdicts[:16])
        assert not all(verdict.objection for verdict in verdicts)


def test_a_prefix_goes_where_it_has_been_unless_that_replica_is_too_busy():
    def send(prompt, scope=b""):
        request_state = RequestState([Request("id", prompt, SamplingParams(), scope=scope)], 0)
        (replica := by_prefix_and_load(request_state, replicas)).sent[request_state] = []
        return replicas.index(replica)

    replicas, shared = [Replica(None, cache_tokens=4096) for _ in range(2)], [7] * 320
    assert [send([*shared, number]) for number in range(3)] == [0, 0, 1]
    for replica in replicas:
        replica.sent.clear()
    first = send([8] * 320)
    assert send([8] * 320, b"another key") != first


def read(tmp_path, text, **flags):
    (tmp_path / "d.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    return read_deploy_file(str(tmp_path / "d.yaml"), flags)


def test_names_keep_their_spelling_and_settings_are_inherited(tmp_path):
    text = """Max-Model-Len: 1K
MODELS:

  Org/Chat-1:
    model: a
    revision: r
    api-key: k
    no-enable-prefix-caching: true
    variants: {Int-8: {model: b, split: 30}}
    autoscaling: {schedule: [{from: 8:30, to: 18:00, min-replicas: 2}]}
"""
    (entry,), endpoint = read(tmp_path, text, port=1)
    engine, server = entry.configs(entry.variants["Int-8"][0])
    assert (entry.name, endpoint.port, endpoint.api_key, entry.autoscaling.most) == ("Org/Chat-1", 1, "k", 2)
    assert (engine.model, engine.revision, engine.max_model_len, engine.enable_prefix_caching) == (
        "b",
        None,
        1024,
        False,
    )
    assert (server.is_gated, entry.configs()[1].is_gated) == (True, False)


@pytest.mark.parametrize("name", ["smallest", "office-hours", "shadow"])
def test_the_examples_are_valid(name):
    assert read_deploy_file(name, {})[0][0].name == "chat"


@pytest.mark.parametrize(
    ("models", "message"),
    [
        ("[a]", "needs `models`"),
        ("{a: {}}", "no model given"),
        ("{a: {model: m, max-model-length: 1}}", "did you mean max_model_len"),
        ("{a: {model: m, port: 1}, b: {model: m, port: 2}}", "two values for port"),
        ("{a: {model: m, served-model-name: b}, b: {model: m}}", "the same name"),
        ("{a: {model: m, autoscaling: {min-replicas: 3, max-replicas: 2}}}", "max_replicas"),
        ("{a: {model: m, autoscaling: {schedule: [{from: 8, to: 18, min-replicas: 1}]}}}", "such as 08:30"),
        ("{a: {model: m, autoscaling: {timezone: Mars}}}", "timezone"),
        ("{a: {model: m, rollout: {steps: [50, 10]}}}", "rising"),
        ("{a: {model: m, variants: {b: {model: n}}}}", "needs a split or a shadow"),
        ("{a: {model: m, variants: {b: {split: 5, require-gate: false}}}}", "cannot set require_gate"),
        ("{a: {model: m, variants: {b: {split: 60}, c: {split: 60}}}}", "more than 100"),
    ],
    ids=range(12),
)
def test_a_bad_deploy_file_names_the_cause(tmp_path, models, message):
    with pytest.raises(ConfigError, match=message):
        read(tmp_path, f"models: {models}")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("{", "not valid JSON"),
        ('{"version": 2}', "version 2"),
        (json.dumps({"version": 1, "models": {"a": {}}}), "not the state"),
    ],
)
def test_a_bad_state_file_is_refused_and_left_alone(tmp_path, content, message):
    (path := tmp_path / "state.json").write_text(content)
    with pytest.raises(ConfigError, match=message):
        StateFile(path)
    assert path.read_text() == content
