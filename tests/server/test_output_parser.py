"""Generated text is sorted into reasoning, content and calls, however it is split."""

import json
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from onward.structured.chat_format import Constraint, OutputSpec, ToolUse
from onward.structured.formats import TOOL_FORMATS
from onward.structured.parser import OutputParser
from tests.server.tool_specs import FUNCTIONS, parse

quick = settings(max_examples=150, derandomize=True, deadline=None)
FORMATS = ["hermes", "qwen3_xml", "llama3_json"]
LOOSE = [replace(function, strict=False) for function in FUNCTIONS]
PARIS, NOW = ("get_weather", {"city": "Paris"}), ("now", {})
HERMES = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Paris"}}\n</tool_call>'
XML = "<tool_call>\n<function=get_weather>\n<parameter=city>\nParis\n</parameter>\n</function>\n"
XML += "</tool_call>"
LLAMA = '{"name": "get_weather", "parameters": {"city": "Paris"}}'


def unopened(call):
    return call.removeprefix("<tool_call>\n")


def spec(name, thinking="never"):
    return OutputSpec(None, ToolUse(LOOSE, required=False, parallel=True), name, thinking)


def read(name, text):
    _, content, calls = whole = parse(spec(name), text)
    assert parse(spec(name), *text) == whole
    return content, [(function, json.loads(arguments)) for function, arguments in calls]


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("hermes", HERMES, "", [PARIS]),
        ("hermes", f"Let me see.\n\n{HERMES}\n{HERMES}\n", "Let me see.", [PARIS, PARIS]),
        ("hermes", f"Use <tool_call> so: {HERMES} Done", "Use <tool_call> so:  Done", [PARIS]),
        ("hermes", HERMES.removesuffix("</tool_call>"), "", [PARIS]),
        ("hermes", '<tool_call>{"name": "now"}</tool_call>', "", [NOW]),
        ("hermes", '<tool_call>{"arguments": {}, "name": "now"}</tool_call>', "", [NOW]),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>', "", [NOW]),
        ("qwen3_xml", f"Well.\n\n{XML}\n{XML}", "Well.", [PARIS, PARIS]),
        ("qwen3_xml", "<tool_call><function=now></tool_call>", "", [NOW]),
        ("qwen3_xml", f"Well.\n{unopened(XML)}\n{unopened(XML)}", "Well.", [PARIS, PARIS]),
        ("qwen3_xml", "<function=now>\n</function>", "", [NOW]),
        ("hermes", f"Well.\n{unopened(HERMES)}\n{HERMES}", "Well.", [PARIS, PARIS]),
        ("llama3_json", f" {LLAMA}; {LLAMA}", "", [PARIS, PARIS]),
        ("llama3_json", f"Well. <|python_tag|>{LLAMA}", "Well.", [PARIS]),
        ("llama3_json", '{"type": "function", ' + LLAMA[1:], "", [PARIS]),
    ],
)
def test_calls(name, text, content, calls):
    assert read(name, text) == (content, calls)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("hermes", " a < b <tool_"),
        ("hermes", HERMES.replace("get_weather", "unknown")),
        ("hermes", '<tool_call>{"name": "now", "arguments": 3}</tool_call> '),
        ("hermes", '<tool_call>{"name": ["now"]}</tool_call>'),
        ("hermes", '<tool_call> {"name": "no'),
        ("qwen3_xml", XML.replace("get_weather", "unknown")),
        ("qwen3_xml", HERMES),
        ("qwen3_xml", "Write <function=name> or <function="),
        ("hermes", unopened(HERMES).removesuffix("</tool_call>") + "is how it looks"),
        ("hermes", '[{"name": "now"}, {"name": "Ada"}]'),
        ("llama3_json", '{"name": "now", "age": 3}\n'),
        ("llama3_json", f"You could send {LLAMA}"),
    ],
)
def test_what_only_looks_like_a_call_stays_content(name, text):
    assert read(name, text) == (text, [])


def test_xml_values_take_the_type_of_their_schema():
    texts = {
        "first step": '{"next": {}}',
        "code": "12",
        "note": "None",
        "urgent": "True",
        "x": "NaN",
    }
    values = {"first step": {"next": {}}, "code": "12", "note": None, "urgent": True, "x": "NaN"}
    text = TOOL_FORMATS["qwen3_xml"].write("plan", texts)
    assert read("qwen3_xml", text) == ("", [("plan", values)])


@pytest.mark.parametrize("name", FORMATS)
def test_arguments_stream_before_they_end(name):
    text = TOOL_FORMATS[name].write(*PARIS)
    [piece] = OutputParser(spec(name)).add(text[: text.index("ris")]).calls
    assert (piece.index, piece.name, piece.arguments) == (0, "get_weather", '{"city": "Pa')


@pytest.mark.parametrize("name", FORMATS)
@quick
@given(city=st.lists(st.sampled_from([*'{}"\\\n é<', "</tool_call>", "<tool_call>"])).map("".join))
def test_what_is_written_is_read_back(name, city):
    call = ("get_weather", {"city": city, "days": 3})
    assert read(name, TOOL_FORMATS[name].write(*call)) == ("", [call])


@pytest.mark.parametrize("name", FORMATS)
@quick
@given(data=st.data(), thinking=st.sampled_from(["never", "may", "begun"]))
def test_any_split_gives_the_same_output(name, data, thinking):
    call = TOOL_FORMATS[name].write(*PARIS)
    fragments = st.sampled_from([call, unopened(call), "<think>", "</think>", *' \n;"{}a'])
    fragments |= st.builds(slice, st.none(), st.integers(0, len(call))).map(call.__getitem__)
    text = "".join(data.draw(st.lists(fragments, max_size=8)))
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    pieces = [text[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    output = spec(name, thinking)
    assert parse(output, *pieces) == parse(output, *text) == parse(output, text)


@pytest.mark.parametrize(
    ("thinking", "text", "reasoning", "content"),
    [
        ("may", "\n<think>\nA < B\n\nSo.\n</think>\n\n Yes\n", "A < B\n\nSo.", " Yes\n"),
        ("may", " Write <think>a</think>", "", " Write <think>a</think>"),
        ("may", "<think>Cut </thi", "Cut </thi", ""),
        ("begun", "Hm\n</think>\nYes </think>", "Hm", "Yes </think>"),
        ("begun", f"{HERMES} or not</think>No", f"{HERMES} or not", "No"),
        ("never", "<think>a</think>b", "", "<think>a</think>b"),
    ],
)
def test_reasoning(thinking, text, reasoning, content):
    assert parse(spec("hermes", thinking), *text) == (reasoning, content, [])


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("hermes", HERMES),
        ("hermes", unopened(HERMES)),
        ("qwen3_xml", XML),
        ("qwen3_xml", unopened(XML)),
        ("llama3_json", f"<|python_tag|>{LLAMA}"),
    ],
)
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "count"),
    [
        ("Hm.\n\nCALL", "Hm.", "", 1),
        ("Hm.\nCALL\nCALL\n", "Hm.", "", 2),
        ("CALL\n</think>\n\n", "", "", 1),
        ("Hm.\nCALL\n</think>\n\nOne moment.", "Hm.", "One moment.", 1),
        ("Hm.\nCALL\n</think>\n\nCALL", "Hm.", "", 1),
        ("Maybe CALL or not.</think>No.", "Maybe CALL or not.", "No.", 0),
        ("Maybe CALL, yes.</think>CALL", "Maybe CALL, yes.", "", 1),
        ("Maybe CALL, yes.\nCALL", "Maybe CALL, yes.", "", 1),
        ("So CALL it is.</think>\n", "So CALL it is.", "", 1),
        ("Maybe CALL, or", "Maybe CALL, or", "", 0),
        ("Like HALF</think>No.", "Like HALF", "No.", 0),
        ("Like HALF", "Like HALF", "", 0),
    ],
)
def test_calls_that_end_the_reasoning_are_made(name, call, text, reasoning, content, count):
    def fill(text):
        return text.replace("CALL", call).replace("HALF", call[: call.index("ris")])

    calls = [("get_weather", '{"city": "Paris"}')] * count
    for pieces in ([fill(text)], fill(text)):
        assert parse(spec(name, "begun"), *pieces) == (fill(reasoning), content, calls)


@pytest.mark.parametrize(("name", "call"), [("hermes", HERMES), ("qwen3_xml", XML)])
def test_constrained_content_may_quote_a_call(name, call):
    constrained = replace(spec(name), constraint=Constraint("regex", "(?s).*", "field"))
    assert parse(constrained, *f"Say {call}") == ("", f"Say {call}", [])
    assert parse(constrained, *call)[1:] == ("", [("get_weather", '{"city": "Paris"}')])
