"""Random JSON Schemas, dense in the keywords that a grammar can get wrong, and an exact validator."""

import json
from decimal import Decimal, localcontext

import jsonschema

NAMES = ["a", "b", "ab", "é", 'q"', "\n"]
NUMBERS = [-100, -2.5, -1, -0.5, -0.05, 0, 0.001, 0.1, 0.25, 1, 1.05, 1.5, 2, 3, 9.99, 10, 19, 1000]
VALUES = [None, True, False, 0, 1, 1.5, "", "a", "ab", "é\n", [], [1], {}, {"a": 1}]
PATTERNS = ["^a+$", "b", "^[a-c]{2}", r"\d$", "^(a|bc)?$", '^["\\\\]+$', "^.{2}$", "^a|b$", r"^\s\S$", "^[^a]$"]


def random_schema(rng, depth=2):
    definitions = {name: _schema(rng, depth - 1, []) for name in "xy"}
    schema = _schema(rng, depth, ["#/$defs/x", "#/$defs/y"])
    return {**(schema if isinstance(schema, dict) else {}), "$defs": definitions}


def _schema(rng, depth, references):
    def some(chance, **keywords):
        return {name: value for name, value in keywords.items() if rng.random() < chance}

    def inner():
        return _schema(rng, depth - 1, references)

    def number():
        low, high = sorted(rng.sample(NUMBERS, 2))
        bounds = some(0.4, minimum=low, exclusiveMinimum=low, maximum=high, exclusiveMaximum=high)
        return {"type": rng.choice(["number", "integer"])} | bounds | some(0.15, multipleOf=rng.choice([0.25, 0.1, 3]))

    def string():
        lengths = some(0.5, minLength=rng.randrange(3), maxLength=rng.randrange(2, 5))
        return {"type": "string"} | lengths | some(0.3, pattern=rng.choice(PATTERNS))

    def array():
        lengths = some(0.5, minItems=rng.randrange(3), maxItems=rng.randrange(2, 4))
        return {"type": "array", "items": inner()} | lengths | some(0.3, prefixItems=[inner(), inner()])

    def object_():
        names = rng.sample(NAMES, rng.randrange(4))
        return (
            {"type": "object", "properties": {name: inner() for name in names}}
            | some(0.7, required=rng.sample([*names, "c"], min(len(names), rng.randrange(1, 3))))
            | some(0.6, additionalProperties=rng.choice([False, False, inner()]))
            | some(0.1, minProperties=rng.randrange(4), maxProperties=rng.randrange(1, 4))
            | some(0.1, patternProperties={rng.choice(["^a", "b$"]): inner()})
        )

    def combination():
        make = rng.choice([inner, inner, object_, number, string])
        return {rng.choice(["anyOf", "oneOf", "oneOf", "allOf"]): [make() for _ in range(rng.randrange(1, 4))]}

    def plain():
        reference = [{"$ref": rng.choice(references)}] * 3 if references else []
        simple = [{"type": "boolean"}, {"type": ["null", "integer"]}, {"anyOf": [{"not": {}}, {"type": "boolean"}]}]
        return rng.choice([*simple, *reference, {"enum": rng.sample(VALUES, 3)}, {"const": rng.choice(VALUES)}, True])

    kinds = [number, string, plain] + [array, object_, object_, combination, combination] * (depth > 0)
    schema, sibling = rng.choice(kinds)(), rng.choice(kinds)() if rng.random() < 0.1 else None
    return sibling | schema if isinstance(sibling, dict) and isinstance(schema, dict) else schema


def fault_of(text, schema):
    """With decimals, for 0.3 is a multiple of 0.1."""

    def is_whole(number):
        return number.adjusted() < 100 and number == number.to_integral_value()

    def exact(text):
        return json.loads(text, parse_float=lambda digits: int(n) if is_whole(n := Decimal(digits)) else n)

    with localcontext(prec=400):
        return next(jsonschema.Draft202012Validator(exact(json.dumps(schema))).iter_errors(exact(text)), None)
