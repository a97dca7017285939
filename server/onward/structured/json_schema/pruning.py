"""Takes out of a rewritten schema the parts that have no finite value, and tidies the rest.

llguidance would let the output begin such a part, and never end.
"""

import json
from collections import Counter
from collections.abc import Iterator
from itertools import combinations, islice
from typing import Any

from onward.structured.json_schema.document import Schema, SchemaError

DEFINITIONS = "#/$defs/"

_MAX_SUBSETS = 32
_MAX_INLINE_DEPTH = 8


def nothing(cause: str) -> Schema:
    return {"anyOf": [], "$comment": cause}


def any_of(options: list[Schema]) -> Schema:
    if options[1:]:
        options = list({json.dumps(option): option for option in options}.values())
    return options[0] if len(options) == 1 else {"anyOf": options}


def pruned(root: Schema, definitions: dict[str, Schema], places: dict[str, str]) -> Schema:
    pruner = _Pruner(definitions, places)
    if pruner.fault(root) is not None:
        raise SchemaError(pruner.cause(root))
    schema: Schema = pruner.tidy(definitions[root["$ref"]] if "$ref" in root else root, 0)
    kept = {name.removeprefix(DEFINITIONS): pruner.tidy(definitions[name], 0) for name in pruner}
    return schema | ({"$defs": kept} if kept else {})


def subschemas(schema: Any) -> Iterator[Schema]:
    """A rewritten schema, and all those within it."""
    if isinstance(schema, dict):
        yield schema
        for keyword in schema.keys() & {"properties", "patternProperties", "$defs"}:
            for part in schema[keyword].values():
                yield from subschemas(part)
        for keyword in schema.keys() & {"anyOf", "allOf", "prefixItems"}:
            for part in schema[keyword]:
                yield from subschemas(part)
        for keyword in schema.keys() & {"items", "additionalProperties"}:
            yield from subschemas(schema[keyword])


class _Pruner:
    def __init__(self, definitions: dict[str, Schema], places: dict[str, str]) -> None:
        self._definitions, self._places = definitions, places
        self._used: list[str] = []
        self._uses: Counter[str] = Counter()
        users: dict[str, list[str]] = {name: [] for name in definitions}
        for name, schema in definitions.items():
            for part in subschemas(schema):
                if "$ref" in part:
                    users[part["$ref"]].append(name)
        self._single = {name for name in users if len(users[name]) == 1} - {f"{DEFINITIONS}0"}
        self._finite: set[str] = set()
        waiting = dict.fromkeys(definitions)
        while waiting:
            name, _ = waiting.popitem()
            if name not in self._finite and self.fault(definitions[name]) is None:
                self._finite.add(name)
                waiting |= dict.fromkeys(users[name])

    def __iter__(self) -> Iterator[str]:
        """The definitions that tidied schemas refer to, which grow in number meanwhile."""
        return iter(self._used)

    def fault(self, schema: Schema) -> Schema | None:
        """The part that keeps the schema from having a finite value, if one does."""
        match schema:
            case {"$ref": name}:
                return None if name in self._finite else schema
            case {"anyOf": options}:
                if any(self.fault(option) is None for option in options):
                    return None
                return self.fault(options[0]) if options else schema
            case {"type": "array", "prefixItems": prefix, "minItems": least}:
                needed = [*prefix, schema["items"]][:least]
            case {"type": "object", "properties": properties, "required": required}:
                needed = [properties[name] for name in required]
                least, most = max(schema["minProperties"], len(required)), schema["maxProperties"]
                if most is not None and least > most:
                    return nothing("")
                others = [*schema.get("patternProperties", {}).values()]
                others.append(schema["additionalProperties"])
                closed = least > len(required) and all(map(self.fault, others))
                if closed and sum(not self.fault(each) for each in properties.values()) < least:
                    return nothing("")
            case _:
                return None
        return next(filter(None, map(self.fault, needed)), None)

    def cause(self, schema: Schema) -> str:
        place, seen = "the schema at #", set()
        while (fault := self.fault(schema)) and (name := fault.get("$ref")):
            if name in seen:
                return f"a value of {self._places[name]} would have to contain itself without end"
            seen.add(name)
            place, schema = self._places[name], self._definitions[name]
        return (fault or {}).get("$comment") or f"no value can satisfy {place}"

    def tidy(self, schema: Schema, depth: int) -> Any:
        """False for a schema that has no value."""
        if self.fault(schema):
            return False
        match schema:
            case {"$ref": name} if name in self._single and depth < _MAX_INLINE_DEPTH:
                return self.tidy(self._definitions[name], depth + 1)
            case {"$ref": name}:
                self._used += [name] * (not self._uses[name])
                self._uses[name] += 1
            case {"anyOf": options}:
                tidied = (self.tidy(option, depth) for option in options)
                return any_of([o for t in tidied if t is not False for o in t.get("anyOf", [t])])
            case {"type": "array"}:
                prefix = [self.tidy(each, depth) for each in schema["prefixItems"]]
                schema = schema | {
                    "prefixItems": prefix,
                    "items": self.tidy(schema["items"], depth),
                }
                return {k: v for k, v in schema.items() if v or k in ("items", "maxItems")}
            case {"type": "object"}:
                return any_of(list(islice(self._objects(schema, depth), _MAX_SUBSETS)))
        return schema

    def _objects(self, schema: Schema, depth: int) -> Iterator[Schema]:
        named, patterns = (
            {key: self.tidy(each, depth) for key, each in schema.get(keyword, {}).items()}
            for keyword in ("properties", "patternProperties")
        )
        others = {"additionalProperties": self.tidy(schema["additionalProperties"], depth)}
        if patterns := {source: each for source, each in patterns.items() if each is not False}:
            others["patternProperties"] = patterns
        yield from _counted(
            named, schema["required"], others, schema["minProperties"], schema["maxProperties"]
        )


_CLOSED = {"additionalProperties": False}


def _counted(
    named: Schema, required: list[str], others: Schema, least: int, most: int | None
) -> Iterator[Schema]:
    """llguidance can count properties only where none is optional."""
    optional = [name for name, each in named.items() if each is not False and name not in required]
    closed, lacking = others == _CLOSED, least - len(required)
    if closed and most is not None and most >= len(required) + len(optional):
        most = None
    simple = closed and lacking <= 1 and most in (None, len(required) + 1)
    if not optional or simple or (lacking <= 0 and most is None):
        if closed:
            named = {name: each for name, each in named.items() if each is not False}
        limits = {"minProperties": least if lacking > 0 else None, "maxProperties": most}
        schema = {"type": "object", "properties": named, "required": required} | others
        if optional or lacking <= 0 or not closed:
            yield schema | {keyword: n for keyword, n in limits.items() if n is not None}
        return
    if not closed:
        yield from _counted(named | dict.fromkeys(optional, False), required, others, least, most)
    if most is None:
        for chosen in combinations(optional, lacking):
            yield from _counted(named, [*required, *chosen], others, least, None)
    elif lacking <= len(optional):
        for chosen in combinations(optional, min(most - len(required), len(optional))):
            fewer = named | {name: False for name in optional if name not in chosen}
            yield from _counted(fewer, required, _CLOSED, least, None)
