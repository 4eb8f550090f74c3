"""Every field of OpenAI's and vLLM's requests works, is refused by name, or is documented as without effect."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import get_args

import pytest
from openai.types import completion_create_params as completion
from openai.types.chat import completion_create_params as chat
from openai.types.responses import response_create_params as response
from typing_extensions import get_type_hints, is_typeddict

from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.other_fields import NEEDING_STATE
from specserve.server.api.response_schemas import ResponsesBody
from specserve.server.api.schemas import CompletionBody
from tests.support.engines import HI, Rig
from tests.support.local_service import local_service
from tests.support.tiny_models import save_tiny_model

CHAT, COMPLETION, RESPONSE = "/v1/chat/completions", "/v1/completions", "/v1/responses"
TEMPLATE = (
    "{{ documents }} {{ reasoning_effort }} {{ mood }} {% for message in messages %}{{ message.content }};{% endfor %}"
    "{{ 'go' if add_generation_prompt }}"
)
# vLLM 0.36's, beyond OpenAI's.
VLLM_SAMPLING = "top_k repetition_penalty seed stop logit_bias ignore_eos skip_special_tokens priority cache_salt"
VLLM_EVERYWHERE = f"""{VLLM_SAMPLING} include_stop_str_in_output request_id session_id vllm_xargs kv_transfer_params
    ec_transfer_params structured_outputs.json structured_outputs.json_object structured_outputs.regex
    structured_outputs.choice structured_outputs.grammar structured_outputs.disable_any_whitespace
    structured_outputs.disable_additional_properties structured_outputs.whitespace_pattern
    structured_outputs.structural_tag"""
VLLM_COMPLETING = f"""{VLLM_EVERYWHERE} min_p min_tokens stop_token_ids allowed_token_ids bad_words prompt_logprobs
    use_beam_search length_penalty watermarking spaces_between_special_tokens truncate_prompt_tokens truncation_side
    logprob_token_ids add_special_tokens return_token_ids return_tokens_as_token_ids return_weight_versions
    return_token_offsets routed_experts_prompt_start repetition_detection stream_interval thinking_token_budget
    stream_options.continuous_usage_stats response_format echo"""
VLLM_CHATTING = "chat_template_kwargs include_reasoning media_io_kwargs mm_processor_kwargs"
ROUTES = {
    COMPLETION: (completion.CompletionCreateParamsStreaming, CompletionBody, f"{VLLM_COMPLETING} prompt_embeds"),
    CHAT: (
        chat.CompletionCreateParamsStreaming,
        ChatBody,
        f"""{VLLM_COMPLETING} {VLLM_CHATTING} documents chat_template add_generation_prompt continue_final_message
        return_prompt_text mm_payload return_mm_kwargs""",
    ),
    RESPONSE: (
        response.ResponseCreateParamsStreaming,
        ResponsesBody,
        f"""{VLLM_EVERYWHERE} {VLLM_CHATTING} presence_penalty frequency_penalty enable_response_messages
        previous_input_messages""",
    ),
}
OPENED = {"stream_options", "text", "reasoning", "structured_outputs"}  # objects of options, walked field by field

FUNCTION = {"name": "f", "parameters": {"type": "object"}}
TOOLS = {CHAT: [{"type": "function", "function": FUNCTION}], RESPONSE: [{"type": "function", **FUNCTION}]}
TWO_CALLS = '<tool_call>{"name": "f", "arguments": {}}</tool_call>' * 2
ANSWERED = [*HI, {"role": "assistant", "content": "Ho"}]
# A value that must make a difference, and the other fields that it takes for that.
WORKING = {
    **dict.fromkeys(["temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty"], (0.5, {})),
    **dict.fromkeys(["n", "top_k", "seed", "min_tokens", "prompt_logprobs", "max_spec_tokens", "priority"], (2, {})),
    **dict.fromkeys(["max_tokens", "max_completion_tokens", "max_output_tokens", "repetition_penalty"], (3, {})),
    **dict.fromkeys(["stream", "ignore_eos", "include_stop_str_in_output", "return_token_ids"], (True, {})),
    **dict.fromkeys(["prompt", "input", "instructions", "stop", "cache_salt", "guided_regex"], ("x", {})),
    **dict.fromkeys(["skip_special_tokens", "add_generation_prompt", "include_reasoning"], (False, {})),
    **dict.fromkeys(["stop_token_ids", "allowed_token_ids"], ([9], {})),
    **dict.fromkeys(["bad_words", "guided_choice", "structured_outputs.choice"], (["x"], {})),
    **dict.fromkeys(["guided_json", "structured_outputs.json"], ({"type": "null"}, {})),
    **dict.fromkeys(["guided_grammar", "structured_outputs.grammar"], ('root ::= "x"', {})),
    **dict.fromkeys(["response_format", "text.format"], ({"type": "json_object"}, {})),
    **dict.fromkeys(["reasoning_effort", "reasoning.effort"], ("low", {})),
    "structured_outputs.regex": ("x", {}),
    "structured_outputs.json_object": (True, {}),
    "stream_options.include_usage": (True, {"stream": True}),
    "stream_options.continuous_usage_stats": (True, {"stream": True, "stream_options": {"include_usage": True}}),
    "logit_bias": ({"9": 1}, {}),
    "prediction": ({"type": "content", "content": "x"}, {}),
    "messages": (ANSWERED, {}),
    "documents": ([{"title": "a", "text": "b"}], {}),
    "chat_template_kwargs": ({"mood": "calm"}, {}),
    "continue_final_message": (True, {"messages": ANSWERED, "add_generation_prompt": False}),
    "echo": (True, {"messages": ANSWERED}),
    "include": (["message.output_text.logprobs"], {}),
    "top_logprobs": (2, {"logprobs": True}),
    "truncation": ("auto", {"input": [*[{"role": "user", "content": "x " * 400}] * 3, *HI]}),
    "model": ("another", {}),
    "best_of": (2, {}),
    "previous_response_id": ("unknown", {}),
    "thinking_token_budget": (2, {}),
}


def working(route):
    return WORKING | {
        "logprobs": (True if route == CHAT else 1, {}),
        "add_special_tokens": (route == CHAT, {}),
        "tools": (TOOLS.get(route), {}),
        "tool_choice": ("none", {"tools": TOOLS.get(route)}),
        "parallel_tool_calls": (False, {"tools": TOOLS.get(route)}),
    }


def paths(hints):
    """Of a TypedDict's or a pydantic model's fields."""
    for name, hint in hints.items():
        if name not in OPENED:
            yield name
            continue
        (inner,) = (one for one in (hint, *get_args(hint)) if is_typeddict(one) or hasattr(one, "model_fields"))
        inner_names = get_type_hints(inner) if is_typeddict(inner) else inner.model_json_schema()["properties"]
        yield from (f"{name}.{inner_name}" for inner_name in inner_names)


def all_paths(route):
    theirs, ours, vllm = ROUTES[route]
    declared = {name: field.annotation for name, field in ours.model_fields.items()}
    declared |= {"structured_outputs": ChatBody.model_fields["structured_outputs"].annotation}
    return {*paths(get_type_hints(theirs)), *paths(declared), *vllm.split()}


def refusals(route):
    return {**ROUTES[route][1].REFUSED, **(NEEDING_STATE if route == RESPONSE else {})}


def documented(opening):
    manual = (Path(__file__).parents[2] / "docs/api.md").read_text()
    return set(re.findall(r"`([\w.]+)`", manual[manual.index(opening) :].partition("\n\n")[0]))


def with_value(fields, path, value):
    name, _, inner = path.partition(".")
    return fields | {name: with_value(fields.get(name, {}), inner, value) if inner else value}


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp("fields"), max_position_embeddings=1024)
    rig = Rig(folder, chat_template=TEMPLATE)
    rig.input_processor.tokenizer.transformers.add_bos_token = True
    with local_service(rig, reasoning_parser="qwen3") as service:
        service.script = f"<think>Hm.</think>Ho.{TWO_CALLS}"
        scripted = service._scripted
        service._scripted = lambda request: (
            service._stepped if request.grammar or request.params.ignore_eos else scripted
        )(request)
        yield service


def post(service, route, fields):
    least = {CHAT: {"messages": HI}, COMPLETION: {"prompt": "Hi"}, RESPONSE: {"input": "Hi"}}[route]
    return service.http.post(route, json=least | {"seed": 0} | fields)


def effect(service, route, fields):
    """What the engine is asked, and what the client gets apart from ids, times and its own settings."""
    service.seen.clear()
    answer = post(service, route, fields)
    asked = [
        replace(one, id="", bias=bool(one.bias.tokens), token_filter=bool(one.token_filter)) for one in service.seen
    ]
    is_response = route == RESPONSE and answer.is_success and not fields.get("stream")
    text = json.dumps(answer.json()["output"]) if is_response else answer.text
    return answer.status_code, asked, re.sub(r'[0-9a-f]{32}|"created\w*": ?\d+', "", text)


@pytest.mark.parametrize("route", ROUTES)
def test_every_field_works_or_is_refused_or_is_listed_as_without_effect(service, route):
    idle, refused = documented("These fields cannot change a reply"), refusals(route)
    assert not idle & {*refused, *working(route)}
    assert not all_paths(route) - {*idle, *refused, *working(route)}
    for path in all_paths(route) - {*idle, *refused}:
        value, others = working(route)[path]
        changed = effect(service, route, with_value(others, path, value))
        assert changed != effect(service, route, others), path
        assert changed[0] == {"model": 404, "best_of": 400, "previous_response_id": 400}.get(path, 200), (path, changed)


@pytest.mark.parametrize("route", ROUTES)
def test_a_refused_field_is_named_and_documented_and_passes_when_it_asks_for_nothing(service, route):
    others = {"structured_outputs": {"regex": "a"}}
    plain = effect(service, route, others)
    assert plain[0] == 200
    assert refusals(route).keys() <= documented("These fields would change the reply")
    for path, neutral in refusals(route).items():
        error = post(service, route, with_value(others, path, "x")).json()["error"]
        assert error["param"] == path.partition(".")[0]
        assert error["message"].startswith(f"{path} is not supported")
        for value in (None, *neutral):
            assert effect(service, route, with_value(others, path, value)) == plain, path


def test_documents_reach_a_template_that_reads_them_and_are_refused_by_any_other(service, tiny):
    fields = {"messages": HI, "documents": [{"text": "Otters float."}]}
    assert "Otters float." in service.rig.input_processor.tokenizer.decode(
        service.http.post("/tokenize", json=fields).json()["tokens"]
    )
    with local_service(Rig(tiny)) as plain:
        for route in (CHAT, "/tokenize", "/invocations"):
            assert plain.http.post(route, json=fields).json()["error"]["param"] == "documents"
        assert plain.http.post("/tokenize", json={"messages": HI, "chat_template": "x"}).status_code == 400


def test_truncation_drops_the_fewest_turns_and_keeps_the_instructions(service):
    turns = [{"role": role, "content": f"{role[0]}{n}" + "é" * 90} for n in range(9) for role in ("user", "assistant")]
    fields = {"instructions": "Be brief", "input": turns[:-1], "max_output_tokens": 300}
    assert post(service, RESPONSE, fields).json()["error"]["param"] == "input"
    assert post(service, RESPONSE, fields | {"truncation": "auto"}).json()["truncation"] == "auto"
    prompt = service.rig.input_processor.tokenizer.decode(service.seen[-1].prompt)
    assert re.findall(r"Be brief|[ua]\d", prompt) == ["Be brief", "u7", "a7", "u8"]
    assert post(service, RESPONSE, fields | {"input": turns[-5:-1]}).status_code == 400
    assert post(service, RESPONSE, {"input": "é" * 900, "truncation": "auto"}).status_code == 400
