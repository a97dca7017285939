"""Tools and reasoning, through the official client."""

import json
import shutil
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.launch import Server


class GetWeather(BaseModel):
    """The weather in a city."""

    city: Literal["Lima", "Paris"]
    unit: Literal["celsius", "fahrenheit"]


WEATHER = openai.pydantic_function_tool(GetWeather)
TIME = {"type": "function", "function": {"name": "get_time", "description": "The time now."}}
NAMED = {"type": "function", "function": {"name": "GetWeather"}}
QUESTION = [{"role": "user", "content": "What is the weather in Paris, in celsius?"}]


def calls_of(choice):
    return [(call.function.name, call.function.arguments) for call in choice.message.tool_calls]


def test_a_streamed_call_to_the_named_function(server):
    request = {"tools": [TIME, WEATHER], "tool_choice": NAMED, "max_tokens": 100}
    [whole] = server.chat(QUESTION, **request).choices
    [(name, arguments)] = calls_of(whole)
    assert (name, whole.message.content, whole.finish_reason) == ("GetWeather", None, "tool_calls")
    assert json.loads(arguments) == {"city": "Paris", "unit": "celsius"}
    _, *chunks, last = [c.choices[0] for c in server.chat(QUESTION, stream=True, **request)]
    first, *rest = [chunk.delta.tool_calls[0] for chunk in chunks]
    rest += last.delta.tool_calls or []  # A step with drafts can bring the last piece and the end.
    assert (first.index, first.type, first.function.name) == (0, "function", name)
    assert first.id not in (None, whole.message.tool_calls[0].id)
    assert {(call.index, call.id, call.function.name) for call in rest} == {(0, None, None)}
    assert "".join(call.function.arguments for call in [first, *rest]) == arguments
    assert last.finish_reason == "tool_calls"


def test_the_clients_helpers_parse_calls_and_their_messages_come_back(server):
    completions = server.client.chat.completions
    request = {"model": server.model, "messages": QUESTION, "tools": [WEATHER], "n": 2}
    request |= {"tool_choice": "required", "parallel_tool_calls": False, "seed": 1}
    whole = completions.parse(**request).choices
    with completions.stream(**request) as stream:
        streamed = stream.get_final_completion().choices
    assert list(map(calls_of, whole)) == list(map(calls_of, streamed))
    for message in (whole[1].message, streamed[1].message):
        [call] = message.tool_calls
        assert isinstance(call.function.parsed_arguments, GetWeather)
        result = {"role": "tool", "tool_call_id": call.id, "content": "It is 17 degrees."}
        history = [*QUESTION, message, result]
        reply = server.chat(history, tools=[WEATHER], tool_choice="none", max_tokens=40)
        assert "17" in reply.choices[0].message.content


def test_required_ends_by_itself(server):
    reply = server.chat(QUESTION, tools=[TIME, WEATHER], tool_choice="required", max_tokens=200)
    assert reply.choices[0].finish_reason == "tool_calls"
    assert {name for name, _ in calls_of(reply.choices[0])} <= {"get_time", "GetWeather"}


def test_the_model_is_told_of_tools_unless_it_must_not_call(server):
    def prompt(**fields):
        reply = server.chat("Hi", max_tokens=2, extra={"return_token_ids": True}, **fields)
        assert reply.choices[0].message.content
        assert not reply.choices[0].message.tool_calls
        return server.http.post("/detokenize", json={"tokens": reply.prompt_token_ids}).text

    assert "The time now." in prompt(tools=[TIME])
    assert prompt(tools=[TIME], tool_choice="none") == prompt()


def function(**fields):
    return {"type": "function", "function": {"name": "f"} | fields}


@pytest.mark.parametrize(
    ("param", "cause", "fields"),
    [
        ("tool_choice", "no tools", {"tool_choice": "required"}),
        ("tool_choice", "GetWeather", {"tools": [TIME], "tool_choice": NAMED}),
        ("tool_choice", "required", {"tools": [TIME], "tool_choice": "any"}),
        ("tools", "same name", {"tools": [TIME, TIME]}),
        ("tools", "512", {"tools": [TIME] * 513}),
        ("tools", "longer than", {"tools": [function(description="a" * (1 << 20))]}),
        ("tools", "name", {"tools": [function(name='a"b')]}),
        ("tools", "object", {"tools": [function(parameters={"type": "array"})]}),
        ("tools", "function f", {"tools": [function(strict=True, parameters={"not": {}})]}),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_refusals(server, param, cause, fields):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat("Hi", extra=fields)
    assert refusal.value.param == param


MARKERS = {"<repo_name>": "</think>", "<reponame>": "<tool_call>", "<file_sep>": "</tool_call>"}
THINKING = "{{ tools }}{% for m in messages %}{{ m.reasoning_content }}{{ m.content }}{% endfor %}"


@pytest.mark.slow
def test_a_model_thinks_and_then_calls_with_special_tokens(tiny_model, tmp_path):
    """The weights are random: biases make it write the markers, which are tokens 3 to 5."""
    folder = shutil.copytree(tiny_model, tmp_path / "thinker")
    for path in folder.glob("tokenizer*.json"):
        for old, new in MARKERS.items():
            path.write_text(path.read_text().replace(old, new))
    flags = ["--chat-template", THINKING + "<think>\n", "--tool-call-parser", "qwen3_xml"]
    request = {"tools": [WEATHER], "tool_choice": NAMED, "temperature": 1, "seed": 1}
    request |= {"logit_bias": {3: 8, 4: 100, 5: 100}, "extra": {"return_token_ids": True}}
    with Server(folder, *flags) as server:
        [choice] = server.chat(QUESTION, **request).choices
        deltas = [chunk.choices[0].delta for chunk in server.chat(QUESTION, stream=True, **request)]
        history = {"messages": [*QUESTION, choice.message.to_dict()]}
        tokens = server.http.post("/tokenize", json=history).json()["tokens"]
        prompt = server.http.post("/detokenize", json={"tokens": tokens}).json()["prompt"]
    assert [token for token in choice.token_ids if token < 6] == [3, 4, 5, 2]
    assert choice.message.reasoning
    assert choice.message.reasoning == "".join(getattr(delta, "reasoning", "") for delta in deltas)
    assert (choice.message.content, choice.finish_reason) == (None, "tool_calls")
    GetWeather.model_validate_json(calls_of(choice)[0][1])
    assert f"{choice.message.reasoning}<tool_call>\n<function=GetWeather>" in prompt


def test_stops_spare_a_call_or_show_that_they_cut_it(server, reference_tokenizer):
    request = {"tools": [WEATHER], "tool_choice": NAMED, "max_tokens": 100}
    [spared] = server.chat(QUESTION, stop=["\n", "city"], **request).choices
    assert spared.finish_reason == "tool_calls"
    GetWeather.model_validate_json(calls_of(spared)[0][1])
    stop_tokens = {"stop_token_ids": reference_tokenizer.encode("city")}
    assert server.chat(QUESTION, extra=stop_tokens, **request).choices[0].finish_reason == "length"
