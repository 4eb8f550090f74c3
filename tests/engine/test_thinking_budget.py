"""`thinking_token_budget` ends the reasoning, and does so alike with drafts, in a batch and under a grammar."""

import json
from dataclasses import replace

import pytest

from specserve import LLM, SamplingParams
from specserve.grammar.thinking_budget import ThinkingBudget, ThinkingCounter
from tests.support.engines import HI, Rig
from tests.support.local_service import local_service
from tests.support.tiny_models import TEMPLATE, byte_level_tokenizer, save_tiny_model

THINKING = TEMPLATE + "{{ '<think>' if add_generation_prompt }}"


@pytest.fixture(scope="module", params=["as text", "as special tokens"])
def model(request, tmp_path_factory):
    tokenizer = byte_level_tokenizer()
    tokenizer.add_tokens(["<think>", "</think>"] * (request.param != "as text"), special_tokens=True)
    tokenizer.chat_template = THINKING
    return save_tiny_model(tmp_path_factory.mktemp("thinking"), tokenizer=tokenizer, max_position_embeddings=1024)


def test_the_closer_comes_at_the_budget_with_and_without_drafts(model):
    def replies(rig, is_batched):
        fields = {"temperature": 1, "seed": 1, "max_tokens": 30, "ignore_eos": True}
        requests = [rig.request(HI, thinking_token_budget=budget, **fields) for budget in (0, 3, 11, None, -1)]
        batches = [requests] if is_batched else [[request] for request in requests]
        return [choices[0].tokens for batch in batches for choices in rig.run(batch)]

    plain, drafting = (
        Rig(model, spec_method="none"),
        Rig(model, spec_method="draft_model", spec_model=str(model), spec_tokens=4).with_free_tokens(),
    )
    *limited, free, unlimited = expected = replies(plain, is_batched=False)
    closer = plain.engine.tokenizer.encode("</think>", False)
    assert free == unlimited
    for budget, tokens in zip((0, 3, 11), limited, strict=True):
        assert tokens[: budget + len(closer)] == free[:budget] + closer
    assert replies(drafting, is_batched=True) == expected
    assert sum(drafting.stats().accepted.values()) > 0


def test_each_choice_keeps_its_budget_in_another_engine(model):
    rig = Rig(model, spec_method="none")
    request = rig.request(HI, thinking_token_budget=5, n=3, temperature=1, seed=1, max_tokens=20, ignore_eos=True)
    (choices,) = rig.run([request])
    closer = rig.engine.tokenizer.encode("</think>", False)
    assert all(choice.tokens[5 : 5 + len(closer)] == closer for choice in choices)
    # Before the closer, inside or just after it, and well after it.
    sent = {index: choices[index].tokens[:count] for index, count in enumerate((2, 6, 15))}
    (rests,) = rig.run([replace(request, id="again", resumed=sent)])
    assert [sent[index] + rest.tokens for index, rest in enumerate(rests)] == [choice.tokens for choice in choices]


def test_a_grammar_takes_over_after_the_budget(model):
    schema = {"properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": False, "type": "object"}
    tools = [{"type": "function", "function": {"name": "f", "parameters": schema}}]
    with local_service(Rig(model), reasoning_parser="qwen3") as service:

        def reply(**fields):
            body = {"messages": HI, "seed": 0, "max_tokens": 120, "thinking_token_budget": 6, **fields}
            (choice,) = service.http.post("/v1/chat/completions", json=body).json()["choices"]
            assert choice["message"]["reasoning"]
            return choice["message"]

        assert json.loads(reply(guided_json=schema)["content"]) == {"a": 1}
        (call,) = reply(tools=tools, tool_choice="required", parallel_tool_calls=False)["tool_calls"]
        assert call["function"] == {"name": "f", "arguments": '{"a": 1}'}


def test_the_llm_class_finds_the_markers_in_the_template(model):
    params = SamplingParams(thinking_token_budget=0, skip_special_tokens=False)
    (output,) = LLM(str(model)).chat(HI, params, use_tqdm=False)
    assert output.outputs[0].text.startswith("</think>")


@pytest.mark.parametrize(
    ("pieces", "forced"),
    [
        ([" ", "<t", "hink>", "a"], None),
        ([" ", "<t", "hink>", "a", "b"], 0),
        (["<think>", "a", "b", "</"], 1),
        (["<think>", "a", "b", "</", "think>", "c", "d"], None),
        (["<think>", "</think>", "<think>", "a", "b"], None),
        (["<think>", "a", "</think>", "again", "b"], 0),
        (["So", "<think>", "a", "b"], None),
    ],
)
def test_only_reasoning_at_the_start_counts_however_its_markers_are_spelled(pieces, forced):
    texts = ["</", "think>", *pieces]
    tokens = [texts.index(piece) for piece in pieces]
    budget = ThinkingBudget(2, b"<think>", b"</think>", (0, 1), is_open=False, reopener=b"again")
    for num_committed in range(len(tokens) + 1):
        counter = ThinkingCounter(budget, lambda token: texts[token].encode())
        for token in tokens[:num_committed]:
            counter.advance(token)
        assert counter.forced(tokens[num_committed:]) == forced
