"""Leaves repeated items out of the output's sets, since no grammar can enforce `uniqueItems`."""

import json
from dataclasses import dataclass, field
from typing import Any

from onward.structured.parts import Parts

Schema = dict[str, Any]
Sets = dict[str, Schema]
"""Rewritten schemas that need this check, by the name of their function."""

CONTENT = ""
"""The key of the content's schema."""

_TYPES: dict[str, Any] = {"object": dict, "array": list, "string": str}
_TYPES |= {"number": int | float, "integer": int | float}


class RepeatFilter:
    """For one choice."""

    def __init__(self, sets: Sets) -> None:
        self.is_truncated = False
        """Whether it left a value open, because too few distinct items or names remained."""
        self._sets = sets
        self._content = _JsonFollower(sets[CONTENT]) if CONTENT in sets else None
        self._arguments: _JsonFollower | None = None

    def apply(self, parts: Parts, *, last: bool) -> Parts:
        parts.content = self._add(self._content, parts.content, last)
        for piece in parts.calls:
            if piece.name is not None:
                schema = self._sets.get(piece.name)
                self._arguments = _JsonFollower(schema) if schema else None
            piece.arguments = self._add(self._arguments, piece.arguments, last=False)
        return parts

    def _add(self, value: "_JsonFollower | None", text: str, last: bool) -> str:
        if value:
            text = value.add(text, last)
            self.is_truncated |= value.is_truncated
        return text


@dataclass(slots=True)
class _Container:
    options: list[Schema]
    """The schemas that it may still fit."""
    is_object: bool
    start: int | None
    """In a set, where the current item begins in the text that is held back."""
    key: str | None = None
    count: int = 0
    seen: set[str] = field(default_factory=set)
    has_lost: bool = False


class _JsonFollower:
    """Follows a JSON text that a grammar has held to this schema."""

    def __init__(self, schema: Schema) -> None:
        self.is_truncated = False
        self._root = schema
        self._open: list[_Container] = []
        self._text: list[str] = []
        self._token: list[str] = []
        self._in_string = self._is_escaped = False

    def add(self, text: str, last: bool) -> str:
        try:
            for char in "" if self.is_truncated else text:
                self._read(char)
        except (ValueError, RecursionError):
            self.is_truncated = True
        sets = [each for each in self._open if each.start is not None]
        end = sets[0].start or 0 if sets and not last else len(self._text)
        ready, self._text[:end] = self._text[:end], []
        for each in sets:
            each.start = (each.start or 0) - end
        return "".join(ready)

    def _read(self, char: str) -> None:
        if self._in_string:
            self._in_string = self._is_escaped or char != '"'
            self._is_escaped = not self._is_escaped and char == "\\"
            self._token.append(char)
        elif char in "[{":
            kind = "object" if char == "{" else "array"
            options = [o for o in self._expected() if o.get("type") == kind]
            is_set = any(option.get("uniqueItems") for option in options)
            start = len(self._text) + 1 if is_set else None
            self._open.append(_Container(options, char == "{", start))
        elif char in ":,]}" and self._open:
            self._end_token(self._open[-1])
            if char != ":":
                self._end_member(self._open[-1])
            if char in "]}":
                self._close(self._open.pop())
        elif not char.isspace():
            self._in_string = char == '"'
            self._token.append(char)
        self._text.append(char)

    def _end_token(self, container: _Container) -> None:
        if self._token:
            value, self._token = json.loads("".join(self._token)), []
            if container.is_object and container.key is None:
                container.key = value
                container.seen.add(value)
            else:  # That tells the branches of a union apart.
                container.options = [
                    option
                    for option in container.options
                    if any(_may_be(each, value) for each in self._members(option, container))
                ]

    def _end_member(self, container: _Container) -> None:
        container.key = None
        if container.start is not None:
            item = "".join(self._text[container.start :]).strip(", \n\t")
            item = item and json.dumps(json.loads(item, parse_float=_number), sort_keys=True)
            if item in container.seen and any(o.get("uniqueItems") for o in container.options):
                del self._text[container.start :]
                container.has_lost = True
                if any(container.count < len(o.get("prefixItems", ())) for o in container.options):
                    raise ValueError("the items of a tuple cannot move up")
                container.count -= 1
            container.seen.add(item)
            container.start = len(self._text)
        container.count += 1

    def _close(self, container: _Container) -> None:
        keyword = "minProperties" if container.is_object else "minItems"
        count = len(container.seen) if container.is_object else container.count
        has_lost = container.has_lost or count < container.count
        if has_lost and count and any(count < o.get(keyword, 0) for o in container.options):
            raise ValueError("too few are left")

    def _expected(self) -> list[Schema]:
        if not self._open:
            return self._flat([self._root])
        container = self._open[-1]
        members = (each for o in container.options for each in self._members(o, container))
        return list({id(each): each for each in members}.values())

    def _members(self, option: Schema, container: _Container) -> list[Schema]:
        if not container.is_object:
            prefix = option.get("prefixItems", [])
            return self._flat(prefix[container.count : container.count + 1] or [option["items"]])
        if container.key in option["properties"]:
            return self._flat([option["properties"][container.key]])
        others = option.get("patternProperties", {}).values()
        return self._flat([*others, option["additionalProperties"]])

    def _flat(self, schemas: list[Any]) -> list[Schema]:
        named = (
            self._root["$defs"][schema["$ref"].rpartition("/")[2]] if "$ref" in schema else schema
            for schema in schemas
            if schema is not False
        )
        return [option for schema in named for option in schema.get("anyOf", [schema])]


def _may_be(schema: Schema, value: Any) -> bool:
    if "enum" in schema:
        return value in schema["enum"]
    return isinstance(value, _TYPES[schema["type"]] if schema else object)


def _number(text: str) -> float:
    """1.0 is the same item as 1."""
    number = float(text)
    return int(number) if number.is_integer() else number
