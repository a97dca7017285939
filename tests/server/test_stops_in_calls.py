"""Stop strings are sought around a call, and a cut call is known, wherever the text ends."""

import pytest

from onward.generation.choice import Choice
from onward.generation.generation import Generation, TextOptions
from onward.inputs.prompt import Prompt
from onward.inputs.tokenizer import Tokenizer
from onward.structured.chat_format import OutputSpec, ToolUse
from onward.structured.formats import TOOL_FORMATS
from onward.structured.parser import OutputParser
from onward.structured.tool_format import ToolSpec
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.sampling import SamplerSettings

USE = ToolUse([ToolSpec("f", {}, strict=False)], required=False, parallel=True)


@pytest.fixture(scope="module")
def tokenizer(tiny_model):
    return Tokenizer(ModelFiles(str(tiny_model)), None)


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_stop_strings_are_sought_only_outside_calls(tokenizer, name):
    call = TOOL_FORMATS[name].write("f", {"a": "x END y"})
    options = TextOptions([" END", "\n", "<t!"], calls=OutputSpec(tool_use=USE, tool_format=name))
    generation = Generation(Prompt([1]), SamplerSettings(max_tokens=99, seed=0), None, options)
    for kept in ("Hi", f"{call} so"):
        choice = Choice(0, generation, tokenizer)
        for token in tokenizer.encode(f"{kept} END", add_special_tokens=False):
            choice.add(token, None)
        assert (choice.take().text, choice.finish_reason) == (kept, "stop")


@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_a_call_is_cut_until_its_body_ends(name):
    tool_format = TOOL_FORMATS[name]
    call, body = tool_format.write("f", {"a": 1}), tool_format.write_body("f", {"a": 1})
    for end in range(len(call) + 1):
        parser = OutputParser(OutputSpec(tool_use=USE, tool_format=name))
        parser.add(call[:end], last=True)
        assert parser.is_cut == (parser.called and body not in call[:end])
