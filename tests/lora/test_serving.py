"""Adapters behind the API."""

import shutil

import openai
import pytest

from specserve import ConfigError
from specserve.config.engine import EngineConfig
from specserve.deploy.deploy_file import read_deploy_file
from specserve.deploy.front import Front
from specserve.deploy.replica_process import Orders, _check
from specserve.server.monitoring.metrics import GateStatus
from specserve.server.settings import ServerConfig
from specserve.server.single_engine import SingleEngine
from tests.lora.conftest import TOKENS, with_lora
from tests.support.engines import HI, Rig
from tests.support.servers import MODEL_NAME, running_server, wait_until
from tests.support.tiny_models import edit_json, save_tiny_model


def scores(server, model):
    reply = server.client.completions.create(model=model, prompt=TOKENS, max_tokens=5, temperature=0, logprobs=0)
    assert reply.model == model
    return reply.choices[0].logprobs.token_logprobs


def test_a_request_names_its_adapter_as_the_model_on_every_route(tiny, adapters, tmp_path):
    own = {name: shutil.copytree(path, tmp_path / name) for name, path in adapters.items()}
    modules, rig = [f"{name}={path}" for name, path in own.items()], Rig(tiny, lora_modules=adapters)
    with running_server(tiny, "--enable-lora", "--max-loras", 1, "--lora-modules", *modules) as server:
        cards = {card.id: getattr(card, "parent", None) for card in server.client.models.list()}
        assert cards == {MODEL_NAME: None} | dict.fromkeys(adapters, MODEL_NAME)
        for name in (None, *adapters):
            ((expected,),) = rig.run([with_lora(rig, name, max_tokens=5, logprobs=0)])
            assert scores(server, name or MODEL_NAME) == [score.logprob for score in expected.scores]

        ((expected,),) = rig.run([with_lora(rig, "wide", HI, max_tokens=16)])
        body = {"model": "wide", "temperature": 0}
        chat = server.client.chat.completions.create(messages=HI, max_tokens=16, **body)
        response = server.client.responses.create(input=HI, max_output_tokens=16, **body)
        message = server.http.post("/v1/messages", json={"messages": HI, "max_tokens": 16, **body}).json()
        assert {chat.model, response.model, message["model"]} == {"wide"}
        assert {chat.choices[0].message.content, response.output_text, message["content"][0]["text"]} == {expected.text}
        with pytest.raises(openai.NotFoundError, match="adapters that /v1/models lists"):
            scores(server, "absent")

        before = scores(server, "wide")
        server.engine_process().kill()
        assert scores(server, "wide") == before
        edit_json(own["wide"] / "adapter_config.json", lora_alpha=99)
        server.engine_process().kill()
        wait_until(lambda: server.process.poll() is not None)
        assert "wide has changed" in server.log()


def test_the_metrics_name_the_adapters_in_use(adapters, tmp_path):
    def in_use():
        labels = next(one.labels for one in server.samples() if one.name == "vllm:lora_requests_info")
        return labels["max_lora"], labels["running_lora_adapters"], labels["waiting_lora_adapters"]

    def stream(name):
        asked = {"prompt": "the fox", "max_tokens": 100_000, "stream": True, "extra_body": {"ignore_eos": True}}
        return server.client.completions.create(model=name, **asked)

    model = save_tiny_model(tmp_path, max_position_embeddings=1 << 17)
    with running_server(model, "--lora-modules", *(f"{name}={path}" for name, path in adapters.items())) as server:
        with stream("wide"), stream("mixed"), stream(MODEL_NAME):
            assert in_use() == ("3", "mixed,wide", "")
        wait_until(lambda: in_use() == ("3", "", ""))


def test_a_merged_adapter_is_served_and_its_base_model_may_not_change(tiny, adapters, tmp_path):
    base, adapter = shutil.copytree(tiny, tmp_path / "base"), shutil.copytree(adapters["wide"], tmp_path / "adapter")
    edit_json(adapter / "adapter_config.json", base_model_name_or_path=str(base))
    with running_server(adapter) as server:
        expected = [score.logprob for score in Rig(adapter).one(TOKENS, max_tokens=5, logprobs=0).scores]
        server.engine_process().kill()
        assert scores(server, MODEL_NAME) == expected
        (base / "model.safetensors").touch()
        server.engine_process().kill()
        wait_until(lambda: server.process.poll() is not None)
        assert "have changed since it began" in server.log()


def test_an_adapter_cannot_take_a_models_name():
    with pytest.raises(ConfigError, match="'chat' has the name of a model"):
        SingleEngine(EngineConfig("m", lora_modules="chat=x"), ServerConfig(served_model_name="chat"), GateStatus())


def test_a_deployments_variant_may_replace_an_adapter_but_not_rename_it(tiny, adapters, tmp_path):
    (tmp_path / "d.yaml").write_text(f"models: {{chat: {{model: {tiny}, lora-modules: [sql={adapters['wide']}]}}}}")
    (entry,), endpoint = read_deploy_file(str(tmp_path / "d.yaml"), {})
    assert Front([entry], endpoint, None, None).lora_parents == {"sql": "chat"}
    configs = entry.configs()[0], entry.configs({"lora_modules": f"sql={adapters['mixed']}"})[0]
    assert len({_check(Orders.of(config, ServerConfig()))[1].fingerprint for config in configs}) == 2
    with pytest.raises(ConfigError, match="adapters of the same names"):
        entry.configs({"lora_modules": f"other={adapters['mixed']}"})
