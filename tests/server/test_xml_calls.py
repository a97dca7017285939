"""In an XML call a string has no quotes of its own, whatever its schema, with a grammar or not."""

import json

import jsonschema
import pytest

from onward.structured.chat_format import Constraint
from onward.structured.formats import TOOL_FORMATS
from onward.structured.tool_format import ToolSpec
from tests.server.test_grammars import Vocabulary, calling
from tests.server.tool_specs import parse

XML = TOOL_FORMATS["qwen3_xml"]
STRING, INTEGER, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}
QUOTED = '"use strict"'


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary()


def taking(value, **rest):
    return {"type": "object", "properties": {"a": value}, "required": ["a"], **rest}


def spec_of(schema, *, strict=True, **rest):
    return calling("qwen3_xml", [ToolSpec("f", schema, strict)], **{"required": False} | rest)


def arguments_in(spec, text):
    whole = parse(spec, text)
    assert parse(spec, *text) == whole
    return [json.loads(arguments) for _, arguments in whole[2]]


@pytest.mark.parametrize(
    "schema",
    [
        taking(STRING),
        taking({}),
        taking({"minLength": 1}),
        taking(STRING | {"minLength": 1}),
        taking(STRING | {"maxLength": 100_000}),
        taking(STRING | {"pattern": "use"}),
        taking(STRING | {"format": "path"}),
        taking(STRING | {"nullable": True}),
        taking({"type": ["string", "null"]}),
        taking({"anyOf": [STRING, NULL]}),
        taking({"anyOf": [{"not": {}}, STRING]}),
        taking({"oneOf": [INTEGER, STRING, {"type": "array"}]}),
        taking({"allOf": [STRING, {"minLength": 2}]}),
        taking({"enum": [QUOTED, None, 1]}),
        taking({"const": QUOTED}),
        taking({"$ref": "#/$defs/text"}, **{"$defs": {"text": STRING | {"minLength": 1}}}),
        {"$ref": "#/definitions/f", "definitions": {"f": taking(STRING)}},
        {"anyOf": [taking(STRING), {"required": ["b"]}]},
        {"additionalProperties": STRING},
        {"patternProperties": {"^a": STRING}},
    ],
    ids=str,
)
def test_a_string_keeps_its_quotes(vocabulary, schema):
    call = XML.write("f", {"a": QUOTED})
    for spec in (spec_of(schema), spec_of(schema, strict=False, required=True)):
        assert vocabulary.accepts(spec, call)
    assert arguments_in(spec_of(schema, strict=False), call) == [{"a": QUOTED}]


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (STRING | {"minLength": 1}, "12", "12"),
        (STRING | {"minLength": 1}, ' {"a": 1}\n', ' {"a": 1}\n'),
        ({"anyOf": [STRING, NULL]}, "12", "12"),
        ({"anyOf": [STRING, NULL]}, "None", None),
        ({"anyOf": [STRING, NULL]}, "", ""),
        ({"anyOf": [STRING, INTEGER]}, "12", 12),
        ({"allOf": [{"type": ["string", "integer"]}, STRING]}, "12", "12"),
        ({"enum": ["1", 2]}, "1", "1"),
        ({"enum": ["1", 2]}, "2", 2),
        ({"type": "boolean"}, "True", True),
        ({"type": "array"}, '["</parameter>"]', ["</parameter>"]),
        (STRING | {"format": "date"}, "2024-02-29", "2024-02-29"),
    ],
)
def test_the_schema_says_what_a_text_is(vocabulary, schema, text, value):
    spec, call = spec_of(taking(schema)), XML.write("f", {"a": text})
    assert vocabulary.accepts(spec, call)
    assert arguments_in(spec, call) == [{"a": value}]


@pytest.mark.parametrize(
    "string",
    [STRING | {"minLength": 9, "maxLength": 5000}, STRING | {"pattern": "^a", "maxLength": 255}],
)
def test_every_mask_of_a_long_bounded_string_can_be_computed(vocabulary, string):
    matcher = vocabulary.matcher(spec_of(taking({"anyOf": [string, NULL, {"type": "array"}]})))
    for token in vocabulary.marked.encode(XML.write("f", {"a": "a </p> </parameter b"})).ids:
        matcher.compute_bitmask()
        assert matcher.consume_token(token), matcher.get_error()


def test_null_is_null_though_only_the_type_names_it():
    spec = spec_of(taking({"type": ["string", "null"], "enum": ["C", "F"]}), strict=False)
    for value in ("C", None):
        assert arguments_in(spec, XML.write("f", {"a": value})) == [{"a": value}]


def test_text_that_mentions_the_tag_is_no_call():
    spec, text = spec_of(taking(STRING), strict=False), "Write `<function=f>` and then more."
    assert parse(spec, text) == parse(spec, *text) == ("", text, [])


def test_values_on_one_line():
    schema = {"properties": {"a": INTEGER, "b": STRING | {"minLength": 1}, "c": {"type": "array"}}}
    text = "<function=f><parameter=a>1</parameter><parameter=b>2</parameter>"
    text += "<parameter=c>[3]</parameter></function>"
    assert arguments_in(spec_of(schema, strict=False), text) == [{"a": 1, "b": "2", "c": [3]}]


SHORT = STRING | {"maxLength": 4}
PAIR = {"a": INTEGER, "b": SHORT}


@pytest.mark.parametrize(
    "schema",
    [
        taking(STRING | {"minLength": 3, "maxLength": 5}),
        taking({"anyOf": [STRING | {"pattern": "^[0-9]$"}, INTEGER | {"minimum": 100}]}),
        taking({"anyOf": [STRING | {"pattern": "^(null|x)$"}, {"type": "boolean"}]}),
        taking({"anyOf": [{"not": {}}, {"enum": ["a"]}]}),
        {"anyOf": [taking({"const": "x"}), taking(INTEGER)]},
        {"properties": PAIR, "minProperties": 1, "additionalProperties": False},
        {"properties": PAIR, "maxProperties": 1},
        {"properties": PAIR, "required": ["a"], "additionalProperties": {"enum": [1]}},
        {"patternProperties": {"^x[0-9]$": SHORT}, "additionalProperties": False},
        {"additionalProperties": SHORT, "minProperties": 1, "maxProperties": 2},
    ],
    ids=str,
)
def test_whatever_the_grammar_allows_is_read_as_valid(vocabulary, schema):
    spec = spec_of(schema, strict=False, required=True, parallel=False)
    matcher = vocabulary.matcher(spec)
    for seed in range(6):
        text = vocabulary.wander(matcher.deep_copy(), seed)
        [arguments] = arguments_in(spec, text)
        jsonschema.validate(arguments, schema)


@pytest.mark.parametrize("opener", ["<tool_call>\n", ""])
@pytest.mark.parametrize(
    "text", ["Hm.</think>\n\nWell.\nCALL", "Hm.\nCALL", "Hm.\nCALL\n</think>\n\n"]
)
def test_a_grammar_checks_calls_with_no_opener_or_in_reasoning(vocabulary, opener, text):
    spec = spec_of(taking(INTEGER), thinking="begun")
    good, bad = (
        text.replace("CALL", XML.write("f", {"a": a}).replace("<tool_call>\n", opener))
        for a in (1, "x")
    )
    assert [vocabulary.accepts(spec, answer) for answer in (good, bad)] == [True, False]
    assert arguments_in(spec, good) == [{"a": 1}]


@pytest.mark.parametrize("opener", ["<tool_call>\n", ""])
def test_a_call_that_ends_the_reasoning_is_not_constrained_content(vocabulary, opener):
    spec = spec_of(taking(INTEGER), thinking="begun", constraint=Constraint("choice", ["a"], "p"))
    text = "Hm.\n" + XML.write("f", {"a": 1}).replace("<tool_call>\n", opener)
    assert vocabulary.accepts(spec, text)
    assert parse(spec, text) == parse(spec, *text) == ("Hm.", "", [("f", '{"a": 1}')])
