"""The tools of the Responses API as plain functions, which is all that chat templates know."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from specserve.errors import RequestError
from specserve.server.api.arguments import INPUT
from specserve.server.api.lark_patterns import lark_pattern
from specserve.server.http.json_body import MAX_TOOLS
from specserve.structured_outputs import check_size

Json = dict[str, Any]

TOOL_SEARCH = "tool_search"
MAX_GRAMMARS = 16
_LONGEST_NAMESPACE = 128  # each of its tools repeats it
_FUNCTION_FIELDS = ("name", "description", "parameters", "strict")


class Callee(NamedTuple):
    """A function as the client knows it."""

    item_type: str  # of its calls
    name: str
    namespace: str | None = None


def function_name(name: str, namespace: object) -> str:
    """Some formats of calls allow no dot in a name."""
    return f"{namespace}__{name}" if namespace else name


class _Offer(NamedTuple):
    tool: Any
    namespace: str | None = None
    preface: object = None  # the namespace's description. Only its first tool has it, since it may be long

    @property
    def name(self) -> str:
        match self.tool:
            case {"type": "tool_search"}:
                return TOOL_SEARCH
            case {"name": str(name)}:
                return function_name(name, self.namespace)
        return ""  # it is refused when it is read


def _offers(tools: list[Any]) -> Iterator[_Offer]:
    for tool in tools:
        match tool:
            case {"type": "namespace", "name": str(namespace), "tools": [*members]}:
                if len(namespace) > _LONGEST_NAMESPACE:
                    raise RequestError(f"a namespace's name may have at most {_LONGEST_NAMESPACE} characters", "tools")
                for number, member in enumerate(members):
                    yield _Offer(member, namespace, None if number else tool.get("description"))
            case _:
                yield _Offer(tool)


class Toolbox:
    def __init__(self, tools: list[Json], loaded_tools: list[Any]) -> None:
        """`loaded_tools` come from items of the input. The last of a name counts, unless `tools` has that name."""
        check_size(tools, "tools")
        offers = list(_offers(tools))
        given = {offer.name for offer in offers}
        loaded = {offer.name: offer for offer in _offers(loaded_tools)}
        offers += [offer for name, offer in loaded.items() if name not in given]
        if len(offers) > MAX_TOOLS:
            raise RequestError(f"there may be at most {MAX_TOOLS} tools, with those in namespaces", "tools")
        if loaded:
            check_size(offers, "tools")
        self._callees: dict[str, Callee] = {}
        self._patterns: dict[str, str] = {}  # for the inputs of custom tools, by the function's name
        functions = [self._function(offer) for offer in offers]
        self.chat_tools = [*map(_as_chat_tool, functions)]
        # Apart from those in the prompt, where a grammar's pattern would take thousands of tokens.
        self.enforced_tools = [_as_chat_tool(self._enforced(function)) for function in functions]

    def callee(self, name: str) -> Callee:
        """Models often leave out the namespace."""
        alike = [callee for callee in self._callees.values() if callee.name == name]
        return self._callees.get(name) or (alike[0] if len(alike) == 1 else Callee("function_call", name))

    def chat_choice(self, choice: Any) -> Any:
        match choice:
            case {"type": "function" | "custom", "name": str(name)}:
                _, name, namespace = self.callee(function_name(name, choice.get("namespace")))
                return _as_chat_tool({"name": function_name(name, namespace)})
            case {"type": "tool_search"}:
                return _as_chat_tool({"name": TOOL_SEARCH})
            case {"type": "allowed_tools", "mode": mode, "tools": [*tools]}:
                allowed = []
                for tool in tools:
                    allowed += self._allowed(tool)
                    if max(len(tools), len(allowed)) > MAX_TOOLS:
                        raise RequestError(f"allowed_tools may name at most {MAX_TOOLS} tools", "tool_choice")
                return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": allowed}}
        return choice

    def _enforced(self, function: Json) -> Json:
        if (pattern := self._patterns.get(function["name"])) is None:
            return function
        return function | {"parameters": _taking_input({"pattern": f"^(?:{pattern})$"}), "strict": True}

    def _allowed(self, tool: object) -> list[Any]:
        match tool:
            case {"type": "namespace", "name": namespace}:
                names = (name for name, callee in self._callees.items() if callee.namespace == namespace)
                return [_as_chat_tool({"name": name}) for name in names]
            case {"type": "allowed_tools"}:
                raise RequestError("allowed_tools cannot be nested", "tool_choice")
        return [self.chat_choice(tool)]

    def _function(self, offer: _Offer) -> Json:
        tool, namespace = offer.tool, offer.namespace
        match tool:
            case {"type": "function", "name": str(name)}:
                callee, function = Callee("function_call", name, namespace), tool
            case {"type": "custom", "name": str(name)}:
                callee, function = Callee("custom_tool_call", name, namespace), self._custom(tool, offer.name)
            case {"type": "tool_search", "execution": "client"} if namespace is None:
                callee, function = Callee("tool_search_call", TOOL_SEARCH), tool | {"name": TOOL_SEARCH}
            case {"type": str(kind)}:
                raise RequestError(f"a tool of the type {kind[:40]!r} is incomplete or not supported", "tools")
            case _:
                raise RequestError("each tool needs a type", "tools")
        if not isinstance(callers := tool.get("allowed_callers") or ["direct"], list) or "direct" not in callers:
            raise RequestError("allowed_callers without direct is not supported", "tools")
        self._callees[offer.name] = callee
        kept = {key: value for key, value in function.items() if key in _FUNCTION_FIELDS and value is not None}
        if offer.preface:
            kept["description"] = f"{offer.preface}\n{kept.get('description', '')}".rstrip()
        return kept | {"name": offer.name}

    def _custom(self, tool: Json, name: str) -> Json:
        match tool.get("format"):
            case None | {"type": "text"}:
                about = {}
            case {"type": "grammar", "syntax": "regex" | "lark" as syntax, "definition": str(definition)}:
                if len(self._patterns) == MAX_GRAMMARS:
                    raise RequestError(f"at most {MAX_GRAMMARS} custom tools may have a grammar", "tools")
                if name in self._patterns:
                    raise RequestError("two tools have the same name", "tools")
                self._patterns[name] = lark_pattern(definition) if syntax == "lark" else definition
                about = {"description": f"Text that follows this {syntax} grammar:\n{definition}"}
            case _:
                raise RequestError("a custom tool's format must be text, or a grammar in lark or regex", "tools")
        return tool | {"parameters": _taking_input(about), "strict": None}


def _taking_input(keywords: Json) -> Json:
    properties = {INPUT: {"type": "string", **keywords}}
    return {"type": "object", "properties": properties, "required": [INPUT], "additionalProperties": False}


def _as_chat_tool(function: Json) -> Json:
    return {"type": "function", "function": function}
