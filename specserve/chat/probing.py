"""Finds out what a chat template accepts and which formats it writes, by rendering small conversations through it.

Each text in a probe is a word of its own. For each need, the first value with which no word is lost is taken.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from transformers.utils.chat_template_utils import render_jinja_template

from specserve.chat.adaptation import Needs
from specserve.chat.argument_syntax import to_json
from specserve.chat.messages import Message
from specserve.chat.prompts import Tools, prompt_for
from specserve.chat.reasoning import REASONING_PARSERS, Reasoning
from specserve.chat.tool_formats import FORMATS, HERMES, ToolFormat
from specserve.errors import RequestError
from specserve.tokenizer.tokenizer import with_fixed_date

_TEMPLATES_KEPT = 32
_WORD = re.compile(r"Probe\w+")
_SPECIAL_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "pad", "unk")}
# The variables with which templates turn reasoning on and off, each with its value for on and for off.
_SWITCHES: dict[str, tuple[Any, Any]] = {
    "enable_thinking": (True, False),
    "thinking": (True, False),
    "reasoning": (True, False),
    "thinking_mode": ("thinking", "chat"),
    "thinking_budget": (-1, 0),
}
_DOCUMENTS = [dict.fromkeys(["title", "text", "content", "doc_id"], "ProbeDocument")]
_SHORT_ID = "a1b2c3d4e"


def _say(role: str, word: str = "", **fields: Any) -> Message:
    return {"role": role, "content": word and f"Probe{word}", **fields}


def _tool(name: str) -> Message:
    parameters = {"type": "object", "properties": {"city": {"type": "string", "description": "Where."}}}
    return {"type": "function", "function": {"name": name, "description": "Looks up.", "parameters": parameters}}


def _calls(*labels: str, text: str = "", arguments: str = "", call_id: str = "", **fields: Any) -> Message:
    calls = [
        {
            "id": call_id or f"call_with_a_long_id_{label}",
            "function": {"name": f"ProbeName{label}", "arguments": arguments or to_json({"city": f"ProbeCity{label}"})},
        }
        for label in labels
    ]
    return _say("assistant", text, tool_calls=calls, **fields)


def _result(label: str) -> Message:
    return _say("tool", f"Result{label}", tool_call_id=f"call_with_a_long_id_{label}")


_SYSTEM, _ASK, _ANSWER = _say("system", "System"), _say("user", "Ask"), _say("assistant", "Answer")
_ASK_AGAIN = _say("user", "Again")
_ROUND = [_ASK, _calls("A"), _result("A")]
_TOOLS = [_tool("look_up")]


@dataclass(frozen=True)
class TemplateProfile:
    needs: Needs
    tool_format: ToolFormat | None
    reasoning: Reasoning | None
    switches: tuple[str, ...]

    def with_switches(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        """`reasoning_effort` sets the template's own switches, unless the variables set one of them."""
        effort = variables.get("reasoning_effort")
        if not effort or any(name in variables for name in self.switches):
            return dict(variables)
        return {**variables, **{name: _SWITCHES[name][effort == "none"] for name in self.switches}}


@lru_cache(_TEMPLATES_KEPT)
def profile_of(template: str) -> TemplateProfile:
    return _Prober(template).profile()


def reads_documents(template: str, variables: Mapping[str, Any]) -> bool:
    """A template may show them only in a mode that a variable selects."""
    return _always_reads_documents(template) or (bool(variables) and _Prober(template).reads_documents(variables))


@lru_cache(_TEMPLATES_KEPT)
def _always_reads_documents(template: str) -> bool:
    return _Prober(template).reads_documents({})


class _Prober:
    def __init__(self, template: str) -> None:
        self._template, self._needs = with_fixed_date(template), Needs()
        self._tools: Tools = None

    def profile(self) -> TemplateProfile:
        # Some templates are only for conversations with tools.
        self._tools = _TOOLS if self._prompt([_ASK], tools=_TOOLS) else None
        if not self._keeps([_ASK]):  # nothing can be learned about it, so it gets what it is sent
            return TemplateProfile(self._needs, None, None, ())
        self._probe_turns()
        self._probe_tools()
        self._probe_calls()
        detected = self._tool_format()
        self._need(own_format=detected or HERMES)
        self._probe_rounds()
        self._probe_roles()
        self._probe_reasoning()
        switches = tuple(filter(self._is_switch, _SWITCHES))
        return TemplateProfile(self._needs, detected, self._reasoning_format(), switches)

    def reads_documents(self, variables: Mapping[str, Any]) -> bool:
        for tools in (None, _TOOLS):
            prompt = self._prompt([_ASK], tools=tools, variables={**variables, "documents": _DOCUMENTS})
            if prompt and prompt != self._prompt([_ASK], tools=tools, variables=variables):
                return True
        return False

    def _prompt(
        self,
        messages: Sequence[Message],
        /,
        tools: Tools = (),  # by default, those of every probe
        variables: Mapping[str, Any] | None = None,
        **changes: Any,
    ) -> str:
        """Empty if the template refuses. `changes` are to the needs that have been found so far."""

        def render(flat: list[Message], shown: Tools) -> str:
            fixed = {"add_generation_prompt": True, **_SPECIAL_TOKENS}
            try:
                options = fixed | dict(variables or {})
                return str(render_jinja_template([flat], shown, chat_template=self._template, **options)[0][0])
            except Exception as error:  # a template may raise anything for a conversation that it does not expect
                raise RequestError(str(error), "messages") from error

        try:
            needs, tools = replace(self._needs, **changes), self._tools if tools == () else tools
            return prompt_for(messages, tools, needs, needs.own_format, render, may_call=False)
        except RequestError:
            return ""

    def _keeps(self, messages: Sequence[Message], **changes: Any) -> bool:
        prompt = self._prompt(messages, **changes)
        return all(word in prompt for word in _WORD.findall(repr(messages)))

    def _choose(self, probes: Sequence[Sequence[Message]], *options: dict[str, Any]) -> bool:
        """Takes the first of the options with which the probes lose nothing, unless they lose nothing as it is."""
        for changes in ({}, *options):
            if all(self._keeps(messages, **changes) for messages in probes):
                self._need(**changes)
                return True
        return False

    def _need(self, **changes: Any) -> None:
        self._needs = replace(self._needs, **changes)

    def _probe_turns(self) -> None:
        repeated = [[_ASK, _ASK_AGAIN], [_ASK, _ANSWER, _say("assistant", "More"), _ASK_AGAIN]]
        self._choose(repeated, {"merged_turns": True})
        self._choose([[_ASK, _say("assistant"), _ASK_AGAIN]], {"empty_answer": " "}, {"empty_answer": "..."})
        self._choose([[_ANSWER, _ASK]], {"first_question": ""}, {"first_question": "..."})

    def _probe_tools(self) -> None:
        with_one, with_two = (self._prompt([_ASK], tools=tools) for tools in (_TOOLS, [_tool("a"), _tool("b")]))
        bare = [{"type": "function", "function": {"name": "look_up"}}]
        self._need(tools_as_text=with_one == with_two, whole_tools=bool(with_one) and not self._prompt([_ASK], bare))

    def _probe_calls(self) -> None:
        forms = [
            {"results_as_text": as_text, "named_results": is_named, "ids": ids, "arguments": kind, "null_content": null}
            for as_text, is_named in ((False, False), (False, True), (True, False))
            for ids in ("any", "nine characters", "with the name")
            for kind in ("any", "text")
            for null in (False, True)
        ]
        if not self._choose([_ROUND], *forms[1:]):
            self._need(calls_as_text=True, results_as_text=True)
            return
        # Some write a call's arguments as Python would, and some add an empty turn for an empty text.
        prompt = self._prompt(_ROUND)
        if "{'city': " in prompt and self._keeps(_ROUND, arguments="text"):
            self._need(arguments="text")
        if self._keeps(_ROUND, null_content=True) and len(self._prompt(_ROUND, null_content=True)) < len(prompt):
            self._need(null_content=True)
        odd = [[_ASK, _calls("A", arguments=text), _result("A")] for text in ('{"city": "ProbeCut', '["ProbeListed"]')]
        self._choose(odd, {"arguments": "object"})

    def _tool_format(self) -> ToolFormat | None:
        if self._needs.calls_as_text:
            return None
        prompt = self._prompt([_ASK, _calls("A", call_id=_SHORT_ID), _result("A")])
        reply, arguments = prompt.rpartition("ProbeAsk")[2], to_json({"city": "ProbeCityA"})
        written = {
            style: style.start + style.opening("ProbeNameA", arguments, _SHORT_ID if style.has_short_ids else "0")
            for style in FORMATS
        }
        exactly = (style for style, text in written.items() if text in reply)
        but_for_spaces = (style for style, text in written.items() if "".join(text.split()) in "".join(reply.split()))
        by_marker = (style for style in FORMATS if style.opener in reply)
        return next(exactly, None) or next(but_for_spaces, None) or next(by_marker, None)

    def _probe_rounds(self) -> None:
        two_calls = [_ASK, _calls("A", "B"), _result("A"), _result("B")]
        self._choose([two_calls], {"one_call_per_message": True})
        one_id = [_ASK, _calls("A", call_id=_SHORT_ID), _say("tool", "Result", tool_call_id=_SHORT_ID)]
        shows_ids = self._prompt(one_id).count(_SHORT_ID) > 1 or self._needs.ids == "with the name"
        self._need(ordered_results=not shows_ids)
        self._choose([[*_ROUND, _ANSWER, _ASK_AGAIN]], {"earlier_turns_as_text": True})
        self._choose([[*_ROUND, _ASK_AGAIN]], {"answers_before_users": True})

        self._probe_texts_beside_calls()
        self._choose([[_ASK, _ANSWER, *_ROUND[1:]]], {"merged_turns": True})
        stray = [[_ASK, _ANSWER, _result("A")], [*_ROUND, _result("B")]]
        if self._needs.results_as_text or not all(map(self._keeps, stray)):
            self._need(stray_results_as_text=True)
        self._choose([[_ASK, _ANSWER, _say("function", "Result", name="look_up")]], {"function_role_as_text": True})

    def _probe_texts_beside_calls(self) -> None:
        rounds = [_ASK, _calls("A", text="TextA"), _result("A"), _calls("B", text="TextB"), _result("B")]
        style = self._needs.own_format
        has_opener = style.start.startswith(style.opener)
        turns = self._prompt([*_ROUND, _ANSWER, _ASK_AGAIN, _calls("B"), _result("B")]).rpartition("ProbeAsk")[2]
        header, *openings = turns.split(style.opener)
        if has_opener and header and len(openings) == 1:  # DeepSeek's would leave later calls inside the user's turn
            header = header.removeprefix(turns.rpartition("ProbeAgain")[2].partition(style.between)[0])
            self._need(missing_header=header, text_in_open_rounds="spliced", text_in_past_rounds="spliced")
            return
        for need, messages in (
            ("text_in_open_rounds", rounds),
            ("text_in_past_rounds", [*rounds, _ANSWER, _ASK_AGAIN]),
        ):
            for placement in ("beside", *(["spliced"] if has_opener else []), "own message"):
                changes: dict[str, Any] = {need: placement}
                prompt = self._prompt(messages, **changes)
                if all(0 <= prompt.find(f"ProbeText{label}") < prompt.find(f"ProbeCity{label}") for label in "AB"):
                    self._need(**changes)
                    break

    def _probe_roles(self) -> None:
        if not self._keeps([_SYSTEM, _ASK]):
            self._need(system="in first user")
        self._choose([[_SYSTEM, *_ROUND]], {"system": "in last user"})
        later = _say("system", "Later")
        self._choose([[_SYSTEM, later, _ASK]], {"one_leading_system": True})
        self._choose([[_SYSTEM, _ASK, _ANSWER, later, _ASK_AGAIN]], {"later_system_as_user": True})
        only_later = [[_ASK, _ANSWER, later, _ASK_AGAIN], [_ASK, _ANSWER, later]]
        self._need(only_system_may_be_later=all(self._keeps(one, later_system_as_user=False) for one in only_later))
        self._need(lone_system_as_user=not self._keeps([_SYSTEM], tools=None))

        # Many write whatever role they are given, which does not mean that the model knows it.
        system, developer, unknown = (
            self._prompt([_say(role, "System"), _ASK], developer_as_system=False)
            for role in ("system", "developer", "stranger")
        )
        if "ProbeSystem" in developer and developer not in (system, unknown.replace("stranger", "developer")):
            later_one = [_SYSTEM, _ASK, _ANSWER, _say("developer", "Later"), _ASK_AGAIN]
            self._need(developer_as_system=not self._keeps(later_one, developer_as_system=False))

    def _probe_reasoning(self) -> None:
        reasoned = [_ASK, _calls("A", text="Text", reasoning="ProbeThought"), _result("A")]
        for place in ("field", "thinking", "block"):
            prompt = self._prompt(reasoned, reasoning=place)
            # A template that knows no blocks may still print the list of them.
            if "ProbeThought" in prompt and not re.search("""['"]thinking['"]""", prompt):
                self._need(reasoning=place)
                return

    def _is_switch(self, name: str) -> bool:
        on, off = (self._prompt([_ASK], variables={name: value}) for value in _SWITCHES[name])
        return bool(on and off) and on != off

    def _reasoning_format(self) -> Reasoning | None:
        """The one whose markers the template writes, or removes from an earlier answer."""
        reasoned = [_ASK, _calls("A", reasoning="ProbeThought"), _result("A")]
        on, off = ({name: values[side] for name, values in _SWITCHES.items()} for side in (0, 1))
        texts = [self._prompt(one, variables=variables) for one in ([_ASK], reasoned) for variables in ({}, on, off)]
        for known in dict.fromkeys(REASONING_PARSERS.values()):
            earlier = _say("assistant") | {"content": f"{known.opener}ProbeThought{known.closer}ProbeAnswer"}
            prompt = self._prompt([_ASK, earlier, _ASK_AGAIN])
            is_removed = "ProbeAnswer" in prompt and "ProbeThought" not in prompt
            if is_removed or any(known.opener in text for text in texts):
                return known
        return None
