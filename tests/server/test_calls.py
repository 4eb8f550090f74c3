"""Requests and replies as the API shapes them, for tokenizers and templates unlike SmolLM2's."""

import json

import pytest

from specserve.server.api.calls import Context
from specserve.server.api.chat import ChatCall
from specserve.server.api.chat_schemas import ChatBody
from specserve.server.api.completions import CompletionCall
from specserve.server.api.schemas import CompletionBody
from specserve.server.http.json_writer import json_pieces
from tests.support.engines import Rig
from tests.support.tiny_models import linked_copy, save_tiny_model, sentencepiece_tokenizer


def test_offsets_skip_a_bos_and_a_space_that_the_prompt_does_not_hold(tmp_path):
    rig = Rig(save_tiny_model(tmp_path, tokenizer=sentencepiece_tokenizer()))
    body = {"prompt": "a b a", "echo": True, "logprobs": 0, "max_tokens": 2, "logit_bias": {"1": 100}}
    call = CompletionCall(CompletionBody.parse(json.dumps(body).encode()), Context(rig.input_processor, "m"))
    (choice,) = json.loads("".join(json_pieces(call.whole(rig.run(call.requests)[0]))))["choices"]
    assert choice["logprobs"]["tokens"] == ["<s>", " a", " b", " a", "<s>", "<s>"]
    assert (choice["text"], choice["logprobs"]["text_offset"]) == ("a b a", [0, 0, 1, 3, 5, 5])


@pytest.mark.parametrize(
    ("calls", "rendered"),
    [([], "none"), ([{"function": {"arguments": "[1]"}}], "[1]"), ([{"function": {"arguments": "[1"}}], '"[1"')],
)
def test_tool_calls_reach_the_template_parsed_cut_off_or_not_at_all(tiny, tmp_path, calls, rendered):
    template = linked_copy(tiny, tmp_path) / "chat_template.jinja"
    template.unlink()
    template.write_text(
        "{{ messages[0].tool_calls[0].function.arguments | tojson if 'tool_calls' in messages[0] else 'none' }}"
    )
    rig, body = Rig(tmp_path), {"messages": [{"role": "assistant", "tool_calls": calls}]}
    (request,) = ChatCall(ChatBody.parse(json.dumps(body).encode()), Context(rig.input_processor, "m")).requests
    assert rig.engine.tokenizer.decode(request.prompt) == rendered
