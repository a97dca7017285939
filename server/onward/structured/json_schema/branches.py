"""Turns `$ref`, `allOf`, `oneOf`, `if` and the like into a flat list of alternatives."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from onward.structured.json_schema.document import (
    Schema,
    SchemaDocument,
    SchemaError,
    UnenforceableError,
)

AllOf = Sequence[Schema | bool]
Scalar = tuple[str, Any]
"""A value after its type, which tells true from 1."""

NUMBERS = frozenset({"integer", "fraction"})
_TYPES = {name: frozenset({name}) for name in ("null", "boolean", "string", "array", "object")}
_TYPES |= {"integer": frozenset({"integer"}), "number": NUMBERS}
_OWN_KEYWORDS = {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_OWN_KEYWORDS |= {"minLength", "maxLength", "pattern", "format", "discriminator"}
_OWN_KEYWORDS |= {"items", "prefixItems", "minItems", "maxItems", "uniqueItems", "contains"}
_OWN_KEYWORDS |= {"properties", "patternProperties", "additionalProperties", "propertyNames"}
_OWN_KEYWORDS |= {"required", "minProperties", "maxProperties", "if"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_DEPENDENCIES = ("dependencies", "dependentRequired", "dependentSchemas")
_COMBINING = {"allOf", "anyOf", "oneOf", "not", "if", "enum", "const", *_REFERENCES, *_DEPENDENCIES}
KEYWORDS = _OWN_KEYWORDS | _COMBINING | {"type", "unevaluatedProperties", "unevaluatedItems"}
_MAX_COMBINATIONS = 1024


@dataclass(frozen=True, eq=False)
class Branch:
    """The values of these types that meet each part's own keywords, and no excluded schema."""

    types: frozenset[str] = frozenset().union(*_TYPES.values())
    parts: tuple[Schema, ...] = ()
    excluded: tuple[Schema | bool, ...] = ()
    values: tuple[Scalar, ...] | None = None
    """If it lists them."""
    too_strict: tuple[Schema, ...] = ()
    """Parts that rule out some valid values too. They bind what is written, not what is avoided."""

    def __and__(self, other: "Branch") -> "Branch":
        types, values = self.types & other.types, self.values
        if values is None:
            values = other.values
        elif other.values is not None:
            values = tuple(filter(set(other.values).__contains__, values))
        if values is not None:
            values = tuple(value for value in values if value[0] in types)
            types = frozenset(name for name, _ in values)
        parts, excluded = self.parts + other.parts, self.excluded + other.excluded
        too_strict = _distinct(self.too_strict + other.too_strict)
        return Branch(types, _distinct(parts), _distinct(excluded), values, too_strict)


EVERYTHING = [Branch()]


class Branches:
    """A value is valid exactly if it fits a branch. Equal questions get the same list."""

    def __init__(self, document: SchemaDocument) -> None:
        self._document = document
        self._known: dict[int, list[Branch] | None] = {id(True): EVERYTHING, id(False): []}
        self._combined: dict[frozenset[int], list[Branch]] = {}
        self._negations: dict[int, Schema | bool] = {id(True): False, id(False): True}

    def of(self, schemas: AllOf) -> list[Branch]:
        lists = _distinct([each for each in map(self._expanded, schemas) if each is not EVERYTHING])
        if len(lists) < 2:
            return lists[0] if lists else EVERYTHING
        if (key := frozenset(map(id, lists))) not in self._combined:
            branches, at_fault = EVERYTHING, next(s for s in schemas if isinstance(s, dict))
            for others in lists:
                branches = self._product(branches, others, at_fault, "the schema")
            self._combined[key] = branches
        return self._combined[key]

    def negated(self, schema: Schema | bool) -> Schema | bool:
        if isinstance(schema, dict) and id(schema) not in self._negations:
            negation = self._document.derived({"not": schema}, schema, "the schema")
            self._negations |= {id(schema): negation, id(negation): schema}
        return self._negations[id(schema)]

    def _expanded(self, schema: Schema | bool) -> list[Branch]:
        if isinstance(schema, dict) and id(schema) not in self._known:
            self._known[id(schema)] = None
            try:
                self._known[id(schema)] = self._expand(schema)
            except SchemaError:
                del self._known[id(schema)]
                raise
        if (branches := self._known[id(schema)]) is None:
            assert isinstance(schema, dict)
            raise self._document.error(schema, "the schema", "refers to itself without end")
        return branches

    def _expand(self, schema: Schema) -> list[Branch]:
        branches = self._own(schema)
        for keyword in schema:
            if keyword in _COMBINING and (keyword == "const" or schema[keyword] is not None):
                for options in self._choices(schema, keyword):
                    branches = self._product(branches, options, schema, keyword)
            elif keyword == "properties":  # They come in the order in which they are written.
                branches = [replace(b, parts=_with_last(b.parts, schema)) for b in branches]
        if not branches and self._document.before_2019 and isinstance(schema.get("$ref"), str):
            # These drafts ignore what is beside a reference. We do so only where it conflicts.
            return self._expanded(self._document.target(schema, "$ref"))
        if "unevaluatedProperties" in schema or "unevaluatedItems" in schema:
            return [self._evaluated(branch, schema, len(branches) == 1) for branch in branches]
        return branches

    def _own(self, schema: Schema) -> list[Branch]:
        parts = () if _OWN_KEYWORDS.isdisjoint(schema) else (schema,)
        if (names := self._document.get(schema, "type", str | list)) is None:
            return [Branch(parts=parts)] if parts else EVERYTHING
        types: frozenset[str] = frozenset()
        for name in [names] if isinstance(names, str) else names:
            if str(name) not in _TYPES:
                raise self._document.error(schema, "type", f"is invalid: {str(name)[:100]}")
            types |= _TYPES[name]
        return [Branch(types, parts)]

    def _choices(self, schema: Schema, keyword: str) -> Iterator[list[Branch]]:
        """A value must fit one branch of each list."""
        document = self._document

        def written(new: Schema) -> list[Branch]:
            return self._expanded(document.derived(new, schema, keyword))

        if keyword in _REFERENCES:
            yield self._expanded(document.target(schema, keyword))
        elif keyword in ("enum", "const"):
            values = document.get(schema, "enum", list) if keyword == "enum" else [schema[keyword]]
            scalars = tuple(dict.fromkeys(_scalar(v) for v in values if not _nests(v)))
            listed = Branch(frozenset(name for name, _ in scalars), values=scalars)
            yield [listed] * bool(scalars) + [
                branch for v in values if _nests(v) for branch in written(self._only(v, schema))
            ]
        elif keyword == "not":
            yield [Branch(excluded=(document.schema(schema, "not"),))]
        elif keyword == "if":
            test, then, otherwise = (document.schema(schema, k) for k in ("if", "then", "else"))
            if "then" in schema or "else" in schema:
                yield self.of([test, then]) + self.of([self.negated(test), otherwise])
        elif keyword in _DEPENDENCIES:
            for name, need in document.get(schema, keyword, dict).items():
                need = {"allOf": [need]} if isinstance(need, dict | bool) else {"required": need}
                present = {"type": "object", "required": [name], "allOf": [need]}
                document.derived(need, schema, keyword)
                yield written({"properties": {name: False}}) + written(present)
        elif keyword == "allOf":
            yield from map(self._expanded, document.schemas(schema, keyword))
        elif keyword == "anyOf":
            yield [
                b for option in document.schemas(schema, keyword) for b in self._expanded(option)
            ]
        else:
            yield list(self._one_of(schema))

    def _one_of(self, schema: Schema) -> Iterator[Branch]:
        """A branch excludes the other options, but for those that constants tell from it."""
        options = self._document.schemas(schema, "oneOf")
        branches = [(n, b) for n, option in enumerate(options) for b in self._expanded(option)]
        tag = _best_tag(branch for _, branch in branches)
        holders: dict[Scalar | None, set[int]] = defaultdict(set)
        for n, branch in branches:
            for mark in _marks(branch, tag) or (None,):
                holders[mark].add(n)
        for n, branch in branches:
            marks = _marks(branch, tag)
            if marks and branch.values is None and tag not in _required(branch):
                if discriminator(schema) == tag:
                    needed = self._document.derived({"required": [tag]}, schema, "discriminator")
                    branch &= Branch(too_strict=(needed,))
                else:
                    marks = ()
            rivals = holders[None].union(*map(holders.__getitem__, marks or holders)) - {n}
            yield replace(
                branch, excluded=(*branch.excluded, *(options[r] for r in sorted(rivals)))
            )

    def _only(self, value: Any, origin: Schema) -> Schema:
        """The schema of one value."""
        schema: Schema = {"const": value}
        if isinstance(value, list):
            items = [self._only(item, origin) for item in value]
            schema = {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
        elif isinstance(value, dict):
            properties = {name: self._only(entry, origin) for name, entry in value.items()}
            schema = {"type": "object", "properties": properties, "required": list(value)}
            schema["additionalProperties"] = False
        return self._document.derived(schema, origin, "enum" if "enum" in origin else "const")

    def _evaluated(self, branch: Branch, schema: Schema, is_alone: bool) -> Branch:
        """With `unevaluatedProperties` and `unevaluatedItems` said in plainer keywords.

        Other branches, `if`, `contains` and inner uses of these two may evaluate more than we see.
        """
        document = self._document
        parts = list(filter(document.is_original, branch.parts))
        rest: Schema = {}
        if "unevaluatedProperties" in schema and all(
            "additionalProperties" not in p for p in parts
        ):
            for keyword in ("properties", "patternProperties"):
                rest[keyword] = {name: True for p in parts for name in document.named(p, keyword)}
            rest["additionalProperties"] = document.schema(schema, "unevaluatedProperties")
        if "unevaluatedItems" in schema and all(document.items(p)[1] is None for p in parts):
            rest["prefixItems"] = [True] * max([0, *(len(document.items(p)[0]) for p in parts)])
            rest["items"] = document.schema(schema, "unevaluatedItems")
        keyword = "unevaluatedItems" if "items" in rest else "unevaluatedProperties"
        added = (document.derived(rest, schema, keyword),)
        is_plain = all(
            document.is_original(p) and not {"if", "contains"} & {*p} for p in branch.parts
        )
        is_exact = is_alone and is_plain and not branch.too_strict
        return branch & (Branch(parts=added) if is_exact else Branch(too_strict=added))

    def _product(
        self, branches: list[Branch], others: list[Branch], schema: Schema, keyword: str
    ) -> list[Branch]:
        if branches is EVERYTHING or others is EVERYTHING:
            return others if branches is EVERYTHING else branches
        product = []
        for branch in branches:
            both = (branch & other for other in others)
            product += [b for b in both if b.types and not (others[1:] and _clashes(b))]
            if len(product) > max(_MAX_COMBINATIONS, len(branches), len(others)):
                place = self._document.place(schema, keyword)
                raise UnenforceableError(f"{place} makes over {_MAX_COMBINATIONS} combinations")
        return product


def discriminator(schema: Schema) -> str | None:
    """The property that tells the objects of a union apart, as OpenAPI and pydantic name it."""
    match schema.get("discriminator"):
        case {"propertyName": str(name)}:
            return name
    return None


def _required(branch: Branch) -> set[str]:
    lists = (part.get("required") for part in branch.parts)
    return {str(name) for names in lists if isinstance(names, list) for name in names}


def _constants(branch: Branch) -> Iterator[tuple[str, str | None]]:
    """An object's properties that plainly have one string as their value, or None for no value."""
    for part in branch.parts if branch.types == {"object"} else ():
        if isinstance(properties := part.get("properties"), dict):
            for name, schema in properties.items():
                match schema:
                    case False:
                        yield name, None
                    case {"const": str(word)} | {"enum": [str(word)]} if "$ref" not in schema:
                        yield name, word


def _best_tag(branches: Iterable[Branch]) -> str:
    counts = Counter(name for name, _ in dict.fromkeys(c for b in branches for c in _constants(b)))
    return max(counts, key=counts.__getitem__, default="")


def _marks(branch: Branch, tag: str) -> Sequence[Scalar]:
    """The values that it lists, or that of its tag. Nothing if it has neither."""
    return branch.values or [("object", word) for name, word in _constants(branch) if name == tag]


def _clashes(branch: Branch) -> bool:
    """A quick test, by constants, that keeps a long list of `if`s from multiplying."""
    required = _required(branch)
    allowed: dict[str, str] = {}
    return any(
        word is None or allowed.setdefault(name, word) != word
        for name, word in _constants(branch)
        if name in required
    )


def _nests(value: Any) -> bool:
    return isinstance(value, list | dict)


def _scalar(value: Any) -> Scalar:
    name = {str: "string", bool: "boolean", type(None): "null"}.get(type(value))
    return name or ("fraction" if value % 1 else "integer"), value


def _with_last(parts: tuple[Schema, ...], last: Schema) -> tuple[Schema, ...]:
    return (*(part for part in parts if part is not last), last)


def _distinct(things: Sequence[Any]) -> tuple[Any, ...]:
    return tuple({id(thing): thing for thing in things}.values())
