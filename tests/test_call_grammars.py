"""In every format, whatever a grammar allows is parsed as calls that fit their schemas."""

import json
import random
from functools import cache, partial

import jsonschema
import numpy as np
import pytest

from specserve.chat.reply_form import Function, ReplyForm
from specserve.chat.tool_formats import FORMATS, GEMMA4, GLM, HARMONY, PYTHONIC, QWEN_XML
from specserve.errors import RequestError
from specserve.grammar.compiler import Compiler, error_of
from specserve.grammar.vocabulary import Vocabulary
from specserve.grammar.writer import GrammarWriter
from tests.conformance import replies

END = 256
NODE = {"type": "object", "properties": {"next": {"anyOf": [{"$ref": "#/$defs/node"}, {"type": "null"}]}}}
SCHEMAS = {
    "scalars": {
        "properties": {
            "count": {"type": "integer", "minimum": 3, "maximum": 40},
            "counted": {"type": "boolean"},
            "kind": {"enum": ["a/b", "a", "", 7]},
            "Never": {"anyOf": [{"not": {}}]},
        },
        "required": ["kind"],
    },
    "strings": {
        "properties": {
            "code": {"type": "string", "pattern": "^[a-c/]{2}$"},
            "day": {"type": "string", "format": "date"},
            "short": {"type": ["string", "null"], "minLength": 1, "maxLength": 3},
        },
        "required": ["code", "day", "short"],
    },
    "nested": {
        "properties": {
            "node": {"$ref": "#/$defs/node"},
            "pair": {"type": "array", "items": {"allOf": [{"$ref": "#/$defs/bit"}]}, "minItems": 1, "maxItems": 2},
        },
        "required": ["node", "pair"],
        "$defs": {"node": NODE | {"additionalProperties": False}, "bit": {"enum": ["on", 0]}},
    },
    "either": {
        "oneOf": [
            {"properties": {name: {"const": 1}}, "required": [name], "additionalProperties": False} for name in "ab"
        ]
    },
    "nothing": {"properties": {}, "additionalProperties": False},
}
OWN_SYNTAX = pytest.mark.parametrize("style", [QWEN_XML, GLM, GEMMA4, PYTHONIC], ids=lambda style: style.name)
BOTH_KINDS = pytest.mark.parametrize("is_special", [False, True], ids=["as text", "as special tokens"])


@cache
def model_of(markers):
    """A token for each byte, one for the end, and one for each marker."""
    tokens = [*(bytes([byte]) for byte in range(END)), b"</s>", *(marker.encode() for marker in markers)]
    vocabulary = Vocabulary(tokens, frozenset(range(END, len(tokens))), [END])
    return tokens, Compiler(lambda: vocabulary), {marker: END + 1 + place for place, marker in enumerate(markers)}


class Grammar:
    def __init__(self, style, functions, is_special=False, must_call=True):
        self.form = ReplyForm(None, functions, style, must_call)
        is_token = [marker for marker in self.form.markers if is_special and marker[-1] in ">]"]
        self.tokens, compiler, self.markers = model_of(tuple(is_token))
        matchers = map(compiler.matcher, self.form.grammars(partial(GrammarWriter, self.markers), "tools"))
        self.start = next(matchers)
        while self.start.is_error() and (looser := next(matchers, None)):
            self.start = looser
        assert not self.start.is_error(), error_of(self.start)

    def sample(self, generator):
        matcher, tokens = self.start.deep_copy(), []
        while not matcher.is_stopped():
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)).tolist()
            # So that free text and lists come to an end.
            closing = [token for token in allowed if token >= END or token in b'\n<"}],']
            tokens.append(generator.choice(closing if closing and generator.random() < 0.5 else allowed))
            assert matcher.consume_token(tokens[-1]), error_of(matcher)
            if len(tokens) > 1500:
                return None
        return b"".join(self.tokens[token] for token in tokens if token != END).decode()

    def allows(self, text):
        tokens = []
        while text:
            piece = next((marker for marker in self.markers if text.startswith(marker)), text[0])
            tokens += [self.markers[piece]] if piece in self.markers else piece.encode()
            text = text[len(piece) :]
        matcher = self.start.deep_copy()
        return matcher.consume_tokens(tokens) and matcher.is_accepting()


@BOTH_KINDS
@pytest.mark.parametrize("style", FORMATS, ids=lambda style: style.name)
def test_random_calls_fit_their_schemas(style, is_special):
    closed = {
        name: schema if name == "either" else schema | {"additionalProperties": False}
        for name, schema in SCHEMAS.items()
    }
    grammar, generator = Grammar(style, [Function(*one, True) for one in closed.items()], is_special), random.Random(0)
    seen = set()
    for reply in filter(None, (grammar.sample(generator) for _ in range(40 if style.syntax else 4))):
        parts = [part for part in replies.parse(grammar.form, reply) if part[0] != "reasoning"]
        assert [kind for kind, _ in parts] == ["name", "arguments"] * max(1, len(parts) // 2), reply
        for (_, name), (_, arguments) in zip(parts[::2], parts[1::2], strict=True):
            validator = jsonschema.Draft202012Validator(closed[name], format_checker=jsonschema.FormatChecker())
            assert validator.is_valid(json.loads(arguments)), (reply, arguments)
            seen.add(name)
    assert len(seen) >= (len(SCHEMAS) if style.syntax else 1)


@BOTH_KINDS
@pytest.mark.parametrize("style", FORMATS, ids=lambda style: style.name)
def test_a_formats_own_calls_are_allowed(style, is_special):
    functions = [Function(name, replies.PARAMETERS, True) for name, _ in replies.CALLS]
    arguments = replies.CALLS[0][1] | {"text": 'if a < b:\n\t"é"\n'}
    arguments = dict(sorted(arguments.items())) if style is GEMMA4 else arguments
    calls = [("write_file", json.dumps(arguments, ensure_ascii=False)), ("files.list-all", "{}")]
    text = style.write(calls[: 1 if style.is_in_channels else 2])
    for must_call in (True, False):
        grammar = Grammar(style, functions, is_special, must_call)
        assert grammar.allows(text)
        assert not grammar.allows(text.replace("-7", "-7.5"))
        assert grammar.allows("<|channel|>final<|message|>" * style.is_in_channels + "No call.") != must_call


@OWN_SYNTAX
@pytest.mark.parametrize(
    "value",
    [
        {"type": "string", "pattern": "^(?!-)[a-z-]+$"},
        {"type": "string", "format": "color"},
        {"type": "string", "not": {"const": "b"}},
        {"type": "string", "maxLength": "long"},
        {"$ref": "#/properties/a"},
        {"$ref": "#/nowhere"},
    ],
    ids=range(6),
)
def test_a_schema_that_cannot_be_enforced_is_refused_only_if_its_tool_is_strict(style, value):
    schema = {"properties": {"a": value}, "required": ["a"]}
    assert Grammar(style, [Function("f", schema)]).allows(style.write([("f", '{"a": "a"}')]))
    with pytest.raises((RequestError, AssertionError)):
        Grammar(style, [Function("f", schema, True)])


@pytest.mark.parametrize(
    "header",
    [
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary <|constrain|>json",
    ],
)
def test_harmony_may_name_the_recipient_before_or_after_the_channel(header):
    assert Grammar(HARMONY, [Function("f", None, True)], is_special=True).allows(header + "<|message|>{}")


def test_a_small_schema_that_stands_for_a_huge_one_is_refused():
    doubling = {str(level): {"anyOf": [{"$ref": f"#/$defs/{level + 1}"}] * 2} for level in range(25)}
    schema = {"properties": {"a": {"$ref": "#/$defs/0"}}, "$defs": doubling | {"25": {"type": "string"}}}
    with pytest.raises(RequestError, match="expand to more than"):
        Grammar(QWEN_XML, [Function("f", schema, True)])


@OWN_SYNTAX
def test_hundreds_of_optional_arguments_compile(style):
    schema = {"properties": {f"p{number:03}": {"type": "integer", "maximum": number} for number in range(300)}}
    grammar = Grammar(style, [Function("f", schema, True)])
    assert grammar.allows(style.write([("f", '{"p007": 7, "p299": 8}')]))
    assert not grammar.allows(style.write([("f", '{"p007": 8}')]))
