"""Rollouts, splits and shadows, on replicas that are stand-ins."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest

from specserve import ConfigError, SamplingParams
from specserve.config.speculation import DrafterSource
from specserve.deploy.deploy_file import Exposure, read_deploy_file
from specserve.deploy.judge import Sample
from specserve.deploy.routing import Replica
from specserve.deploy.state import StateFile
from specserve.deploy.traffic import Traffic
from specserve.engine.messages import DrafterInfo, Request, Stats, Update
from specserve.server.engine_client.messages import DrafterRefusal, Report
from specserve.server.served_model import ServedModel

USERS = [f"user {number}" for number in range(2000)]
CANARY = {"model": "new", "override_gate": "a hurry"}


class Fleet:
    async def launch(self, variant):
        info = SimpleNamespace(limits=SimpleNamespace(max_model_len=99, max_num_seqs=9))
        tokenizer = SimpleNamespace(vocab=dict)
        variant.model = ServedModel(
            "chat", variant.config, SimpleNamespace(info=info, tokenizer=tokenizer), variant, variant.metrics, False, 9
        )
        variant.metrics.gate = SimpleNamespace(passed_plan=None, override_reason=variant.config.override_gate)
        variant.fingerprint = variant.label
        variant.attach(Replica(SimpleNamespace(send=lambda command: None, expect_report=lambda: None)))
        variant.opened.set_result(None)

    def dismiss(self, variant):
        pass


@pytest.fixture
def run(tmp_path):
    """Each call is a start of the deployment, on the same state."""

    def run(story, model="old"):
        async def tell():
            (tmp_path / "d.yaml").write_text(f"models: {{chat: {{model: {model}, rollout: {{step-seconds: 0}}}}}}")
            (entry,), _ = read_deploy_file(str(tmp_path / "d.yaml"), {})
            await (traffic := Traffic(entry, StateFile(tmp_path / "state.json"), Fleet())).open()
            await story(traffic)
            return {variant.label: variant.exposure for variant in (traffic.stable, *traffic.others)}, traffic.events

        return asyncio.run(tell())

    return run


async def nothing(traffic):
    pass


def observe(traffic, canary):
    for variant, sample in ((traffic.stable, Sample(0.1, 1, 20)), (traffic.challenger, canary)):
        for _ in range(50):
            variant.evidence.add(sample)
    traffic.review()


def call():
    return [Request("id", [1], SamplingParams())], time.monotonic()


def answer(variant, tokens, finish_reason="stop"):
    (replica,) = variant.handles
    variant.handle_message(
        replica, Report([Update(next(iter(replica.owners)), 0, tokens, finish_reason=finish_reason)], Stats())
    )


def test_users_stay_with_the_canary_as_it_grows_and_each_step_survives_a_restart(run):
    def on_canary(traffic):
        return {user for user in USERS if traffic.choose(user) is traffic.challenger}

    async def start(traffic):
        await traffic.start(None, CANARY, Exposure("rollout"))
        first = on_canary(traffic)
        observe(traffic, Sample(0.1, 1, 20))
        assert first < on_canary(traffic)
        assert (len(first), len(on_canary(traffic))) == (pytest.approx(200, abs=45), pytest.approx(500, abs=65))

    async def finish(traffic):
        for _ in range(2):
            observe(traffic, Sample(0.1, 1, 20))

    run(start)
    variants, events = run(nothing)
    assert (variants["new"], events[0]["reason"]) == (("rollout", 25), "gate overridden: a hurry")
    run(finish)
    assert list(run(nothing)[0]) == ["new"]
    assert list(run(nothing, model="newer")[0]) == ["newer"]
    run(lambda traffic: traffic.undo_promotion("no"))
    assert list(run(nothing)[0]) == ["old"]


def test_a_slow_canary_is_rolled_back_and_only_begun_replies_stay_on_it(run):
    async def story(traffic):
        await traffic.start(None, CANARY, Exposure("rollout"))
        with pytest.raises(ConfigError, match="already has new"):
            await traffic.start(None, CANARY, Exposure("rollout"))
        canary = traffic.challenger
        with canary.model.running(*call()) as begun, canary.model.running(*call()) as waiting:
            answer(canary, [5], None)
            observe(traffic, Sample(0.1, 9, 20))
            traffic.tick()
            assert (begun.fingerprint, waiting.fingerprint) == ("new", "old")
            begun.last_token -= 60  # it is stuck
            traffic.tick()
            assert list(traffic.stable.handles[0].sent) == [waiting, begun]
        assert not traffic.stable.handles[0].sent

    variants, events = run(story)
    assert (list(variants), events[-1]["event"], "latency" in events[-1]["reason"]) == (["old"], "rolled back", True)


def test_a_split_stays_where_it_is_and_needs_a_warm_replica(run):
    async def story(traffic):
        await traffic.start("b", CANARY, Exposure("split", 40))
        observe(traffic, Sample(0.1, 9, 20))
        assert Counter(traffic.choose(user).label for user in USERS)["b"] == pytest.approx(800, abs=70)
        traffic.challenger.handles.clear()
        assert {traffic.choose(user).label for user in USERS} == {"old"}

    assert run(story)[0]["b"] == ("split", 40)


def test_a_shadow_answers_nobody_and_is_compared(run):
    async def story(traffic):
        await traffic.start(None, CANARY, Exposure("shadow", 100))
        assert {traffic.choose(user).label for user in USERS} == {"old"}
        for shadowed in ([1, 2, 3, 4], [1, 9]):
            with traffic.stable.model.running(*call()) as request_state:
                await asyncio.sleep(0)
                answer(traffic.challenger, shadowed)
                answer(traffic.stable, [1, 2, 3, 4])
                assert [update.tokens async for update in request_state.updates()] == [[1, 2, 3, 4]]
            await asyncio.sleep(0.01)
        figures = traffic.challenger.evidence.figures()
        assert (figures["shadowed"], figures["identical"], figures["common_start"]) == (2, 0.5, 0.625)

    run(story)


class DrafterLink:
    """A replica that lacks some folders. `loading` lists the replicas that are at it."""

    def __init__(self, loading, lacks=()):
        self.drafter, self._loading, self._lacks = DrafterInfo("first"), loading, lacks

    async def load_drafter(self, source):
        self._loading.append(self)
        await asyncio.sleep(0.001)
        assert self._loading == [self], "only one replica may pause at a time"
        self._loading.clear()
        if source.model in self._lacks:
            return DrafterRefusal("no such folder")
        self.drafter = DrafterInfo(source.model, "eagle3")
        return self.drafter


def test_replicas_take_a_drafter_in_turn_and_the_first_decides_for_the_variant(run, tmp_path):
    async def story(traffic):
        await traffic.start("b", CANARY, Exposure("split", 40))
        state, variant, loading = (tmp_path / "state.json").read_bytes(), traffic.variant(None), []
        links = [DrafterLink(loading, lacks) for lacks in (["bad"], ["good"], [], [])]
        variant.handles[:] = map(Replica, links[:3])
        with pytest.raises(ConfigError, match="the old one stays: no such folder"):
            await variant.drafters.load(DrafterSource("bad"))
        assert ({link.drafter.name for link in links}, variant.drafters.source) == ({"first"}, None)

        load = asyncio.create_task(variant.drafters.load(DrafterSource("good")))
        await asyncio.sleep(0)
        with pytest.raises(ConfigError, match="another drafter is being loaded"):
            await variant.drafters.load(DrafterSource("other"))
        variant.attach(Replica(links[3]))
        answers = [(answer["name"], answer["refusal"]) for answer in await load]
        assert answers == [("good", None), ("first", "no such folder"), ("good", None), ("good", None)]
        assert [one["name"] for one in variant.drafters.status()["engines"]] == [name for name, _ in answers]

        await variant.drafters.catch_up(late := DrafterLink(loading), started_with=None)
        assert (late.drafter.name, traffic.variant("b").drafters.source) == ("good", None)
        with pytest.raises(ConfigError, match="has no variant 'c'; it has old, b"):
            traffic.variant("c")
        variant.handles.clear()
        with pytest.raises(ConfigError, match="no engine is running"):
            await variant.drafters.load(DrafterSource("other"))
        assert (tmp_path / "state.json").read_bytes() == state

    run(story)
