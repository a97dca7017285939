"""The values in XML calls. Strings have no quotes, so only the schema can tell if `12` is one."""

import json
from collections.abc import Callable
from functools import cached_property
from typing import Any

from onward.structured.json_schema.document import Schema, SchemaDocument, SchemaError
from onward.structured.scanner import SPACES

END_PARAMETER = "</parameter>"
PYTHON_WORDS = {"true": "True", "false": "False", "null": "None"}
"""As templates write them."""

_JSON_WORDS = {python: word for word, python in PYTHON_WORDS.items()}
_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}
_ALL_TYPES = frozenset({"number", *_TYPES.values()})

Types = frozenset[str] | None
"""Integers count as numbers. None if a schema says nothing."""


class Parameters:
    """A function's schema as the request gave it, which may be malformed."""

    def __init__(self, root: Schema) -> None:
        self._root = root

    def named(self, key: str | None) -> "ParameterType":
        """None stands for any name that is not listed."""
        words: set[str] = set()

        def of_value(schema: Schema) -> Types:
            values = [schema["const"]] if "const" in schema else _all(schema, "enum")
            words.update(value for value in values if isinstance(value, str))
            names = [str(name).replace("integer", "number") for name in _all(schema, "type")]
            names += ["null"] * (bool(names) and schema.get("nullable") is True)
            if schema.get("not") in ({}, True):  # As zod writes "undefined".
                return frozenset()
            if values:  # Many leave null out of the enum, and still mean it to be allowed.
                return frozenset(map(_type_of, values)) | ({"null"} & set(names))
            return frozenset(names) or None

        def of_object(schema: Schema) -> Types:
            if key in (listed := _entries(schema, "properties")):
                return self._types(listed[key], of_value, known)
            others = [*_entries(schema, "patternProperties").values()]
            others += filter(None, [schema.get("additionalProperties")])
            return _union([self._types(other, of_value, known) for other in others])

        known: dict[int, Types] = {}
        try:
            return ParameterType(self._types(self._root, of_object, {}) or _ALL_TYPES, words)
        except (SchemaError, ValueError, RecursionError):
            return ParameterType(_ALL_TYPES, words)

    @cached_property
    def _document(self) -> SchemaDocument:
        return SchemaDocument(self._root)

    def _types(self, schema: Any, own: Callable[[Schema], Types], known: dict[int, Types]) -> Types:
        """Combines what a schema says by itself with what its parts say."""
        if not isinstance(schema, dict):
            return frozenset() if schema is False else None
        if id(schema) not in known:
            known[id(schema)] = None
            parts = _all(schema, "allOf")
            parts = [*parts, self._document.target(schema, "$ref")] if "$ref" in schema else parts
            limits = [own(schema), *(self._types(part, own, known) for part in parts)]
            for keyword in ("anyOf", "oneOf"):
                limits.append(_union([self._types(o, own, known) for o in _all(schema, keyword)]))
            if said := [limit for limit in limits if limit is not None]:
                known[id(schema)] = _ALL_TYPES.intersection(*said)
        return known[id(schema)]


class ParameterType:
    """What one parameter may be."""

    def __init__(self, types: frozenset[str], words: set[str]) -> None:
        self.types, self._words = types, words

    def as_json(self, text: str) -> str:
        """The text is a string, quotes and all, unless it is JSON of another type that fits."""
        bare = text.strip(SPACES)
        bare = _JSON_WORDS.get(bare, bare)
        fitting = self.types - {"string"} if "string" in self.types else _ALL_TYPES
        return bare if text not in self._words and _json_type(bare) in fitting else quote(text)

    def is_open_json(self, text: str) -> bool:
        kind = {"[": "array", "{": "object"}.get(text.lstrip(SPACES)[:1])
        return kind in self.types and _json_type(text) is None


def quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _json_type(text: str) -> str | None:
    try:
        return _type_of(json.loads(text, parse_constant=int))  # That refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return None


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "number")


def _union(options: list[Types]) -> Types:
    said = [types for types in options if types is not None]
    return frozenset().union(*said) if any(said) or (said and said == options) else None


def _all(schema: Schema, keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def _entries(schema: Schema, keyword: str) -> Schema:
    return entries if isinstance(entries := schema.get(keyword), dict) else {}
