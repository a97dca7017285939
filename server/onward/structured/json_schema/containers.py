"""What the keywords of several schemas together ask of an object or an array."""

from collections.abc import Callable, Sequence

from onward.structured.json_schema.branches import AllOf
from onward.structured.json_schema.document import Schema, SchemaDocument
from onward.structured.json_schema.strings import Pattern, Strings


class Members:
    def __init__(self, document: SchemaDocument, strings: Strings, parts: Sequence[Schema]) -> None:
        self._strings = strings
        self._parts = [
            (
                document.named(part, "properties"),
                {
                    Pattern(source, document.place(part, "patternProperties")): schema
                    for source, schema in document.named(part, "patternProperties").items()
                },
                document.schema(part, "additionalProperties"),
            )
            for part in parts
        ]
        self.required = dict.fromkeys(name for part in parts for name in _required(document, part))
        listed = dict.fromkeys(name for named, _, _ in self._parts for name in named)
        self.names = listed | self.required
        self.patterns: dict[str, Pattern] = {}
        for pattern in (pattern for _, patterns, _ in self._parts for pattern in patterns):
            self.patterns.setdefault(pattern.source, pattern)
        self.name_schemas = [
            document.schema(part, "propertyNames") for part in parts if "propertyNames" in part
        ]
        self.least, self.most = document.bounds(parts, "minProperties", "maxProperties")

    def named(self, name: str) -> AllOf:
        return self._schemas(name, lambda pattern: self._strings.matches(pattern, name))

    def unnamed(self, sources: Sequence[str] = ()) -> AllOf:
        """For the other names that match just these patterns."""
        return self._schemas(None, lambda pattern: pattern.source in sources)

    def _schemas(self, name: str | None, matches: Callable[[Pattern], bool]) -> AllOf:
        schemas = []
        for named, patterns, other in self._parts:
            own = [named[name]] if name in named else []
            own += [schema for pattern, schema in patterns.items() if matches(pattern)]
            schemas += own or [other]
        return [schema for schema in schemas if schema is not True]


class Items:
    def __init__(self, document: SchemaDocument, parts: Sequence[Schema]) -> None:
        self._parts = [document.items(part) for part in parts]
        self.prefix = max([0, *(len(prefix) for prefix, _ in self._parts)])
        self.least, self.most = document.bounds(parts, "minItems", "maxItems")
        self.unique = any(part.get("uniqueItems") is True for part in parts)

    def at(self, index: int) -> AllOf:
        schemas = [prefix[index] if index < len(prefix) else rest for prefix, rest in self._parts]
        return [schema for schema in schemas if schema is not None]


def _required(document: SchemaDocument, part: Schema) -> list[str]:
    """Draft 3 wrote `"required": true` in a property, where it says nothing of its members."""
    names = document.get(part, "required", list | bool, [])
    if isinstance(names, list) and not all(isinstance(name, str) for name in names):
        raise document.error(part, "required", "is malformed")
    return names if isinstance(names, list) else []
