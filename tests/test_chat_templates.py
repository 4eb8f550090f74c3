"""Conversations under templates that each take only part of what the API allows."""

# ruff: noqa: RUF001  (DeepSeek's markers have wide bars)

from pathlib import Path
from types import SimpleNamespace

import pytest

from specserve.chat.probing import profile_of
from specserve.chat.reasoning import CHANNELS, GEMMA4, THINK_TAGS
from specserve.chat.tool_formats import MISTRAL, MISTRAL_WITH_IDS, PYTHONIC, tool_format
from specserve.checkpoint.sources import TokenizerSource
from specserve.engine.input_processor import InputProcessor
from specserve.errors import RequestError
from specserve.tokenizer.tokenizer import Tokenizer
from tests.conformance.conversations import TOOLS, check_conversations, say
from tests.conformance.replies import check_calls
from tests.support.chat_templates import TEMPLATES

ASK = say("user", "Ask")


@pytest.fixture
def under(tiny):
    def input_processor(template, **settings):
        tokenizer = Tokenizer(TokenizerSource(Path(tiny), {"model_type": "llama"}, chat_template=template))
        return InputProcessor(SimpleNamespace(eos_tokens=frozenset()), tokenizer, **settings)

    return input_processor


def calling(*names, **fields):
    calls = [{"id": name, "function": {"name": name, "arguments": '{"a":1}'}} for name in names]
    return {"role": "assistant", "content": None, "tool_calls": calls, **fields}


def result(name):
    return {"role": "tool", "tool_call_id": name, "content": name.upper()}


@pytest.mark.parametrize("name", TEMPLATES)
def test_nothing_is_lost_and_the_templates_own_calls_are_parsed(under, name):
    input_processor = under(TEMPLATES[name])
    assert input_processor.tool_format.name == ("hermes" if name in ("plain", "alternating") else name)
    check_conversations(input_processor)
    check_calls(input_processor)


def test_calls_of_earlier_turns_are_kept_from_a_template_that_drops_them(under):
    recent = "'user' not in messages[loop.index :] | map(attribute='role')"
    template = TEMPLATES["hermes"].replace("{% for call in m.tool_calls or [] %}", "{% for call in calls %}")
    template = template.replace("<{{ m.role }}>", f"<{{{{ m.role }}}}>{{% set calls = m.tool_calls if {recent} %}}")
    input_processor = under(template)
    assert not input_processor.profile.needs.calls_as_text
    check_conversations(input_processor)


def test_a_greeting_and_a_lone_instruction_reach_a_template_whose_roles_alternate(under):
    render = under(TEMPLATES["alternating"]).render_chat
    prompt = render([say("system", "Rule"), say("assistant", "Greeting"), ASK])
    assert prompt.index("WordRule") < prompt.index("WordGreeting") < prompt.index("WordAsk")
    assert "WordRule" in render([say("system", "Rule")])


def test_a_later_system_message_is_left_alone_where_the_template_keeps_it(under):
    render = under(
        "{{ (messages | selectattr('role', 'eq', 'system') | map(attribute='content') | list)[-1:] | join }}"
        "{% for m in messages if m.role != 'system' %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    ).render_chat
    assert render([ASK, say("system", "Later")]) == "WordLater<user>WordAsk"
    assert render([say("system", "Rule"), ASK, say("system", "Later")]) == "WordRule<user>WordAsk<user>WordLater"


@pytest.mark.parametrize("value", ["[" * 700 + "]" * 700, "[" + "[]," * (1 << 17) + "1]"], ids=["deep", "wide"])
def test_arguments_that_are_costly_to_parse_stay_text(under, value):
    call = {"function": {"name": "f", "arguments": f'{{"a":{value}}}'}}
    messages = [ASK, {"role": "assistant", "tool_calls": [call]}]
    assert value in under(TEMPLATES["plain"], tool_parser="gemma4").render_chat(messages)


def test_the_check_notices_what_a_template_loses(under):
    with pytest.raises(AssertionError, match="lacks"):
        check_conversations(under("{{ messages[-1].content }}"))


def test_the_prompt_of_a_template_without_tools_is_fixed(under):
    """Stored verdicts and prefix caches rely on it."""
    messages = [say("developer", "Rule"), ASK, calling("f", "g", reasoning="Hm."), result("f"), result("g")]
    assert under(TEMPLATES["plain"]).render_chat(messages, tools=TOOLS[1:]) == (
        '<system>WordRule\n\nYou can call these functions:\n{"type": "function", "function": {"name": "tool_two"}}\n\n'
        "To call one, answer in this form:\n"
        '<tool_call>\n{"name": "FUNCTION_NAME", "arguments": {"ARGUMENT_NAME": "VALUE"}}\n</tool_call></s>'
        '<user>WordAsk</s><assistant><tool_call>\n{"name": "f", "arguments": {"a": 1}}\n</tool_call>\n'
        '<tool_call>\n{"name": "g", "arguments": {"a": 1}}\n</tool_call></s>'
        "<user><tool_response>\nF\n</tool_response></s><user><tool_response>\nG\n</tool_response></s>"
    )


def test_a_template_that_takes_everything_gets_the_conversation_as_it_is(under):
    input_processor = under(TEMPLATES["hermes"])
    parsed = [{"function": {"name": name, "arguments": {"a": 1}}} for name in "fg"]
    first = calling("f", "g", content="So.", reasoning_content="Hm.")
    rest = [result("f"), result("g"), ASK, ASK, say("system", "Later")]
    expected = input_processor.tokenizer.render_chat([ASK, first | {"tool_calls": parsed}, *rest], {}, tools=TOOLS)
    assert input_processor.render_chat([ASK, first, *rest], tools=TOOLS) == expected


def test_a_later_round_gets_the_header_that_its_template_forgets(under):
    messages = [ASK, calling("f"), result("f"), ASK, calling("g", content="So."), result("g")]
    prompt = under(TEMPLATES["deepseek_v3"]).render_chat(messages)
    assert "WordAsk</s><assistant>So.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>g\n" in prompt


BLOCKS = TEMPLATES["hermes"].replace("m.reasoning_content", "false")
BLOCKS = BLOCKS.replace(
    "{{ m.content }}",
    "{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for block in m.content %}{{ block.text or '[THINK]' + block.thinking }}{% endfor %}{% endif %}",
)


@pytest.mark.parametrize(
    "template", [TEMPLATES["hermes"], TEMPLATES["gemma4"], TEMPLATES["openai"], BLOCKS], ids=range(4)
)
@pytest.mark.parametrize("field", ["reasoning", "reasoning_content"])
def test_reasoning_that_is_sent_back_goes_where_the_template_reads_it(under, template, field):
    prompt = under(template).render_chat([ASK, calling("f", content="So.", **{field: "Hm."}), result("f")])
    assert (prompt.count("Hm."), prompt.count("So.")) == (1, 1)


def test_the_reasoning_format_and_its_switch_are_found(under):
    found = [profile_of(TEMPLATES[name]).reasoning for name in ("plain", "hermes", "deepseek_v3", "gemma4", "openai")]
    assert found == [None, THINK_TAGS, THINK_TAGS, GEMMA4, CHANNELS]
    render = under(TEMPLATES["deepseek_v3"]).render_chat
    prompts = [render([ASK], {"reasoning_effort": effort}, add_generation_prompt=True) for effort in ("none", "high")]
    assert [prompt.endswith("<think>") for prompt in prompts] == [False, True]


def test_a_named_parser_takes_the_templates_variant_of_its_format():
    detected = profile_of(TEMPLATES["mistral"]).tool_format
    assert [tool_format("mistral", detected), tool_format("mistral", None)] == [MISTRAL_WITH_IDS, MISTRAL]
    assert tool_format("pythonic", detected) is PYTHONIC


def test_a_developer_keeps_the_role_only_if_the_template_knows_it(under):
    knowing = TEMPLATES["plain"].replace("<{{ m.role }}>", "<{{ 'dev' if m.role == 'developer' else m.role }}>")
    prompts = [under(template).render_chat([say("developer", "")]) for template in (TEMPLATES["plain"], knowing)]
    assert prompts == ["<system>Word</s>", "<dev>Word</s>"]


def test_documents_are_refused_unless_they_change_the_prompt(under):
    documents = [{"text": "Otters float."}]
    render = under(TEMPLATES["plain"] + "{{ documents if mode == 'rag' }}").render_chat
    assert "Otters float." in render([ASK], {"mode": "rag"}, documents=documents)
    with pytest.raises(RequestError, match="does not read documents"):
        render([ASK], documents=documents)


def test_tools_that_a_template_cannot_translate_are_described(under):
    template = "{% for tool in tools or [] %}{{ tool.function.name + tool.function.parameters.type }}{% endfor %}"
    untyped = {"type": "function", "function": {"name": "f", "parameters": {"properties": {}}}}
    render = under(template + TEMPLATES["plain"]).render_chat
    assert render([ASK], tools=TOOLS).startswith("tool_oneobjecttool_twoobject<user>")
    assert '"name": "f"' in render([ASK], tools=[untyped])


def test_a_template_that_only_reads_tools_from_a_message_has_them_described(under):
    template = "{% for message in messages %}{{ message.content }}{{ message['tools'] }}{% endfor %}"
    assert "tool_one" in under(template).render_chat([ASK], tools=TOOLS)
