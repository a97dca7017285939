"""Stop strings are sought around a call, and a cut call is known, wherever the text ends."""

import json

import pytest

from onward.generation.events import TextDelta
from onward.generation.generation import Choice, OutputOptions
from onward.inputs.prompt import Prompt
from onward.inputs.tokenizer import Tokenizer
from onward.structured.chat_format import OutputSpec, ToolUse
from onward.structured.formats import TOOL_FORMATS
from onward.structured.parser import OutputParser
from onward.structured.tool_format import ToolSpec
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.sampling import SamplerSettings
from tests.server.tool_specs import parse

USE = ToolUse([ToolSpec("f", {}, strict=False)], required=False, parallel=True)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(ModelFiles(str(tiny_model)), None)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_stop_strings_are_sought_only_outside_calls(tokenizer, name):
    call = TOOL_FORMATS[name].write("f", {"a": "x END y"})
    options = OutputOptions(OutputSpec(tool_use=USE, tool_format=name), stops=[" END", "\n", "<t!"])
    sampling = SamplerSettings(max_tokens=99, seed=0)
    for kept, arguments in (("Hi", []), (f"{call} so", [{"a": "x END y"}])):
        choice = Choice(0, Prompt([1]), sampling, options, tokenizer)
        for token in tokenizer.encode(f"{kept} END", add_special_tokens=False):
            choice.add(token, None)
        assert choice.finish_reason == "stop"
        text, *calls = choice.take().content
        assert text == TextDelta(parse(options.spec, kept)[1])
        assert [json.loads(delta.arguments) for delta in calls[1::2]] == arguments


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_is_truncated_until_its_body_ends(name):
    tool_format = TOOL_FORMATS[name]
    call, body = tool_format.write("f", {"a": 1}), tool_format.write_body("f", {"a": 1})
    for end in range(len(call) + 1):
        parser = OutputParser(OutputSpec(tool_use=USE, tool_format=name))
        parser.add(call[:end], last=True)
        assert parser.is_truncated == (parser.called and body not in call[:end])
