"""Writes shapes as a schema in the few keywords that llguidance enforces exactly."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice, permutations
from typing import Any

from onward.structured.json_schema.branches import (
    EVERYTHING,
    KEYWORDS,
    NUMBERS,
    AllOf,
    Branch,
)
from onward.structured.json_schema.containers import Items, Members
from onward.structured.json_schema.document import (
    Schema,
    SchemaDocument,
    SchemaError,
    UnenforceableError,
    compile_fault,
)
from onward.structured.json_schema.numbers import Interval
from onward.structured.json_schema.pruning import (
    DEFINITIONS,
    any_of,
    nothing,
    pruned,
    subschemas,
)
from onward.structured.json_schema.shapes import Shapes
from onward.structured.json_schema.strings import Pattern, Strings, StringSet, one_of, without

_MAX_ITEMS = 2000
"""llguidance writes a rule for each item up to `maxItems`."""
_MAX_ORDERS = 360
_MAX_INLINE_CHARACTERS = 1000
_CONTROL = re.compile(r"[\x00-\x1f\x7f]")


def rewritten(schema: Schema, *others: Schema, strict: bool = True) -> Schema:
    """Every value of the result is one of `schema`, and of `others`. Raises SchemaError.

    Unless `strict`, a part that cannot be enforced has no value, so it is left out if it may be.
    In the result, a listed property follows its own schema, whatever patterns its name matches.
    """
    try:
        return _Rewriter(schema, strict).rewrite([schema, *others])
    except SchemaError:
        if not strict:  # Its author may count on formats to tell the options of a oneOf apart.
            with suppress(SchemaError):
                return _Rewriter(schema, strict, asserts_formats=True).rewrite([schema, *others])
        raise


def moved(rewritten: Schema, place: str) -> Schema:
    """The schema as it must read at this place in another, for its references to hold."""
    schema: Schema = json.loads(json.dumps(rewritten))
    for part in subschemas(schema):
        if "$ref" in part:
            part["$ref"] = f"#{place}{part['$ref'][1:]}"
    return schema


def for_llguidance(rewritten: Schema) -> Schema:
    schema: Schema = json.loads(json.dumps(rewritten))
    for part in list(subschemas(schema)):
        part.pop("uniqueItems", None)  # RepeatFilter sees to it.
        others = part.get("patternProperties") or {"": part.get("additionalProperties", False)}
        if part.get("properties") and len(others) == 1 and False not in others.values():
            # An additional property could spell a listed name with escapes, and get any value.
            # A name that matches a pattern cannot.
            [(pattern, part["additionalProperties"])] = others.items()
            part.pop("patternProperties", None)
            names = {"properties": dict.fromkeys(part["properties"], True)}
            names["patternProperties"] = {pattern: True}
            part["allOf"] = [{"type": "object", **names, "additionalProperties": False}]
    return schema


class _Rewriter:
    def __init__(self, root: Schema, strict: bool, asserts_formats: bool = False) -> None:
        self._document, self._strict = SchemaDocument(root), strict
        self._strings = Strings(self._document, asserts_formats)
        self._shapes = Shapes(self._document, self._strings)
        self._written: dict[int, Schema] = {id(EVERYTHING): {}}
        self._waiting: list[AllOf] = []

    def rewrite(self, schemas: AllOf) -> Schema:
        """Works through a queue, since a chain of references can be long."""
        root = self._schema(schemas)
        definitions, places = {}, {}
        for number, each in enumerate(self._waiting):
            name = f"{DEFINITIONS}{number}"
            definitions[name], places[name] = self._attempt(self._body, each), self._place(each)
        return pruned(root, definitions, places)

    def _attempt(self, write: Callable[[AllOf], Schema], schemas: AllOf) -> Schema:
        try:
            return write(schemas)
        except UnenforceableError as error:
            if self._strict:
                raise
            return nothing(str(error))

    def _schema(self, schemas: AllOf) -> Schema:
        return self._attempt(self._inline_or_reference, schemas)

    def _inline_or_reference(self, schemas: AllOf) -> Schema:
        branches = self._shapes.branches.of(schemas)
        if not branches:
            return self._body(schemas)
        if (schema := self._written.get(id(branches))) is None:
            if not any(branch.types & {"array", "object"} for branch in branches):
                schema = self._body(schemas)
            if schema is None or len(json.dumps(schema)) > _MAX_INLINE_CHARACTERS:
                schema = {"$ref": f"{DEFINITIONS}{len(self._waiting)}"}
                self._waiting.append(schemas)
            self._written[id(branches)] = schema
        return schema

    def _body(self, schemas: AllOf) -> Schema:
        options: list[Schema] = []
        values: dict[Any, Any] = {}
        errors = []
        for shape in self._shapes.of(schemas):
            if shape.values is not None:
                values |= {value: self._exact(value[1], schemas) for value in shape.values}
            elif "object" in shape.types:
                options.append(self._object(self._shapes.members(shape)))
            elif "array" in shape.types:
                options += self._arrays(shape)
            elif "integer" in shape.types:
                options += Interval(self._document, shape.parts).schemas(shape.types != NUMBERS)
            elif "string" in shape.types:
                try:
                    options += filter(None, [self._strings.schema(shape.parts)])
                except UnenforceableError as error:
                    if all(map(self._document.is_original, shape.parts)):
                        raise
                    errors.append(error)  # It is only one way of avoiding another schema.
        options += _listing(list(values.values()))
        if errors and not options:
            raise errors[0]
        return any_of(options) if options else nothing(self._unsatisfiable(schemas))

    def _exact(self, value: Any, schemas: AllOf) -> Any:
        if type(value) is int and not (abs(value) < 2**63 and float(value) == value):
            raise UnenforceableError(f"{self._place(schemas)} lists {value}, which is too long")
        return value

    def _object(self, members: Members) -> Schema:
        names, unnamed, name_schemas = dict(members.names), [], [*members.name_schemas, _STRING]
        # A control character has several escapes, and llguidance knows a listed name by only one.
        if respellable := list(filter(_CONTROL.search, names)):
            others = {"pattern": without(one_of(respellable))}
            name_schemas.append(self._document.derived(others, self._document.root, "the schema"))
        for shape in self._shapes.of(name_schemas):
            if shape.values is None:
                unnamed.append(self._strings.text(shape.parts, formats=True))
            else:
                names |= dict.fromkeys(name for _, name in shape.values)
        properties = {name: self._schema(self._shapes.member(members, name)) for name in names}
        schema: Schema = {"type": "object", "properties": properties}
        schema["required"] = list(members.required)
        if unnamed == [StringSet(())] and not members.patterns:
            schema["additionalProperties"] = self._schema(members.unnamed())
        else:
            schema["additionalProperties"] = nothing("")
            schema["patternProperties"] = self._by_pattern(members, unnamed, list(names))
        limits = {"minProperties": members.least, "maxProperties": members.most}
        return schema | limits

    def _by_pattern(self, members: Members, unnamed: list[StringSet], names: list[str]) -> Schema:
        """llguidance wants patterns of which no name matches two, and no listed name one.

        Where patterns overlap, a kind of name that is too complex to tell apart is given up.
        """
        strings, patterns = self._strings, list(members.patterns.values())
        schemas: Schema = {}
        regions = [
            ((*matched, *(Pattern(without(p.source), p.place) for p in unmatched)), values)
            for matched, unmatched in self._regions(patterns)
            if self._shapes.of(values := members.unnamed([pattern.source for pattern in matched]))
        ]
        errors = []
        for tests, values in regions:
            schema = self._schema(values)
            texts = [text._replace(patterns=text.patterns + tests) for text in unnamed]
            if schema and regions[1:]:
                texts = [self._unlisted(text, names) for text in texts]
            try:
                sources = [strings.one_pattern(t)[1:-1] for t in texts if not strings.is_empty(t)]
            except UnenforceableError as error:
                errors.append(error)
                continue
            source = f"^({'|'.join(sources)})$"
            together = {"patternProperties": dict.fromkeys([*schemas, source], True)}
            if sources and not (schemas and compile_fault(together)):
                schemas[source] = schema
        if errors and not schemas:
            raise errors[0]
        return schemas

    def _unlisted(self, text: StringSet, names: list[str]) -> StringSet:
        if not (own := [name for name in names if self._strings.admits(text, name)]):
            return text
        unlisted = Pattern(without(one_of(own)), text.patterns[0].place)
        return text._replace(patterns=(*text.patterns, unlisted))

    def _regions(self, patterns: list[Pattern]) -> list[tuple[list[Pattern], list[Pattern]]]:
        """Each way in which a name can match some of the patterns, and miss the others."""
        regions: list[tuple[list[Pattern], list[Pattern]]] = [([], [])]
        for pattern in patterns:
            for matched, unmatched in list(regions):
                if not self._strings.is_empty(StringSet((*matched, pattern))):
                    near = [
                        p for p in unmatched if not self._strings.is_empty(StringSet((p, pattern)))
                    ]
                    regions.append(([*matched, pattern], near))
                    unmatched.append(pattern)
        return regions

    def _arrays(self, shape: Branch) -> Iterator[Schema]:
        items = Items(self._document, shape.parts)
        first, rest = self._contained(shape, items)
        count = max(items.prefix, len(first))
        first += [rest] * (count - len(first))
        prefix = [self._schema([*items.at(n), *first[n]]) for n in range(count)]
        schema: Schema = {"type": "array", "items": self._schema([*items.at(count), *rest])}
        least = max(items.least, max((n + 1 for n in range(count) if first[n] != rest), default=0))
        most = items.most
        values = self._listed(items.at(0)) if items.unique and not prefix else None
        if values is not None:
            most = len(values) if most is None else min(most, len(values))
        if least > _MAX_ITEMS * 5:
            raise UnenforceableError(f"{self._place(shape.parts)} asks for too many items")
        if most is not None:
            schema["maxItems"] = min(most, max(least, _MAX_ITEMS))
        if items.unique and most not in (0, 1):
            schema["uniqueItems"] = True
        schema |= {"minItems": least, "prefixItems": prefix}
        orders = list(islice(permutations(values or (), least), _MAX_ORDERS + 1))
        if least > 1 and 0 < len(orders) <= _MAX_ORDERS:  # A repeat would leave too few.
            yield from (schema | {"prefixItems": [{"enum": [v]} for v in o]} for o in orders)
        elif most is None or least <= most:
            yield schema

    def _contained(self, shape: Branch, items: Items) -> tuple[list[AllOf], AllOf]:
        """What `contains` asks of each of the first items, and of the rest."""
        document, negated = self._document, self._shapes.branches.negated
        first: list[AllOf] = []
        bounded = []
        for part in (part for part in shape.parts if "contains" in part):
            wanted, least = document.schema(part, "contains"), document.count(part, "minContains")
            least, most = 1 if least is None else least, document.count(part, "maxContains")
            if least > min(_MAX_ITEMS, least if most is None else most):
                raise document.error(part, "minContains", "is too large")
            while len(first) < items.prefix and not self._shapes.of(
                [*items.at(len(first)), wanted]
            ):
                first.append([])
            first += [[wanted]] * least
            bounded += [wanted] * (most is not None)
        rest = [negated(wanted) for wanted in bounded]
        others = [[negated(w) for w in bounded if not (own and own[0] is w)] for own in first]
        return [[*own, *more] for own, more in zip(first, others, strict=True)], rest

    def _listed(self, schemas: AllOf) -> list[Any] | None:
        """The values, if the schemas list them all."""
        shapes = self._shapes.of(schemas)
        if any(shape.values is None for shape in shapes):
            return None
        values = dict.fromkeys(value for shape in shapes for value in shape.values or ())
        return [value for _, value in values]

    def _place(self, schemas: AllOf) -> str:
        """The keywords of the first schema that has any, and where it is."""
        for schema in schemas:
            if isinstance(schema, dict) and (keywords := [k for k in schema if k in KEYWORDS]):
                return self._document.place(schema, ", ".join(keywords))
        return ""

    def _unsatisfiable(self, schemas: AllOf) -> str:
        place = self._place(schemas)
        return place and f"no value can satisfy {place}"


_STRING: Schema = {"type": "string"}


def _listing(values: list[Any]) -> list[Schema]:
    if values and all(isinstance(value, str) for value in values):
        return [{"type": "string", "enum": values}]
    return [{"enum": values}] if values else []
