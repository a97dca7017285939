"""Splits branches by type, and turns what they exclude into what they ask for.

Here a schema becomes stricter: where what is left cannot be said in keywords, it is given up.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, islice, pairwise
from typing import Any

from onward.structured.json_schema.branches import (
    NUMBERS,
    AllOf,
    Branch,
    Branches,
    Scalar,
    discriminator,
)
from onward.structured.json_schema.containers import Items, Members
from onward.structured.json_schema.document import Schema, SchemaDocument
from onward.structured.json_schema.numbers import Interval, exact, plain_number
from onward.structured.json_schema.strings import Strings, one_of, without

_GROUPS = [frozenset({"string"}), NUMBERS, frozenset({"array"}), frozenset({"object"})]
_CONSTANTS = Branch(values=(("boolean", True), ("boolean", False), ("null", None)))
_MAX_WAYS = 16
"""How many ways of avoiding its excluded schemas a branch keeps."""


class Shapes:
    """A shape is a branch that excludes nothing, and lists its values or has one type."""

    def __init__(self, document: SchemaDocument, strings: Strings) -> None:
        self.branches = Branches(document)
        self._document, self._strings = document, strings
        self._known: dict[int, list[Branch] | None] = {}
        self._members: dict[tuple[int, ...], Members] = {}
        self._empty: dict[int, bool] = {}

    def of(self, schemas: AllOf) -> list[Branch]:
        branches = self.branches.of(schemas)
        if (shapes := self._known.get(id(branches))) is None:
            self._known[id(branches)] = None
            shapes = self._split_all(branches, close=True)
            if not shapes and any(branch.excluded for branch in branches):
                shapes = self._split_all(branches, close=False)
            self._known[id(branches)] = shapes
        return shapes

    def members(self, branch: Branch) -> Members:
        if (key := tuple(map(id, branch.parts))) not in self._members:
            self._members[key] = Members(self._document, self._strings, branch.parts)
        return self._members[key]

    def member(self, members: Members, name: str) -> AllOf:
        """The schemas of a property, whose name must also be allowed."""
        allowed = not members.name_schemas or self._holds(members.name_schemas, ("string", name))
        return members.named(name) if allowed else [False]

    def _split_all(self, branches: list[Branch], close: bool) -> list[Branch]:
        return [shape for branch in branches for shape in self._split(branch, close)]

    def _split(self, branch: Branch, close: bool) -> Iterator[Branch]:
        listed = branch & _CONSTANTS if branch.values is None else branch
        if values := self._values(listed):
            yield Branch(listed.types, listed.parts, values=values)
        for group in _GROUPS if branch.values is None else ():
            if types := branch.types & group:
                shape = Branch(types, branch.parts + branch.too_strict)
                shape = self._closed(shape) if close and "object" in types else shape
                yield from self._avoiding(shape, branch.excluded)

    def _closed(self, shape: Branch) -> Branch:
        """An object that lists properties gets no others, which a small model invents for ever."""
        document = self._document
        parts = list(filter(document.is_original, shape.parts))
        for part in parts:
            # pydantic needs it, even if it has a default.
            if (name := discriminator(part)) and name in self.members(shape).names:
                shape = self._with(shape, {"required": [name]}, part)
        lists = [part for part in parts if part.get("properties") or part.get("patternProperties")]
        if not lists or any(part.get("additionalProperties") is not None for part in shape.parts):
            return shape
        members = self.members(shape)
        if members.least > len(members.names) and not members.patterns:
            return shape
        listing = {
            "properties": dict.fromkeys(members.names, True),
            "patternProperties": dict.fromkeys(members.patterns, True),
        }
        return self._with(shape, listing | {"additionalProperties": False}, lists[0])

    def _with(self, shape: Branch, part: Schema, origin: Schema) -> Branch:
        return shape & Branch(parts=(self._document.derived(part, origin, "the schema"),))

    def _values(self, branch: Branch) -> tuple[Scalar, ...]:
        return tuple(value for value in branch.values or () if self._admits(branch, value, True))

    def _holds(self, schemas: AllOf, value: Scalar) -> bool:
        return any(self._admits(branch, value) for branch in self.branches.of(schemas))

    def _admits(self, branch: Branch, value: Scalar, listed: bool = False) -> bool:
        name, content = value
        if not (listed or (name in branch.types and value in (branch.values or [value]))):
            return False
        text = name == "string" and branch.parts and self._strings.text(branch.parts)
        if text and not self._strings.admits(text, content):
            return False
        if name in NUMBERS and exact(content) not in Interval(self._document, branch.parts):
            return False
        return not any(self._holds([schema], value) for schema in branch.excluded)

    def _is_empty(self, branch: Branch) -> bool:
        """True only where that can be shown."""
        if branch.values is not None:
            return not self._values(branch)
        return all(self._lacks(branch, name) for name in branch.types)

    def _lacks(self, branch: Branch, name: str) -> bool:
        if name == "string":
            return self._strings.is_empty(self._strings.text(branch.parts))
        if name in NUMBERS:
            return Interval(self._document, branch.parts).is_empty(integer=name == "integer")
        if name == "array":
            items = Items(self._document, branch.parts)
            least, most = items.least, items.most
            needed = (items.at(index) for index in range(min(least, items.prefix + 1)))
        elif name == "object":
            members = self.members(branch)
            least, most = max(members.least, len(members.required)), members.most
            needed = (self.member(members, key) for key in members.required)
        else:
            return False
        return (most is not None and least > most) or any(map(self._has_no_value, needed))

    def _has_no_value(self, schemas: AllOf) -> bool:
        branches = self.branches.of(schemas)
        if id(branches) not in self._empty:
            self._empty[id(branches)] = False  # It may contain itself.
            self._empty[id(branches)] = all(map(self._is_empty, branches))
        return self._empty[id(branches)]

    def _avoiding(self, shape: Branch, excluded: AllOf) -> list[Branch]:
        shapes = [shape]
        for schema in excluded:
            for rival in self.branches.of([schema]):
                ways = chain.from_iterable(self._ways(each, rival, schema) for each in shapes)
                shapes = list(islice(ways, _MAX_WAYS))
        return shapes

    def _ways(self, shape: Branch, rival: Branch, origin: Schema | bool) -> Iterator[Branch]:
        """Shapes whose values fit `shape`, but not `rival`."""
        if shape.values is not None:
            if values := tuple(v for v in shape.values if not self._admits(rival, v)):
                yield replace(shape, values=values)
            return
        if self._is_empty(shape & rival):
            yield shape
            return
        if rival.values is None and (others := shape.types - rival.types):
            yield replace(shape, types=others)
        at_fault = origin if isinstance(origin, dict) else {}
        violations = self._violations(shape, rival)
        written = (
            self._document.derived(way, at_fault, "the excluded schema") for way in violations
        )
        for way in chain(written, rival.excluded if rival.values is None else ()):
            for branch in self.branches.of([way]):
                for each in self._split(shape & branch, close=False):
                    if not self._is_empty(each) and self._can_differ(each, way):
                        yield each

    def _can_differ(self, shape: Branch, way: Schema | bool) -> bool:
        """Whether a property that is to break another schema has a value left."""
        match way:
            case {"required": [str(name)], "properties": _} if "object" in shape.types:
                schemas = self.members(shape).named(name)
                under_way = self._known.get(id(self.branches.of(schemas)), []) is None
                return under_way or bool(self.of(schemas))
        return True

    def _violations(self, shape: Branch, rival: Branch) -> Iterator[Schema]:
        """Schemas whose values, if they have the shape's type, do not fit `rival`."""
        if rival.values is not None:
            yield _other_than([value for name, value in self._values(rival) if name in shape.types])
            return
        own = set(map(id, shape.parts))
        parts = [part for part in rival.parts if id(part) not in own]
        if "string" in shape.types:
            text = self._strings.text(parts)
            yield from _outside(text.least, text.most, "minLength", "maxLength")
            shared = {pattern.source for pattern in self._strings.text(shape.parts).patterns}
            sources = (pattern.source for pattern in text.patterns if pattern.source not in shared)
            yield from ({"pattern": without(source)} for source in sources)
        elif "array" in shape.types:
            yield from self._other_arrays(parts)
        elif "object" in shape.types:
            yield from self._other_objects(self.members(shape), parts)
        else:
            interval = Interval(self._document, parts)
            for low, bare in interval.lows:
                yield {"maximum" if bare else "exclusiveMaximum": plain_number(low)}
            for high, bare in interval.highs:
                yield {"minimum" if bare else "exclusiveMinimum": plain_number(high)}

    def _other_arrays(self, parts: list[Schema]) -> Iterator[Schema]:
        items, negated = Items(self._document, parts), self.branches.negated
        yield from _outside(items.least, items.most, "minItems", "maxItems")
        for index in range(items.prefix + 1):
            for schema in items.at(index):
                yield {"minItems": index + 1, "prefixItems": [True] * index + [negated(schema)]}
        for part in parts:
            if "contains" in part and part.get("minContains") != 0:
                yield {"items": negated(self._document.schema(part, "contains"))}

    def _other_objects(self, own: Members, parts: list[Schema]) -> Iterator[Schema]:
        members, negated = self.members(Branch(parts=tuple(parts))), self.branches.negated
        yield from ({"properties": {name: False}} for name in members.required)
        for name in own.required | own.names | members.names:
            for schema in self.member(members, name):
                yield {"required": [name], "properties": {name: negated(schema)}}
        yield from _outside(members.least, members.most, "minProperties", "maxProperties")
        for schema in members.unnamed():
            others = {"additionalProperties": negated(schema), "minProperties": 1}
            yield others | {
                "properties": dict.fromkeys(members.names, False),
                "patternProperties": dict.fromkeys(members.patterns, False),
            }


def _outside(least: int, most: int | None, at_least: str, at_most: str) -> Iterator[Schema]:
    if least:
        yield {at_most: least - 1}
    if most is not None:
        yield {at_least: most + 1}


def _other_than(values: list[Any]) -> Schema:
    if all(isinstance(value, str) for value in values):
        return {"pattern": without(one_of(values))}
    ends = [None, *sorted(values), None]
    return {"anyOf": [{"exclusiveMinimum": a, "exclusiveMaximum": b} for a, b in pairwise(ends)]}
