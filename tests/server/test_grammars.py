"""Grammars, run by llguidance over a real vocabulary, and the refusal of bad ones."""

import asyncio
import json
import random
import re
from dataclasses import replace

import jsonschema
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from llguidance import LLMatcher, LLTokenizer
from tokenizers import AddedToken, Tokenizer

from onward.endpoints.schema import check_size
from onward.errors import RequestError
from onward.structured.chat_format import Constraint, OutputSpec, ToolUse
from onward.structured.formats import TOOL_FORMATS
from onward.structured.grammar.checker import checked_grammar, verdict
from onward.structured.grammar.compiler import GrammarCompiler
from onward.structured.tool_format import ToolSpec
from onward_protocol.hub.model_files import ModelFiles
from tests.checkpoints import SMOL_135M
from tests.server.tool_specs import FUNCTIONS, WEATHER, parse

FORMATS = ["hermes", "qwen3_xml", "llama3_json"]
MARKERS = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|python_tag|>"]
EOS = 2
LISTS_A = {"properties": {"a": {"type": "integer"}}}


class Vocabulary:
    """SmolLM2's, with a token for each marker as in Qwen's."""

    def __init__(self):
        path = str(ModelFiles(SMOL_135M).require("tokenizer.json"))
        self.plain, self.marked = Tokenizer.from_file(path), Tokenizer.from_file(path)
        self.marked.add_tokens([AddedToken(marker, normalized=False) for marker in MARKERS])
        self.marker_ids = {marker: self.marked.token_to_id(marker) for marker in MARKERS}
        self.guidance = LLTokenizer(self.marked.to_str(), eos_token=EOS)

    def matcher(self, spec):
        grammar = checked_grammar(replace(spec, marker_ids=self.marker_ids))
        return LLMatcher(self.guidance, grammar, log_level=0)

    def accepts(self, spec, text):
        """A marker must mean the same as one token and spelled out."""
        matcher = self.matcher(spec)
        [accepted] = {
            (copy := matcher.deep_copy()).consume_tokens(tokenizer.encode(text).ids)
            and copy.is_accepting()
            for tokenizer in (self.plain, self.marked)
        }
        return accepted

    def wander(self, matcher, seed):
        """Any text that the grammar allows, with a liking for tokens that move it along."""
        rng, tokens = random.Random(seed), []
        hints = [[EOS], *([token] for token in self.marker_ids.values())]
        hints += [self.plain.encode(t).ids for t in ('"', "}", ",", "</parameter>", "<tool_call>")]
        while not matcher.is_stopped():
            step = rng.choice(hints)
            if matcher.validate_tokens(step) < len(step) or rng.random() < 0.2:
                allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))
                step = [int(rng.choice(allowed))]
            assert matcher.consume_tokens(step), matcher.get_error()
            tokens += step
        return self.marked.decode(tokens)


@pytest.fixture(scope="module")
def vocabulary():
    return Vocabulary()


def constrained(kind, value, **rest):
    return OutputSpec(Constraint(kind, value, "field"), **rest)


def calling(name, functions=FUNCTIONS, *, required=True, parallel=True, **rest):
    return OutputSpec(tool_use=ToolUse(functions, required, parallel), tool_format=name, **rest)


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize(("required", "parallel"), [(True, True), (True, False), (False, False)])
def test_whatever_a_grammar_allows_is_read_as_valid_calls(vocabulary, name, required, parallel):
    spec = calling(name, required=required, parallel=parallel, thinking="may")
    matcher, schemas = vocabulary.matcher(spec), {f.name: f.parameters for f in FUNCTIONS}
    called = set()
    for seed in range(25):
        text = vocabulary.wander(matcher.deep_copy(), seed)
        _, content, calls = parse(spec, text)
        assert not required or (calls and not content), text
        assert parallel or len(calls) <= 1, text
        for function, arguments in calls:
            jsonschema.validate(json.loads(arguments), schemas[function])
            called.add(function)
    assert len(called) > 1


@pytest.mark.parametrize("name", FORMATS)
def test_a_grammar_allows_what_the_model_was_trained_to_write(vocabulary, name):
    tool_format, accepts = TOOL_FORMATS[name], vocabulary.accepts
    good = tool_format.write("get_weather", {"city": "Sète", "unit": "celsius", "days": 3})
    bad = tool_format.write("get_weather", {"city": "Sète", "days": 30})
    two, auto = good + tool_format.separator + good, calling(name, required=False)
    assert accepts(calling(name), two)
    assert not accepts(calling(name, parallel=False), two)
    assert not accepts(calling(name), "Hello")
    assert accepts(calling(name, thinking="may"), f"<think>\nHm\n</think>\n\n{good}")
    before = "Well. <|python_tag|>" if tool_format.bare else "Well.\n\n"
    assert [accepts(auto, text) for text in ("Hello", two, before + good)] == [True] * 3
    assert [accepts(auto, text) for text in (bad, before + bad)] == [False] * 2
    assert accepts(calling(name, [replace(WEATHER, strict=False)], required=False), bad)
    either = replace(auto, constraint=Constraint("json", {"type": "object"}, "field"))
    assert [accepts(either, text) for text in ('{"no": 1}', "Hi")] == [True, False]


@pytest.mark.parametrize(
    ("kind", "value", "good", "bad"),
    [
        ("json", {"type": "object"}, '{\n  "a": [\n    1\n  ]\n}', '{"a":' + " " * 22 + "1}"),
        ("json", {"type": "array"}, "[1, 2]", "[\n\n1]"),
        ("json", {"items": LISTS_A}, '[{"a": 1}]', '[{"a": 1, "b": 2}]'),
        ("json", LISTS_A | {"additionalProperties": True}, '{"a": 1, "b": 2}', '{"a": "x"}'),
        ("json", {"allOf": [LISTS_A, {"required": ["b"]}]}, '{"a": 1, "b": 2}', '{"a": 1}'),
        ("regex", r"\d+/\d", "12/3", "12/\u0663"),
        ("regex", "a\nb", "a\nb", "ab"),
        ("regex", "", "", "a"),
        ("choice", ["a.b", '"é😀\x7f"\n', ""], '"é😀\x7f"\n', "axb"),
        ("grammar", 'start: "a"+ "b"', "aab", "b"),
        ("grammar", 'root ::= "a"+ [0-9]', "aa1", "aa"),
    ],
)
def test_content_follows_its_constraint_after_any_thinking(vocabulary, kind, value, good, bad):
    for thinking, start in [("never", ""), ("may", ""), ("begun", "Hm.\n</think>\n\n")]:
        spec = constrained(kind, value, thinking=thinking)
        assert vocabulary.accepts(spec, start + good)
        assert not vocabulary.accepts(spec, start + bad)
        assert parse(spec, start + good)[1] == good


def test_an_argument_that_cannot_be_enforced_is_left_out_or_refused(vocabulary):
    schema = {
        "properties": {"word": {"type": "string", "pattern": r"(.)\1"}} | LISTS_A["properties"]
    }
    optional, needed = ToolSpec("say", schema, False), schema | {"required": ["word"]}
    for arguments in ({"a": 1}, {"word": "ab"}):
        call = TOOL_FORMATS["hermes"].write("say", arguments)
        assert vocabulary.accepts(calling("hermes", [optional]), call) == ("a" in arguments)
    for function in (replace(optional, strict=True), replace(optional, parameters=needed)):
        with pytest.raises(RequestError, match="function say: pattern at #/properties/word "):
            checked_grammar(calling("hermes", [WEATHER, function]))
    assert checked_grammar(calling("hermes", [WEATHER, function], required=False))


ENDLESS = {"type": "object", "properties": {"a": {"$ref": "#"}}, "required": ["a"]}
CHAIN = "start: A20000\nA0: /a/\n" + "".join(f"A{i + 1}: A{i} /b/\n" for i in range(20_000))
SLOW = {"oneOf": [{"type": "object", "required": [f"p{i}"]} for i in range(5000)]}
REFUSALS = [
    ("json", SLOW, "takes more than 2 seconds"),
    ("grammar", CHAIN, "nested too deeply"),  # It overflows llguidance's stack.
    ("json", {"type": "nothing"}, "type at # is invalid: nothing"),
    ("json", {"type": "string", "minLength": 3, "maxLength": 1}, "minLength, maxLength at #"),
    ("json", {"$ref": "other.json"}, "other.json"),
    ("json", {"type": "object", "properties": 3}, "malformed"),
    ("json", {"x-guidance": {"whitespace_flexible": True}}, "x-guidance"),
    ("json", ENDLESS, "without end"),
    ("json", {"$ref": "#"}, "without end"),
    ("regex", "(a", "unclosed group"),
    ("regex", "(?=a)", "look-around"),
    ("regex", r"[^\s\S]", "no text can match"),
    ("grammar", 'start: start "a"', "no text can match"),
    ("grammar", "start[max_tokens=3]: /a+/", "max_tokens"),
    ("grammar", "root ::= (", "neither Lark nor GBNF"),
]


def test_refusals_name_their_cause_and_harm_no_other_grammar():
    async def compile_all(forms):
        return await asyncio.gather(*map(compiler.compile, forms), return_exceptions=True)

    compiler, good = GrammarCompiler(), constrained("regex", "a+")
    forms = [constrained(kind, value) for kind, value, _ in REFUSALS]
    *errors, grammar = asyncio.run(compile_all([*forms, good]))
    compiler.close()
    assert grammar.decode() == checked_grammar(good)
    for error, (_, _, cause) in zip(errors, REFUSALS, strict=True):
        assert isinstance(error, RequestError), (cause, error)
        assert re.search(cause, str(error))
        assert error.param == "field"


KEYWORDS = (
    "type properties required items enum const $ref $defs $id allOf anyOf oneOf city minItems"
)


def schemas_of(values):
    return st.dictionaries(st.sampled_from(KEYWORDS.split()), values, max_size=3)


VALUES = st.recursive(
    st.sampled_from(
        [None, True, 0, 2, "", "#", "#/$defs/city", "city", "object", "array", "string"]
    ),
    lambda inner: st.lists(inner, max_size=2) | schemas_of(inner),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(schema=schemas_of(VALUES), name=st.sampled_from(FORMATS), strict=st.booleans())
def test_a_malformed_schema_gets_a_verdict_and_cannot_break_the_parser(schema, name, strict):
    for parameters in (schema, schema | {"properties": {"city": schema}}):
        spec = calling(name, [ToolSpec("f", parameters, strict)])
        for each in (spec, constrained("json", parameters)):
            assert verdict(json.dumps(each, default=vars)).keys() & {"grammar", "message"}
        [(_, arguments)] = parse(spec, TOOL_FORMATS[name].write("f", {"city": "Paris"}))[2]
        assert json.loads(arguments) == {"city": "Paris"}


def test_limits_of_size_and_nesting():
    nested = json.loads("[" * 64 + "]" * 64)
    check_size(nested, "field")
    check_size(["a" * 100] * 10_000, "field")
    with pytest.raises(RequestError, match="field is nested more than 64 levels"):
        check_size([nested], "field")
    for value in (["a" * (1 << 20)], [[0] * 10_000] * 10_000):
        with pytest.raises(RequestError, match="field is longer than 1048576 characters"):
            check_size(value, "field")


SPELLED = "see <filename> or<|im_end|>x"


@pytest.mark.parametrize(
    ("kind", "value", "text"),
    [
        ("choice", [SPELLED], SPELLED),
        ("json", {"const": SPELLED}, json.dumps(SPELLED)),
        ("grammar", f'%llguidance {{"no_forcing": false}}\nstart: "{SPELLED}"', SPELLED),
    ],
)
def test_a_control_tokens_spelling_stays_text(vocabulary, kind, value, text):
    matcher, tokens = vocabulary.matcher(constrained(kind, value)), []
    while not matcher.is_accepting():
        tokens.append(np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8))[0])
        assert matcher.consume_token(tokens[-1])
    assert vocabulary.plain.decode(tokens, skip_special_tokens=True) == text


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("strict", [False, True])
def test_look_ahead_and_huge_bounds_are_enforced(vocabulary, name, strict):
    properties = {
        "a": {"type": "string", "pattern": r"^(?!x)\bfoo"},
        "b": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        "c": {"type": "number", "minimum": 0, "maximum": 1.7976931348623157e308},
    }
    spec = calling(name, [ToolSpec("f", {"properties": properties}, strict)])
    good = {"a": "foo", "b": -5, "c": 1}
    for change in ({}, {"a": "xfoo"}, {"b": 2**63}, {"c": -1}):
        call = TOOL_FORMATS[name].write("f", good | change)
        assert vocabulary.accepts(spec, call) == (not change)


def test_a_constraint_is_checked_though_calls_are_required():
    with pytest.raises(RequestError, match="bogus"):
        checked_grammar(calling("hermes", constraint=Constraint("json", {"type": "bogus"}, "p")))
