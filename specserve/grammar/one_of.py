"""A grammar has only `anyOf`. That is `oneOf` too, once no value of one alternative can match another."""

from collections.abc import Callable, Iterator
from itertools import permutations
from typing import Any

from specserve.grammar.json_schema import Schema, map_at, names_at, referred_to, types_of, values_of
from specserve.process.abandonment import stop_if_abandoned

_MAX_WORK = 1 << 20  # names and values compared, which take about a second
_MAX_PARTS = 16


class OneOfRewriter:
    def __init__(self, root: Schema) -> None:
        self._root, self._work = root, 0
        self._known: dict[int, tuple[Schema, list[Any] | None]] = {}  # with the holder, so its id stays its own

    def as_any_of(self, holder: Schema) -> list[Any] | None:
        """`holder`'s alternatives, narrowed where that keeps them apart. None if they may overlap."""
        if id(holder) not in self._known:
            alternatives = holder.get("oneOf")
            is_valid = isinstance(alternatives, list) and "anyOf" not in holder
            self._known[id(holder)] = holder, self._kept_apart(alternatives, holder) if is_valid else None
        return self._known[id(holder)][1]

    def _kept_apart(self, alternatives: Any, holder: Schema) -> list[Any] | None:
        described = []
        for alternative in alternatives:
            described.append(_Description([alternative, holder], self._root, self._spend))
            if self._work > _MAX_WORK:
                return None
        forbidden: list[dict[str, bool]] = [{} for _ in alternatives]
        for (place, one), (_, other) in permutations(enumerate(described), 2):
            if not self._spend(1 + len(one.required) + len(other.required)):
                return None
            if one.excludes(other) or one.has_other_property_than(other):
                continue
            # An object without a property that the other alternative requires cannot match that.
            if one.types & other.types != {"object"} or not (missing := other.required - one.required):
                return None
            forbidden[place][min(missing)] = False
        return [_without(names, one) if names else one for one, names in zip(alternatives, forbidden, strict=True)]

    def _spend(self, work: int) -> bool:
        stop_if_abandoned()
        self._work += work
        return self._work <= _MAX_WORK


def _without(properties: Schema, schema: Any) -> Schema:
    """What is in `schema` keeps its place, for a `$ref` may point at it."""
    if isinstance(schema, dict) and "allOf" not in schema:
        return schema | {"allOf": [{"properties": properties}]}
    return {"allOf": [schema, {"properties": properties}]}


class _Description:
    """What is plain to see about the values that match all of some schemas. It may allow more than they do."""

    def __init__(self, schemas: list[Any], root: Schema, spend: Callable[[int], bool]) -> None:
        self._root, self._spend, self._parts = root, spend, list(_parts(schemas, root))
        listed = [values for values in map(values_of, self._parts) if values is not None]
        required = [name for part in self._parts for name in names_at(part, "required")]
        spend(_MAX_PARTS + len(required) + sum(map(len, listed)))
        self.types, self.required = types_of({}).intersection(*map(types_of, self._parts)), set(required)
        # Any two lists, or two objects, count as equal.
        self._values = {type(one) if isinstance(one, list | dict) else one for one in listed[0]} if listed else None
        self._properties: dict[str, _Description] = {}

    def excludes(self, other: "_Description") -> bool:
        if self._values is None or other._values is None:
            return not self.types & other.types
        return self._spend(min(len(self._values), len(other._values))) and self._values.isdisjoint(other._values)

    def has_other_property_than(self, other: "_Description") -> bool:
        """Whether both can only be objects, which a property that either requires tells apart."""
        names = sorted(self.required | other.required)
        return self.types & other.types == {"object"} and any(
            self._spend(1) and self._property(name).excludes(other._property(name)) for name in names
        )

    def _property(self, name: str) -> "_Description":
        if name not in self._properties:
            schemas = [
                map_at(part, "properties").get(name, "patternProperties" in part or part.get("additionalProperties"))
                for part in self._parts
            ]
            self._properties[name] = _Description(schemas, self._root, self._spend)
        return self._properties[name]


def _parts(schemas: list[Any], root: Schema) -> Iterator[Schema]:
    """Through `$ref` and `allOf`, which may go round in circles."""
    waiting = list(schemas)
    for _ in range(_MAX_PARTS):
        schema = waiting.pop(0) if waiting else None
        if schema is False:
            yield {"enum": []}
        elif isinstance(schema, dict):
            yield schema
            waiting += [referred_to(schema["$ref"], root)] if "$ref" in schema else []
            waiting += schema["allOf"] if isinstance(schema.get("allOf"), list) else []
