"""No output breaks its schema, natural values are allowed, and a refusal names its place."""

import json
import random
from collections import Counter, deque
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from ipaddress import IPv4Address, IPv6Address
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple
from uuid import UUID

import pydantic
import pytest
from jsonschema import Draft7Validator, Draft202012Validator
from pydantic import BaseModel, Field, StringConstraints, create_model

from onward.errors import RequestError
from onward.structured.chat_format import OutputSpec, ToolUse
from onward.structured.formats import TOOL_FORMATS
from onward.structured.grammar.building import enforced_function
from onward.structured.grammar.checker import checked_grammar
from onward.structured.json_schema.branches import Branches
from onward.structured.json_schema.document import SchemaDocument
from onward.structured.tool_format import ToolSpec
from tests.server.walks import TOKENIZER, LLMatcher, RandomOutputs

STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(required=None, **properties):
    required = list(properties) if required is None else required
    return {"type": "object", "properties": properties, "required": required}


class Colour(Enum):
    RED = "red"
    BLUE = "blue"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: int = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    toys: list["Pet"] = []


Pet = Annotated[Cat | Dog, Field(discriminator="kind")]


class Point(NamedTuple):
    x: int
    y: float


UUID_4 = "1b4e28ba-2fa1-41d2-883f-0016d3cca427"
PYDANTIC = [
    (set[str], ["pear", "apple", "plum"]),
    (frozenset[Colour], ["blue", "red"]),
    (Annotated[set[Literal[1, 2, 3, 4]], Field(min_length=3)], [4, 1, 2]),
    (Annotated[set[int], Field(min_length=2)], [7, 3]),
    (set[tuple[int, bool]], [[1, True], [1, False]]),
    (pydantic.UUID4, UUID_4),
    (Path, "/tmp/a b"),
    (bytes, "abc"),
    (pydantic.Base64Bytes, "YWJj"),
    (pydantic.SecretStr, "a"),
    (dict[Colour, int], {"red": 1, "blue": 2}),
    (dict[Literal["a", "b"], Cat], {"b": {"lives": 1}}),
    (dict[UUID, bool], {UUID_4: True}),
    (dict[Annotated[str, StringConstraints(pattern="^x", max_length=80)], int], {"xy": 1}),
    (Annotated[dict[str, int], Field(min_length=2, max_length=3)], {"b": 1, "a": 2}),
    (dict[str, Any], {"a": [1, {"b": None}]}),
    (Counter[str], {"a": 2}),
    (deque[int], [1, 1]),
    (Decimal, "-12.50"),
    (tuple[int, str], [1, "a"]),
    (tuple[()], []),
    (Point, [1, 2.5]),
    (Pet, {"kind": "dog", "toys": [{"kind": "cat"}]}),
    (Cat | Dog | None, None),
    (date, "2024-02-29"),
    (datetime, "2023-12-31T23:59:59+01:00"),
    (time, "10:00:00Z"),
    (IPv4Address, "10.0.0.1"),
    (IPv6Address, "fe80::1"),
    (Annotated[float, Field(gt=0, lt=0.5)], 0.49),
    (Annotated[float, Field(ge=0, lt=1)], 0.9),
    (Annotated[int, Field(ge=-(2**63), lt=2**64, multiple_of=5)], 1_234_567_890_123_456_785),
]
# Their keywords say less than pydantic's own checks do.
ONLY_BY_SCHEMA = [
    (pydantic.HttpUrl, "https://example.com/a?b=c#d"),
    (pydantic.FilePath, "a.txt"),
    (pydantic.IPvAnyNetwork, "10.0.0.0/8"),
    (pydantic.ByteSize, "1.5 GB"),
    (pydantic.Json[int], "1"),
    (timedelta, "P1DT2H"),
    (Fraction, "1/3"),
    (Annotated[Decimal, Field(max_digits=5, decimal_places=2)], "123.45"),
]


@pytest.mark.parametrize(("annotation", "value"), PYDANTIC + ONLY_BY_SCHEMA, ids=str)
def test_schemas_that_pydantic_writes(annotation, value):
    model = create_model("Model", v=annotation)
    schema = model.model_json_schema()
    outputs = RandomOutputs(schema)
    assert {"v": value} in outputs
    texts = outputs.sample(12)
    assert texts
    for text in texts:
        Draft202012Validator(schema).validate(json.loads(text))
        if (annotation, value) in PYDANTIC and annotation is not Decimal:
            model.model_validate_json(text)


A_OR_B = record([], a=INTEGER, b=INTEGER)
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#"}
SEALED = {"unevaluatedProperties": False}
EITHER_SEALED = {"anyOf": [record(a=INTEGER), record(b=INTEGER)]} | SEALED
CASES = [
    (A_OR_B | {"not": EITHER_SEALED}, [{}], [{"a": 1}, {"a": 1, "b": 1}]),
    ({"oneOf": [record(a=INTEGER, b=INTEGER), EITHER_SEALED]}, [{"a": 1}], [{"a": 1, "b": 1}]),
    (
        {"oneOf": [record(v=record(a=INTEGER, b=INTEGER)), record(v=EITHER_SEALED)]},
        [{"v": {"a": 1}}],
        [{"v": {"a": 1, "b": 1}}],
    ),
    (
        {"oneOf": [record(a=INTEGER) | SEALED, record(a=INTEGER, b=INTEGER) | SEALED]},
        [{"a": 1}, {"a": 1, "b": 1}],
        [{"b": 1}],
    ),
    ({"not": {"contains": INTEGER, "unevaluatedItems": False}}, [["a"]], [[1]]),
    (A_OR_B | {"not": {"if": record(a=INTEGER), **SEALED, "required": ["a"]}}, [{}], [{"a": 1}]),
    ({"anyOf": [{"not": {}}, {"enum": ["a"]}]}, ["a"], ["b", 1, None]),
    (record([], a={"not": {}}, b=INTEGER), [{"b": 1}], [{"a": 1}]),
    ({"type": "string", "not": {"enum": ["", "no"]}}, ["n", "now"], ["", "no"]),
    ({"type": "integer", "not": {"enum": [0, 2]}}, [-1, 1, 3], [0, 2]),
    ({"not": {"type": ["null", "object"]}}, [1, "a", []], [None, {}]),
    ({"oneOf": [INTEGER | {"minimum": 0}, INTEGER | {"maximum": 5}]}, [-1, 6], [0, 5]),
    ({"oneOf": [STRING | {"pattern": "a"}, STRING | {"maxLength": 2}]}, ["b", "abc"], ["a"]),
    (
        A_OR_B | {"oneOf": [{"required": ["a"]}, {"required": ["b"]}]},
        [{"a": 1}, {"b": 1}],
        [{}, {"a": 1, "b": 1}],
    ),
    (
        A_OR_B | {"if": record(a={"const": 1}), "then": {"required": ["b"]}},
        [{}, {"a": 2}, {"a": 1, "b": 1}],
        [{"a": 1}],
    ),
    (A_OR_B | {"dependencies": {"a": ["b"]}}, [{"b": 1}, {"a": 1, "b": 1}], [{"a": 1}]),
    (A_OR_B | {"dependentRequired": {"b": ["a"]}}, [{}, {"a": 1, "b": 1}], [{"b": 1}]),
    (
        record([], a=INTEGER) | {"dependentSchemas": {"a": record(c=STRING)}},
        [{}, {"a": 1, "c": ""}],
        [{"a": 1}, {"a": 1, "c": 1}],
    ),
    (A_OR_B | {"minProperties": 2}, [{"a": 1, "b": 1}], [{"a": 1}]),
    (A_OR_B | {"maxProperties": 1, "additionalProperties": True}, [{"z": 1}], [{"a": 1, "z": 1}]),
    ({"allOf": [record(a=INTEGER), record(b=STRING)]}, [{"a": 1, "b": ""}], [{"a": 1}]),
    (
        {"allOf": [record(a=INTEGER)], "unevaluatedProperties": STRING},
        [{"a": 1, "b": ""}],
        [{"a": 1, "b": 1}],
    ),
    (
        record(a=STRING) | {"additionalProperties": INTEGER, "propertyNames": {"maxLength": 1}},
        [{"a": "", "b": 1}],
        [{"a": "", "bb": 1}, {"a": 1}],
    ),
    (
        record(a=STRING)
        | {"patternProperties": {"^x": INTEGER, "y$": {"minimum": 5}}}
        | {"additionalProperties": {"type": "boolean"}},
        [{"a": "", "xy": 5, "x": 1, "y": "", "z": True}],
        [{"a": "", "xy": 4}, {"a": "", "xy": ""}, {"a": "", "z": 1}],
    ),
    ({"type": "array", "items": INTEGER, "contains": {"minimum": 5}}, [[5, 1]], [[], [1]]),
    ({"type": "array", "contains": INTEGER, "maxContains": 1}, [[1, "a"]], [[1, 2]]),
    ({"items": [STRING], "additionalItems": INTEGER}, [["a", 1]], [["a", "b"]]),
    ({"type": "array", "items": INTEGER, "maxItems": 2**31 - 1}, [[1] * 100], [["a"]]),
    ({"type": "string", "maxLength": 2**64, "format": "who-knows"}, ["a"], [1]),
    ({"enum": [[1], {"a": None}, True, 2]}, [[1], {"a": None}, True, 2], [1, [], {}]),
    ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0]),
    ({"type": "number", "minimum": 0, "maximum": 99.99}, [99.9, 99.99], [99.991]),
    ({"type": "integer", "multipleOf": 2.5}, [5], [2, 2.5]),
    (DRAFT_4 | {"type": "integer", "minimum": 0, "exclusiveMinimum": True}, [1], [0]),
    (record(a={"type": "object", "required": None, "properties": None}), [{"a": {}}], [{"a": 1}]),
]


@pytest.mark.parametrize(("schema", "good", "bad"), CASES, ids=str)
def test_keywords_that_llguidance_lacks_or_loosens(schema, good, bad):
    outputs = RandomOutputs(schema)
    assert [value for value in good + bad if value in outputs] == good


@pytest.mark.parametrize("name", ["hermes", "qwen3_xml", "llama3_json"])
@pytest.mark.parametrize("strict", [False, True])
def test_a_required_call_follows_the_schema_of_an_optional_in_zod_3(name, strict):
    function = ToolSpec("f", record(v={"anyOf": [{"not": {}}, {"enum": ["a"]}]}), strict)
    spec = OutputSpec(tool_use=ToolUse([function], True, False), tool_format=name)
    for value in ("a", "b", 1):
        matcher = LLMatcher(TOKENIZER, checked_grammar(spec), log_level=0)
        call = TOOL_FORMATS[name].write("f", {"v": value})
        assert matcher.consume_tokens(list(call.encode())) == (value == "a")


@pytest.mark.parametrize(
    "others", [{"additionalProperties": True}, {"patternProperties": {"": {}}}]
)
@pytest.mark.parametrize("name", ["a", "\n", "\x1f", "\x7f"])
def test_a_listed_name_cannot_be_respelled_to_escape_its_schema(name, others):
    outputs = RandomOutputs(record([], **{name: INTEGER}) | others)
    assert {name: 1, "b": "x"} in outputs
    assert not outputs.has_text(f'{{"\\u{ord(name):04X}": "x"}}')


def test_formats_tell_options_apart_where_nothing_else_does_unless_strict():
    schema = record(v={"oneOf": [STRING | {"format": "ipv4"}, STRING | {"format": "date"}]})
    outputs = RandomOutputs(enforced_function(ToolSpec("f", schema, False), True).parameters)
    values = ["10.0.0.1", "2024-01-01", "a"]
    assert [{"v": value} in outputs for value in values] == [True, True, False]
    with pytest.raises(RequestError, match="oneOf at #/properties/v"):
        enforced_function(ToolSpec("f", schema, True), True)


@pytest.mark.parametrize(
    ("reference", "others"),
    [
        ("#/properties/first/anyOf/1", {}),
        ("#/definitions/a~1b~0", {"definitions": {"a/b~": INTEGER}}),
        ("#/$defs/a%20%C3%A9%5Bint%5D", {"$defs": {"a é[int]": INTEGER}}),
        ("#/$defs/a/b 100%", {"$defs": {"a/b 100%": INTEGER}}),  # As zod 3 writes it.
        ("1/first/anyOf/1", {}),
        ("#/components/schemas/N", {"components": {"schemas": {"N": INTEGER}}}),
        ("#n", {"$defs": {"N": INTEGER | {"$anchor": "n"}}}),
        ("#n", DRAFT_4 | {"definitions": {"N": INTEGER | {"id": "#n"}}}),
        ("n.json", {"$id": "https://a.test/b", "$defs": {"N": INTEGER | {"$id": "n.json"}}}),
        ("urn:a:b#/$defs/N", {"$id": "urn:a:b", "$defs": {"N": INTEGER}}),
    ],
)
def test_references(reference, others):
    first, second = {"anyOf": [STRING, INTEGER]}, {"$ref": reference, "minimum": 1}
    outputs = RandomOutputs(record([], first=first, second=second, again={"$ref": "#"}) | others)
    assert {"second": 1, "again": {"second": 2}} in outputs
    assert {"second": 0} not in outputs
    assert {"second": "a"} not in outputs


def test_work_grows_with_the_schema_and_not_with_its_paths():
    twice = {str(n + 1): {"allOf": [{"$ref": f"#/$defs/{n}"}] * 2} for n in range(40)}
    assert 1 in RandomOutputs({"$ref": "#/$defs/40", "$defs": {"0": INTEGER} | twice})
    links = {str(n): record([], next={"$ref": f"#/$defs/{n + 1}"}) for n in range(150)}
    assert {"next": {}} in RandomOutputs({"$ref": "#/$defs/0", "$defs": links | {"150": INTEGER}})


def tagged(word, required=None):
    return record(required, version={"const": "1"}, kind={"const": word}, **{f"of {word}": INTEGER})


@pytest.mark.parametrize(
    ("option", "others", "value"),
    [
        (lambda word: {"const": word, "title": word}, STRING, "7"),
        (tagged, {}, {"version": "1", "kind": "7", "of 7": 1}),
        (lambda word: tagged(word, []), {"discriminator": {"propertyName": "kind"}}, {"kind": "7"}),
    ],
)
def test_options_that_constants_tell_apart_are_not_compared_in_pairs(option, others, value):
    schema = {"oneOf": [option(str(n)) for n in range(300)]} | others
    assert not any(branch.excluded for branch in Branches(SchemaDocument(schema)).of([schema]))
    outputs = RandomOutputs(schema)
    assert value in outputs
    assert {} not in outputs


def test_no_output_fits_two_options_of_a_random_tagged_union():
    values = [*"ab", {}, {"x": 1}]
    values += [{"kind": word} | more for word in "abc" for more in ({}, {"x": 1})]
    kinds = [{"const": "a"}, {"enum": ["b"]}, {"enum": ["a", "c"]}, STRING, False]
    options = [record(need, kind=k, x=INTEGER) for k in kinds for need in ([], ["kind"], ["x"])]
    options += [{"const": "a"}, {"enum": ["a", "b"]}, STRING]
    accepted = 0
    for seed in range(80):
        rng = random.Random(seed)
        schema = {"oneOf": rng.sample(options, 3)}
        schema |= rng.choice([{}, {"discriminator": {"propertyName": "kind"}}])
        schema = {"anyOf": [{"type": "null"}, rng.choice([schema, schema, {"not": schema}])]}
        for value in filter(RandomOutputs(schema).__contains__, values):
            assert Draft202012Validator(schema).is_valid(value), (schema, value)
            accepted += 1
    assert accepted > 150


def test_an_optional_part_that_could_never_end_cannot_begin():
    endless = record(a={"$ref": "#/properties/endless"})
    assert set(
        map(len, map(json.loads, RandomOutputs(record([], endless=endless)).sample(20)))
    ) == {0}


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"pattern": r"(a)\1"}, "pattern at #/properties/a~1b has"),
        ({"items": {"pattern": "(?<=ab)c"}}, "pattern at #/properties/a~1b/items looks behind"),
        ({"patternProperties": {"(": {}}}, "patternProperties at #/properties/a~1b has an"),
        ({"$ref": "https://a.test/b"}, r"\$ref at #/properties/a~1b points to nothing"),
        ({"anyOf": [{"type": "text"}]}, "type at #/properties/a~1b/anyOf/0 is invalid: text"),
        ({"minItems": -1}, "minItems at #/properties/a~1b is not a count"),
        ({"oneOf": [STRING, STRING]}, "no value can satisfy oneOf at #/properties/a~1b"),
        ({"multipleOf": 0.123456789}, "multipleOf at #/properties/a~1b has too many digits"),
        (INTEGER | {"minimum": 1e20}, "minimum at #/properties/a~1b"),
        ({"pattern": "(?>a)"}, "pattern at #/properties/a~1b has an unsupported kind of group"),
        ({"const": 2**64 + 1}, "const at #/properties/a~1b lists"),
        ({"dependentRequired": {str(n): ["a"] for n in range(30)}}, "dependentRequired at #/"),
    ],
)
def test_a_refusal_names_the_keyword_and_its_place(schema, message):
    with pytest.raises(RequestError, match=message):
        RandomOutputs(record(**{"a/b": schema}))


SCALARS = [None, True, 0, 1, 2, 1.5, "", "a", "ab"]


def random_schema(rng, depth):
    def part():
        return random_schema(rng, depth - 1) if rng.random() < 0.9 else rng.random() < 0.5

    def parts():
        return [part() for _ in range(rng.randint(1, 3))]

    def names():
        return rng.sample(["a", "b", "ab"], rng.randint(1, 2))

    def small():
        return rng.randint(0, 3)

    makers = {
        "type": lambda: rng.choice(["integer", "number", "string", "array", "object", "object"]),
        "enum": lambda: rng.sample([*SCALARS, [1], {"a": 1}], 4),
        "pattern": lambda: rng.choice(["^a", "b$", "^[ab]*$", "^(?!a)"]),
        "required": names,
        "uniqueItems": lambda: True,
        "multipleOf": lambda: 2,
    }
    for limit in ("imum", "Length", "Items", "Properties"):
        makers |= {f"min{limit}": small, f"max{limit}": small}
    makers |= {"exclusiveMinimum": small, "exclusiveMaximum": small}
    nested = dict.fromkeys(["not", "items", "contains", "additionalProperties"], part)
    nested |= dict.fromkeys(["propertyNames", "unevaluatedProperties", "unevaluatedItems"], part)
    nested |= dict.fromkeys(["allOf", "anyOf", "oneOf", "prefixItems"], parts)
    for keyword in ("properties", "patternProperties", "dependentSchemas"):
        nested[keyword] = lambda: {name: part() for name in names()}
    schema = {keyword: makers[keyword]() for keyword in rng.sample(list(makers), rng.randint(0, 2))}
    schema |= {"type": makers["type"]()} if rng.random() < 0.5 else {}
    if depth:
        schema |= {keyword: nested[keyword]() for keyword in rng.sample(list(nested), small())}
        schema |= {"if": part(), "then": part(), "else": part()} if rng.random() < 0.1 else {}
    return schema


def test_no_output_breaks_a_random_schema():
    checked = 0
    for seed in range(150):
        schema = random_schema(random.Random(seed), 2)
        try:
            texts = RandomOutputs(schema).sample(6)
        except RequestError as error:
            assert " at #" in str(error), schema  # noqa: PT017
            continue
        checked += len(texts)
        for text in texts:
            assert Draft202012Validator(schema).is_valid(json.loads(text)), (schema, text)
    assert checked > 500


def test_older_tuples_and_dependencies_hold_in_random_outputs():
    pair = {"type": "array", "items": [STRING, INTEGER], "additionalItems": False}
    schema = record([], a=pair, b=INTEGER, c=STRING)
    schema["dependencies"] = {"a": ["b"], "b": {"properties": {"c": {"maxLength": 1}}}}
    texts = RandomOutputs(schema).sample(40)
    assert texts
    for text in texts:
        Draft7Validator(schema).validate(json.loads(text))
