"""A constraint on the content leaves a model as likely to call, or to answer, as it was."""

import json
import shutil

import numpy as np
import pytest
from pydantic import BaseModel

from onward.generation.generation import OutputOptions
from onward.generation.lookahead import MAX_LOOKAHEAD_TOKENS, LookaheadChoice, LookaheadGrammars
from onward.inputs.prompt import Prompt
from onward.inputs.tokenizer import Tokenizer
from onward.structured.chat_format import OutputSpec, ToolUse
from onward.structured.formats import TOOL_FORMATS
from onward.structured.tool_format import ToolSpec
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.requests import Submit
from onward_protocol.sampling import SamplerSettings
from tests.launch import Server
from tests.server.test_grammars import FORMATS, Vocabulary, calling

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": CITY}}]
CALL = {"id": "1", "function": {"name": "get_weather", "arguments": '{"city": "Paris"}'}}
QUESTION = [{"role": "user", "content": "What is the weather in Paris?"}]
HISTORY = [
    *QUESTION,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "18 degrees Celsius, sunny"},
]
YES_OR_NO = {"guided_choice": ["yes", "no"]}
SAMPLING = SamplerSettings(max_tokens=99, seed=0)


class Weather(BaseModel):
    celsius: int


FORMAT = {"type": "json_schema", "json_schema": {"schema": Weather.model_json_schema()}}


def calls_of(choice):
    calls = choice.message.tool_calls or ()
    return [(call.function.name, json.loads(call.function.arguments)) for call in calls]


@pytest.mark.slow
def test_a_real_model_calls_and_then_answers_in_the_format():
    request = {"tools": TOOLS, "n": 4, "temperature": 0.7, "seed": 1, "max_tokens": 40}
    with Server("ibm-granite/granite-4.0-350m", "--max-model-len", 512) as server:
        free = server.chat(QUESTION, **request).choices
        bound = server.chat(QUESTION, response_format=FORMAT, **request).choices
        answers = server.chat(HISTORY, response_format=FORMAT, **request).choices
    assert list(map(calls_of, bound)) == list(map(calls_of, free))
    assert calls_of(bound[0]) == [("get_weather", {"city": "Paris"})]
    for choice in answers:
        assert choice.finish_reason == "stop"
        assert Weather.model_validate_json(choice.message.content).celsius == 18


def test_what_was_only_looked_at_is_no_part_of_the_answer(server):
    """The bias makes prose that never ends, so the lookahead runs to one limit or the other."""
    request = {"tools": TOOLS, "logit_bias": {100: 100}, "logprobs": True}
    request["extra"] = YES_OR_NO | {"return_token_ids": True}
    for max_tokens in (5, MAX_LOOKAHEAD_TOKENS + 5):
        reply = server.chat(QUESTION, max_tokens=max_tokens, **request)
        [choice] = reply.choices
        assert (choice.message.content in ("yes", "no"), choice.finish_reason) == (True, "stop")
        assert len(choice.token_ids) == len(choice.logprobs.content)
        assert len(choice.token_ids) == reply.usage.completion_tokens
        chunks = server.chat(QUESTION, max_tokens=max_tokens, stream=True, **request)
        assert "".join(c.choices[0].delta.content or "" for c in chunks) == choice.message.content


@pytest.mark.slow
def test_reasoning_is_kept_and_is_what_it_would_be_with_no_constraint(tiny_model, tmp_path):
    """The weights are random: a bias makes it end its reasoning, with token 3."""
    folder = shutil.copytree(tiny_model, tmp_path / "thinker")
    for path in folder.glob("tokenizer*.json"):
        path.write_text(path.read_text().replace("<repo_name>", "</think>"))
    strict = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
    request = {"tools": strict, "temperature": 1, "seed": 1, "logit_bias": {3: 8}, "n": 2}
    with Server(folder, "--chat-template", "{{ messages[-1].content }}<think>\n") as server:
        free = server.chat(QUESTION, max_tokens=200, **request).choices
        bound = server.chat(QUESTION, max_tokens=200, extra=YES_OR_NO, **request).choices
        cut = server.chat(QUESTION, max_tokens=1, extra=YES_OR_NO, **request).choices
    for one, other in zip(free, bound, strict=True):
        assert one.message.reasoning == other.message.reasoning != ""
        assert (other.message.content in ("yes", "no"), other.finish_reason) == (True, "stop")
    assert [choice.finish_reason for choice in cut] == ["length"] * 2


def lookahead_choice(model, name):
    tokenizer = Tokenizer(ModelFiles(str(model)))
    use = ToolUse([ToolSpec("get_weather", CITY, strict=False)], required=False, parallel=True)
    grammars = LookaheadGrammars(b"free", b"calls", b"content")
    options = OutputOptions(OutputSpec(None, use, name))
    return LookaheadChoice(grammars, 0, Prompt([1]), SAMPLING, options, tokenizer), tokenizer


def next_grammar(choice):
    submit = Submit(np.array([1], np.int32), 0, SAMPLING, LogitsProcessors(1))
    return choice.adapt(submit).logits_processors.grammar.tobytes()


@pytest.mark.parametrize("name", FORMATS)
def test_a_call_that_follows_some_prose_is_made_without_it(tiny_model, name):
    (choice, tokenizer), tool_format = lookahead_choice(tiny_model, name), TOOL_FORMATS[name]
    assert next_grammar(choice) == b"free"
    call = tool_format.opener * tool_format.bare + tool_format.write("get_weather", {})
    for token in tokenizer.encode(f"Let me look.\n{call}", add_special_tokens=False):
        choice.add(token, None)
    assert (choice.restarts, choice.take().content) == (True, [])
    assert next_grammar(choice) == b"calls"


@pytest.mark.parametrize("name", FORMATS)
def test_reasoning_never_passes_for_free_text(name):
    """Or it could hold what the next grammar refuses, or end the answer with no content."""
    vocabulary, form = Vocabulary(), calling(name, required=False, thinking="may")
    for text in ("Hi", " <b>", "<thin", "", "<think>Hm</think>\n\nHi"):
        assert vocabulary.accepts(form, text)
    for text in ("<think>Hm", "\n<think>Hm</think>\n\nHi"):
        assert not vocabulary.accepts(form, text)


@pytest.mark.parametrize(
    ("name", "text", "calls"),
    [
        ("hermes", '<tool_call>\n{"arguments": {"city": "', True),
        ("qwen3_xml", "<tool_call>\n<function=get", True),
        ("hermes", '{"name": "', False),
        ("llama3_json", '{"name": "', False),
    ],
)
def test_a_call_that_has_opened_when_the_tokens_run_out_is_made(tiny_model, name, text, calls):
    choice, tokenizer = lookahead_choice(tiny_model, name)
    for token in tokenizer.encode(text, add_special_tokens=False):
        choice.add(token, None)
    choice.finish("length")
    assert next_grammar(choice) == (b"calls" if calls else b"content")
