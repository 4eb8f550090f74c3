"""Small chat templates, each as particular as those of one family."""

# ruff: noqa: RUF001  (DeepSeek's markers have wide bars)

_TOOLS = "{% if tools %}<tools>{{ tools | tojson }}</tools>{% endif %}"
_TURN = "<{{ m.role }}>{{ m.content }}"
_ALTERNATING = (
    "{% for m in turns if m.role != 'tool' and not m.tool_calls %}"
    "{{ raise_exception('roles must alternate') if m.role != loop.cycle('user', 'assistant') }}{% endfor %}"
)
_WITHOUT_SYSTEM = (
    "{% set system = messages[0].content if messages[0].role == 'system' else '' %}"
    "{% set turns = messages[1:] if messages[0].role == 'system' else messages %}"
)


def _template(message, before=_TOOLS, after="<assistant>", turns="messages"):
    loop = "{% for m in " + turns + " %}" + message + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}" + after + "{% endif %}"


def _each_call(text):
    return "{% for call in m.tool_calls or [] %}{% set f = call.function %}" + text + "{% endfor %}"


TEMPLATES = {
    # It writes any role and knows no tools, whatever its text may mention.
    "plain": _template(_TURN + "</s>", before="{# tools, tool_calls, documents, [TOOL_CALLS], ipython #}"),
    # It takes only users and the assistant, in turn, and no empty text.
    "alternating": _template(
        "{{ raise_exception('no') if m.role not in ('user', 'assistant') or not m.content }}" + _TURN + "</s>",
        before="{% set turns = messages %}" + _ALTERNATING,
    ),
    "hermes": _template(
        "<{{ m.role }}>{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
        + _each_call('<tool_call>\n{"name": "{{ f.name }}", "arguments": {{ f.arguments | tojson }}}\n</tool_call>')
        + "</s>",
        after="<assistant>{{ '<think></think>' if enable_thinking is false }}",
    ),
    # One call in a message, whose text it drops.
    "llama3_json": _template(
        "{% if m.tool_calls %}{{ raise_exception('one call') if m.tool_calls | length > 1 }}<assistant>"
        + _each_call('{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}}')
        + "{% else %}"
        + _TURN
        + "{% endif %}</s>"
    ),
    # Ids of nine characters, no text beside calls, and the system message only in a last message of the user.
    "mistral": _template(
        "{% if m.role == 'user' %}[INST]{{ system if loop.last }}{{ m.content }}[/INST]"
        "{% elif m.role == 'tool' %}[RESULT]{{ m.tool_call_id }}{{ m.content }}"
        "{% else %}{{ m.content if not m.tool_calls }}"
        + _each_call(
            "{{ raise_exception('bad id') if call.id | length != 9 }}"
            "[TOOL_CALLS]{{ f.name }}[CALL_ID]{{ call.id }}[ARGS]{{ f.arguments | tojson }}"
        )
        + "</s>{% endif %}",
        before=_WITHOUT_SYSTEM + _ALTERNATING + _TOOLS,
        after="",
        turns="turns",
    ),
    # It needs an object of arguments, and takes a system message only at the start.
    "qwen3_coder": _template(
        "{{ raise_exception('too late') if m.role == 'system' and not loop.first }}"
        + _TURN
        + _each_call(
            "<tool_call>\n<function={{ f.name }}>\n{% for key, value in f.arguments | items %}<parameter={{ key }}>\n"
            "{{ value | tojson if value is iterable and value is not string else value }}\n</parameter>\n{% endfor %}"
            "</function>\n</tool_call>"
        )
        + "</s>"
    ),
    # Arguments as text, calls only with a content of None, and a header only before the first of all calls.
    "deepseek_v3": _template(
        "{% if m.content is none %}"
        + _each_call(
            "{{ '\n' if seen.call else '<assistant><｜tool▁calls▁begin｜>' }}{% set seen.call = true %}"
            "{{ '<｜tool▁call▁begin｜>function<｜tool▁sep｜>' + f.name + '\n```json\n' + f.arguments }}"
            "\n```<｜tool▁call▁end｜>"
        )
        + "<｜tool▁calls▁end｜>{% else %}"
        + _TURN
        + "{% endif %}</s>",
        before="{% set seen = namespace(call=false) %}",
        after="<assistant>{{ '<think>' if thinking }}",
    ),
    # A call's name shows only in its id.
    "kimi_k2": _template(
        _TURN
        + "{{ m.tool_call_id }}{{ '<|tool_calls_section_begin|>' if m.tool_calls }}"
        + _each_call(
            "<|tool_call_begin|>{{ call.id }}<|tool_call_argument_begin|>{{ f.arguments | tojson }}<|tool_call_end|>"
        )
        + "{{ '<|tool_calls_section_end|>' if m.tool_calls }}</s>"
    ),
    # A message's text comes after its calls.
    "gemma4": _template(
        "<{{ m.role }}>{% if m.reasoning %}<|channel>thought\n{{ m.reasoning }}<channel|>{% endif %}"
        + _each_call("<|tool_call>call:{{ f.name }}{{ value(f.arguments) }}<tool_call|>")
        + "{{ m.content }}</s>",
        before="{% macro value(v) %}{% if v is string %}<|\"|>{{ v }}<|\"|>{% elif v is mapping %}{{ '{' }}"
        "{% for key in v %}{{ key }}:{{ value(v[key]) }}{{ ',' if not loop.last }}{% endfor %}}"
        "{% elif v is sequence %}[{% for one in v %}{{ value(one) }}{{ ',' if not loop.last }}{% endfor %}]"
        "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}" + _TOOLS,
    ),
    # Only a message's first call, one place for its text or its reasoning, and tools that must have a description.
    "openai": _template(
        "<|start|>{{ m.role }}{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
        "{{ raise_exception('not both') if m.content and m.thinking }}{% if m.content or m.thinking %}"
        "<|channel|>analysis<|message|>{{ m.content or m.thinking }}<|end|><|start|>assistant{% endif %}"
        " to=functions.{{ f.name }}<|channel|>commentary json<|message|>{{ f.arguments | tojson }}<|call|>"
        "{% else %}<|channel|>final<|message|>{{ m.content }}<|end|>{% endif %}",
        before="{% for tool in tools or [] %}{{ tool.function.name + tool.function.description }}{% endfor %}",
        after="<|start|>assistant",
    ),
}
