"""A schema's patterns mean what they do to Python's and JavaScript's engines."""

import itertools
import json
import random
import re

import pytest

from onward.errors import RequestError
from onward.structured.chat_format import OutputSpec, ToolUse
from onward.structured.grammar.checker import verdict
from onward.structured.json_schema import strings
from onward.structured.json_schema.regexes import parse
from onward.structured.tool_format import ToolSpec
from tests.server.walks import RandomOutputs

EMAIL = (
    r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[a-z]{2,}$"
)
CASES = [
    (EMAIL, ["a.b@c.de"], [".a@c.de", "a..b@c.de", "a@c"]),
    (r"^(?=.*[a-z])(?=.*[A-Z])(?=.*\d).{8,64}$", ["1abcdefG"], ["1abcdefg", "1aG"]),
    (r"^(?=.{1,253}\.?$)[a-z]+(\.[a-z]+)*$", ["a.b"], ["a" * 254]),
    (r"^P(?:\d+W|(?=\d|T\d)(\d+D)?(T(?=\d)(\d+H)?)?)$", ["P1W", "P1DT2H"], ["P", "P1DT"]),
    (r"^((?!ab).)*$", ["", "ba"], ["cab"]),
    (r"\bfoo\b", ["a foo."], ["afoo", "foo_"]),
    (r"^[a-z-]+(?<!-)$", ["a-b"], ["a-"]),
    (r"^$|^a$|b", ["", "a", "cbc"], ["ac"]),
    (r"^[\w-.]+\/{x}[[&&]$", ["a-./{x}[", "a/{x}&"], ["é/{x}["]),
    (r"^\p{L}[^]\u00e9\uD83D\uDE00$", ["ж\né😀"], ["1\né😀"]),
    (r"(?i)\Aab\z", ["Ab"], ["Abc"]),
    (r"^[^\U0001F600-\U0001F64F]$", ["U", "0"], ["😀"]),
    (r"^[\u{1F600}-\u{10FFFF}]$", ["😀"], ["u"]),
    (r"^[^\000-\037]$", ["0"], ["\n"]),
    (r"^[^]]+$", ["a["], ["a]"]),
    (r"^[^][]+$", ["a"], ["[", "]"]),
    (r"^[^][a-z]$", ["]a"], ["A"]),
    (r"^a{,2}$", ["", "aa"], ["aaa", "a{,2}"]),
    ("(?x) ^ a + # letters\n [ ] \\# $", ["aa #"], ["a#"]),
]


@pytest.mark.parametrize(("pattern", "good", "bad"), CASES)
def test_patterns_that_llguidance_cannot_read(pattern, good, bad):
    outputs = RandomOutputs({"type": "string", "pattern": pattern})
    assert [text for text in good + bad if text in outputs] == good


def test_tools_share_the_work_on_a_pattern(monkeypatch):
    parsed = []
    monkeypatch.setattr(strings, "parse", lambda source: parsed.append(source) or parse(source))
    schema = {"type": "object", "properties": {"to": {"type": "string", "pattern": EMAIL}}}
    tools = ToolUse([ToolSpec(f"f{n}", schema, True) for n in range(20)], True, True)
    for _ in range(2):
        assert "grammar" in verdict(json.dumps(OutputSpec(tool_use=tools), default=vars))
    assert parsed == [EMAIL] * 2


def random_pattern(rng, depth):
    def piece():
        if not depth or rng.random() < 0.5:
            anchor = rng.choice(["^", "$", r"\b", "(?<!a)", "(?<=[ab])"])
            return (
                anchor if rng.random() < 0.2 else rng.choice(["a", "b", "-", ".", "[^a]", r"\w+"])
            )
        inner = "|".join(random_pattern(rng, depth - 1) for _ in range(rng.randint(1, 2)))
        group = rng.choice(["(%s)", "(%s)*", "(%s)+", "(%s)?", "(%s){2,3}", "(?=%s)", "(?!%s)"])
        return group % inner

    return "".join(piece() for _ in range(rng.randint(1, 3)))


def test_random_patterns_match_what_python_matches():
    texts = ["".join(each) for n in range(4) for each in itertools.product("ab-", repeat=n)]
    refused = []
    for seed in range(50):
        pattern = random_pattern(random.Random(seed), 2)
        expected = [text for text in texts if re.search(pattern, text)]
        try:
            outputs = RandomOutputs({"type": "string", "pattern": pattern})
        except RequestError:
            refused += [pattern] * bool(expected)
            continue
        assert [text for text in texts if text in outputs] == expected, pattern
    assert len(refused) < 3, refused


@pytest.mark.parametrize("pattern", [pattern for pattern, _, _ in CASES[:5]])
def test_random_outputs_match(pattern):
    texts = RandomOutputs({"type": "string", "pattern": pattern}).sample(15)
    assert texts
    for text in texts:
        assert re.search(pattern, json.loads(text), re.ASCII)
