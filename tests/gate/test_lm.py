"""The lm-eval model against lm-eval's own, and the engine's part in it."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from lm_eval.api.registry import get_model
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI

from specserve import ConfigError
from specserve.engine.logits import next_token_logits
from specserve_eval.divergence import WORST_KL, divergence, sketch
from specserve_eval.lm import SpecserveLM
from tests.support.engines import Rig, audit_blocks
from tests.support.quizzes import instances, phrases, write_rows
from tests.support.servers import MODEL_NAME, running_server
from tests.support.tiny_models import WORDS, save_tiny_model, sentencepiece_tokenizer
from tests.support.variants import TOKENS

PAIRS = [(prompt, choice) for prompt in [*phrases(6, 1, length=9), "", "ends in space "] for choice in (" a", " dog b")]


@pytest.fixture(scope="module", params=["byte-level", "with a BOS"])
def both(request, tmp_path_factory):
    tokenizer = sentencepiece_tokenizer() if request.param == "with a BOS" else None
    folder = str(save_tiny_model(tmp_path_factory.mktemp("fp32"), dtype=torch.float32, tokenizer=tokenizer))
    return SpecserveLM(folder, use_tqdm=False, max_length=97), HFLM(folder, device="cpu", max_length=96)


def test_likelihoods_agree_with_hf(both):
    requests = instances("loglikelihood", [*PAIRS, (WORDS * 9, " too long")])
    ours, theirs = (model.loglikelihood(requests) for model in both)
    assert [value for value, _ in ours] == pytest.approx([value for value, _ in theirs], abs=2e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


def test_rolling_likelihoods_agree_with_hf(both):
    requests = instances("loglikelihood_rolling", [("short",), (WORDS * 7,)])
    ours, theirs = (model.loglikelihood_rolling(requests) for model in both)
    assert ours == pytest.approx(theirs, rel=1e-4)


def test_generated_text_agrees_with_hf(tmp_path):
    folder = str(save_tiny_model(tmp_path, dtype=torch.float32, vocab_size=300))
    requests = instances("generate_until", [(text, {"until": ["e"], "max_gen_toks": 12}) for text in phrases(8, 2)])
    ours = SpecserveLM(folder, use_tqdm=False).generate_until(requests)
    assert ours == HFLM(folder, device="cpu").generate_until(requests)
    assert any(ours)


def test_what_cannot_be_generated_is_refused_by_name(tiny):
    model = SpecserveLM(tiny, use_tqdm=False)
    for options, message in [({"num_beams": 4}, "num_beams"), ({"max_gen_toks": 512}, "does not fit")]:
        with pytest.raises(ConfigError, match=message):
            model.generate_until(instances("generate_until", [("a", options)]))


def test_choices_share_their_context_and_get_the_same_bits(tiny):
    model, context = SpecserveLM(tiny, use_tqdm=False), WORDS * 3
    requests = instances("loglikelihood", [(context, f" {word}") for word in ("fox", "dog", "red water", "blue")])
    shared = model.loglikelihood(requests)
    assert model.engine.stats().computed_tokens < 1.3 * len(model.tok_encode(context))
    audit_blocks(model.engine.scheduler)
    assert shared == SpecserveLM(tiny, use_tqdm=False, enable_prefix_caching=False).loglikelihood(requests)


@pytest.mark.parametrize("rows", [1, 7, 256])
@pytest.mark.parametrize("first", [1, 16, 17, 32, 33])
def test_scoring_from_a_position_gives_the_tail_of_the_whole(tiny, rows, first):
    rig = Rig(tiny, max_num_batched_tokens=rows)
    whole = list(rig.one(TOKENS[:33], max_tokens=0, prompt_logprobs=1).prompt_scores)
    request = replace(rig.request(TOKENS[:33], max_tokens=0, prompt_logprobs=1), scored_from=first)
    (reply,) = rig.run([request])[0]
    assert list(reply.prompt_scores) == [None] * first + whole[first:]
    assert reply.num_cached == (first - 1) // 16 * 16


def test_whole_logits_are_those_that_requests_meet(tiny):
    rig = Rig(tiny, max_num_batched_tokens=40)
    scores = list(rig.one(TOKENS, max_tokens=0, prompt_logprobs=0).prompt_scores)[51:]
    logits = torch.cat([rows.clone() for rows in next_token_logits(rig.engine, TOKENS[:-1], first=50)])
    logprobs = logits.log_softmax(dim=1).gather(1, torch.tensor(TOKENS[51:])[:, None])
    assert logprobs[:, 0].tolist() == pytest.approx([score.logprob for score in scores], abs=1e-5)
    audit_blocks(rig.engine.scheduler)


@pytest.mark.parametrize("sharpness", [1, 4])
def test_the_sketch_gives_the_exact_kl_even_where_the_tail_matters(sharpness):
    torch.manual_seed(0)
    before, tokens = sharpness * torch.randn(1500, 2000), [5] * 1500
    after = before + 0.5 * torch.randn_like(before)
    summary, likelihood = sketch(before.split(96), tokens)
    exact = (before.softmax(1) * (before.log_softmax(1) - after.log_softmax(1))).sum()
    assert divergence(summary, after.split(70), tokens)[0] == pytest.approx(float(exact), rel=0.05)
    assert divergence(summary, before.split(96), tokens) == (0, likelihood)
    assert divergence(summary, [after * torch.nan], tokens)[0] == WORST_KL * 1500


def test_the_stock_client_gets_the_same_scores_from_the_server(tiny):
    requests = instances("loglikelihood", PAIRS)
    with running_server(tiny) as server:
        url = f"{server.url}/v1/completions"
        client = LocalCompletionsAPI(base_url=url, model=MODEL_NAME, tokenizer=tiny, batch_size=4)
        served = client.loglikelihood([request for request in requests if request.args[0]])
    assert served == SpecserveLM(tiny, use_tqdm=False).loglikelihood([r for r in requests if r.args[0]])


@pytest.mark.slow
def test_lm_evals_command_line_finds_the_model(tiny, tmp_path):
    assert get_model("specserve") is SpecserveLM
    assert get_model("hf") is HFLM
    data = write_rows(tmp_path / "rows.jsonl", [{"text": text} for text in phrases(3, 0)])
    (tmp_path / "own.yaml").write_text(
        f"task: own\ndataset_path: json\ndataset_kwargs: {{data_files: {{test: {data}}}}}\ntest_split: test\n"
        "output_type: loglikelihood_rolling\ndoc_to_text: ''\ndoc_to_target: text\n"
    )
    arguments = ["--model", "specserve", "--model_args", f"pretrained={tiny},kv_cache_dtype=float16"]
    arguments += ["--tasks", tmp_path / "own.yaml", "--output_path", tmp_path / "out"]
    # As `python -m specserve_eval`, but without the index of lm-eval's own tasks, which takes twelve seconds.
    command = """import functools, runpy, lm_eval.tasks as tasks
tasks.TaskManager.__init__ = functools.partialmethod(tasks.TaskManager.__init__, include_defaults=False)
runpy.run_module("specserve_eval", run_name="__main__")"""
    subprocess.run([sys.executable, "-c", command, *arguments], check=True, capture_output=True)
    (path,) = (tmp_path / "out").rglob("results*.json")
    assert json.loads(path.read_text())["results"]["own"]["bits_per_byte,none"] > 1
