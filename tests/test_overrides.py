"""vLLM's flags that replace parts of a checkpoint, and its ways of writing flags."""

import threading

import pytest
from typer.testing import CliRunner

from specserve import CheckpointError, ConfigError
from specserve.checkpoint import read_ahead
from specserve.cli import app
from specserve.config.engine import EngineConfig
from specserve.server import lifecycle
from specserve.startup.model_plan import ModelPlan
from specserve_eval.baseline import origin
from specserve_eval.fingerprint import identify
from tests.support.engines import HI, Rig, visible
from tests.support.tiny_models import edit_json, linked_copy, save_tiny_model, sentencepiece_tokenizer


def test_a_vllm_command_line_runs_with_one_line_about_what_has_no_effect(monkeypatch):
    received = []
    monkeypatch.setattr(lifecycle, "serve", lambda *configs: received.extend(configs))
    line = (
        "serve m --api-key a b --served_model_name x y -tp 1 --enable-chunked-prefill --trust-remote-code --seed 3 "
        '--tokenizer t --download-dir d --load-format safetensors --hf-overrides {"a_b":null} --chat-template c '
        '--default-chat-template-kwargs {"x":false} --enable-auto-tool-choice --tool-call-parser llama3_json '
        "--reasoning-parser=qwen3 --language-model-only --no-async-scheduling --attention-backend FLASH_ATTN "
        "--disable-log-stats --kv-offloading-size 2 --kv-offloading-backend native --scheduling-policy priority "
        '--speculative-config {"method":"ngram","parallel_drafting":true,"rejection_sample_method":"block"}'
    )
    ended = CliRunner().invoke(app, line.split())
    engine, server, _ = received
    assert (server.api_key, server.model_names("m"), server.reasoning_parser) == (["a", "b"], ["x", "y"], "qwen3")
    assert (engine.model, engine.hf_overrides, engine.swap_space, engine.tokenizer) == ("m", {"a_b": None}, 2, "t")
    (said,) = ended.stderr.splitlines()
    assert all(
        name in said for name in ("trust_remote_code", "attention_backend", "parallel_drafting", "rejection_sample")
    )
    for words in ("--served-model-name x m", "--model m --served-model-name x", "--served-model-name x --model=m"):
        assert CliRunner().invoke(app, ["serve", *words.split()]).exit_code == 0
        assert (received[-3].model, received[-2].served_model_name) == ("m", ["x"])


def test_a_template_from_a_file_or_as_text(tiny, tmp_path):
    template = "{% for m in messages %}\n[{{ m.content }}]\n{% endfor %}\n"
    (tmp_path / "t.jinja").write_text(template, encoding="utf-8-sig", newline="\r\n")
    for given in (template, tmp_path / "t.jinja"):
        assert Rig(tiny, chat_template=given).input_processor.render_chat(HI) == "[Hi]\n"
    with pytest.raises(ConfigError, match="cannot read absent"):
        Rig(tiny, chat_template="absent.jinja")
    with pytest.raises(CheckpointError, match="line 1 of chat_template"):
        Rig(tiny, chat_template="{% for")


def test_a_tokenizer_from_a_folder_that_holds_nothing_else(tiny, tmp_path):
    (tokenizer := sentencepiece_tokenizer()).save_pretrained(tmp_path)
    assert list(Rig(tiny, tokenizer=tmp_path).request("a b").prompt) == tokenizer.encode("a b")


def test_overrides_act_as_an_edited_config_and_keep_the_rope_base(tmp_path):
    model = save_tiny_model(tmp_path / "model", rope_parameters={"rope_type": "default", "rope_theta": 77.0})
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512}
    edited = linked_copy(model, tmp_path / "edited")
    edit_json(edited / "config.json", max_position_embeddings=2048, rope_parameters=yarn | {"rope_theta": 77.0})
    overridden = Rig(model, hf_overrides={"rope_scaling": yarn, "max_position_embeddings": 2048})
    assert visible(overridden.one([5, 6] * 400, logprobs=1)) == visible(Rig(edited).one([5, 6] * 400, logprobs=1))


def test_each_override_is_a_variant_to_the_gate(tiny, tmp_path):
    sentencepiece_tokenizer().save_pretrained(tmp_path)
    changes = [{}, {"tokenizer": tmp_path}, {"chat_template": "{{ 1 }}"}, {"hf_overrides": {"rms_norm_eps": 0.1}}]
    plans = [(config, ModelPlan.for_target(config)) for config in (EngineConfig(tiny, **change) for change in changes)]
    assert len({identify(*pair).fingerprint for pair in plans}) == 4
    assert [origin(config, plan.checkpoint) for config, plan in plans] == [None, *[EngineConfig(tiny)] * 3]


def test_download_dir_is_where_the_hub_client_is_sent(tiny, monkeypatch):
    folders = set()
    monkeypatch.setattr(
        "huggingface_hub.snapshot_download", lambda name, **given: folders.add(given["cache_dir"]) or tiny
    )
    Rig("org/model", download_dir="there", tokenizer="org/tokenizer", spec_model="org/drafter")
    assert folders == {"there"}


@pytest.mark.parametrize(("workers", "threads"), [(1, {0}), (3, {1, 2})])
def test_loading_workers_bound_the_shards_that_are_read_at_once(tiny, tmp_path, monkeypatch, workers, threads):
    readers, read = set(), read_ahead._read
    monkeypatch.setattr(read_ahead, "_read", lambda *given: (readers.add(threading.get_ident()), read(*given)))
    rig = Rig(save_tiny_model(tmp_path, shard_size="20KB"), max_parallel_loading_workers=workers)
    assert len(readers) in threads
    assert rig.one([5]).tokens == Rig(tiny).one([5]).tokens
