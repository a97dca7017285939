"""Which fields of a request are taken, ignored or refused, with no model."""

import logging
import re
from copy import deepcopy
from typing import get_args, get_type_hints

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openai import types
from openai.types import chat, image_edit_params, image_generate_params

from onward import RequestError
from onward.endpoints.chat import ChatRequest
from onward.endpoints.completions import CompletionRequest
from onward.endpoints.embeddings import EmbeddingRequest
from onward.endpoints.images import EditRequest, ImageRequest
from onward.endpoints.logits import LogitsRequest
from onward.endpoints.recommendations import RecommendationRequest
from onward.endpoints.rerank import RerankRequest
from onward.endpoints.schema import MAX_LOGGED, MAX_UNKNOWN, validate
from onward.endpoints.tokenize import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest

USER = {"role": "user", "content": "Hi"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "abc"]
LEAST = {
    ChatRequest: {"messages": [USER]},
    CompletionRequest: {"prompt": "Hi"},
    LogitsRequest: {"prompt": "Hi"},
    RecommendationRequest: {"prompt": "Hi"},
    EmbeddingRequest: {"input": "Hi"},
    RerankRequest: {"query": "Hi", "documents": [{"text": "Hi"}]},
    ImageRequest: {"prompt": "Hi"},
    EditRequest: {"prompt": "Hi", "image": b""},
    TokenizeTextRequest: {"prompt": "Hi"},
    TokenizeChatRequest: {"messages": [USER]},
    DetokenizeRequest: {"tokens": [5]},
}
PARTS = [{"type": "text", "text": "Hi"}, {"type": "image_url", "image_url": {"url": "data:,"}}]
PARTS += [{"type": "image_url", "image_url": {"url": "data:,", "detail": "original"}}]
CALL = {"id": "1", "type": "function", "function": {"name": "a", "arguments": "{}"}}
NESTED = {
    "messages": [USER | {"content": PARTS}, {"role": "assistant", "tool_calls": [CALL]}],
    "tools": TOOLS,
    "tool_choice": {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": TOOLS}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a"}},
    "stream_options": {"include_usage": True},
    "structured_outputs": {},
}


def read(kind, **fields):
    return validate(kind, LEAST[kind] | fields)


def refusal(kind, fields):
    with pytest.raises(RequestError) as caught:
        validate(kind, LEAST[kind] | fields)
    return caught.value


def in_every_object(value, extra):
    if isinstance(value, dict):
        return {name: in_every_object(inner, extra) for name, inner in value.items()} | extra
    return [in_every_object(item, extra) for item in value] if isinstance(value, list) else value


@pytest.fixture
def log(monkeypatch):
    """The lines of a log that has yet to name any field."""
    lines, logger = [], logging.Logger("test")
    logger.addHandler(handler := logging.Handler())
    handler.emit = lambda record: lines.append(record.getMessage())
    monkeypatch.setattr("onward.endpoints.schema._logged", set())
    monkeypatch.setattr("onward.endpoints.schema._log", logger)
    return lines


@pytest.mark.parametrize(("kind", "fields"), [*LEAST.items(), (ChatRequest, NESTED)])
def test_unknown_fields_change_nothing_at_any_depth(kind, fields, log):
    extra = {"chat_id": "a", "keep_alive": "5m", "reasoning_details": [{"type": "text"}]}
    expected = validate(kind, fields).model_dump(exclude_unset=True)
    assert log == []
    assert validate(kind, in_every_object(fields, extra)).model_dump(exclude_unset=True) == expected
    assert log == [f'ignoring the unknown field "{name}"' for name in extra]


def test_fields_that_clients_send_are_not_taken_for_misspellings():
    fields = ["id", "session_id", "tool_ids", "tool_servers", "files", "features", "variables"]
    fields += ["background_tasks", "model_item", "filter_ids", "params", "parent_id", "provider"]
    fields += ["models", "mode", "route", "transforms", "usage", "num_ctx", "num_keep", "speed"]
    fields += [
        "max_retries",
        "timeout_ms",
        "stream_response",
        "stream_interval",
        "model_id",
        "tags",
    ]
    fields += ["mirostat_tau", "dry_base", "guided_decoding_backend", "extra_headers", "trace"]
    in_message = ["id", "type", "model", "timestamp", "context", "tool_name", "thinking", "parts"]
    in_message += ["status", "phase", "thinking_blocks", "createdAt", "_id", "$type", "__typename"]
    message = USER | dict.fromkeys(in_message, "a") | {"images": [], "audio": None}
    body = read(ChatRequest, messages=[message], **dict.fromkeys(fields, 1), options={"num_ctx": 9})
    assert body.model_dump() == read(ChatRequest).model_dump()


@pytest.mark.parametrize(
    ("kind", "name", "meant"),
    [
        (ChatRequest, "temprature", "temperature"),
        (ChatRequest, "maxTokens", "max_tokens"),
        (ChatRequest, "Max-Tokens", "max_tokens"),
        (ChatRequest, "topK", "top_k"),
        (ChatRequest, "N", "n"),
        (ChatRequest, "stpo", "stop"),
        (ChatRequest, "repitition_penality", "repetition_penalty"),
        (ChatRequest, "max_new_tokens", "max_tokens"),
        (ChatRequest, "temp", "temperature"),
        (CompletionRequest, "stop_sequences", "stop"),
        (EmbeddingRequest, "dimension", "dimensions"),
        (RerankRequest, "top_k", "top_n"),
        (ImageRequest, "num_inference_steps", "steps"),
    ],
)
def test_a_near_miss_is_refused_with_the_right_name(kind, name, meant):
    error = refusal(kind, {name: 1})
    assert (error.param, str(error).removesuffix("?").split()[-1]) == (name, meant)


def test_a_value_may_be_repeated_under_other_names():
    ours = {"max_tokens": 9, "stop": ["a"], "top_k": 3}
    theirs = {"max_new_tokens": 9, "stopSequences": ["a"], "topK": 3, "options": {"top_k": 3}}
    assert (
        read(ChatRequest, **ours, **theirs).model_dump() == read(ChatRequest, **ours).model_dump()
    )
    others = {"max_tokens": 8, "stop": ["b"], "top_k": 2}
    for name, value in theirs.items():
        assert refusal(ChatRequest, others | {name: value}).param == name


@settings(max_examples=300, derandomize=True, deadline=None)
@given(kind=st.sampled_from(list(LEAST)), data=st.data())
def test_any_one_typing_error_is_refused(kind, data):
    field = data.draw(st.sampled_from([name for name in kind.model_fields if len(name) > 5]))
    at = data.draw(st.integers(0, len(field) - 2))
    start, first, second, end = field[:at], field[at], field[at + 1], field[at + 2 :]
    middle = data.draw(st.sampled_from([second, "z" + second, second + first, first * 2 + second]))
    if (name := start + middle + end) not in kind.model_fields:
        assert refusal(kind, {name: "a"}).param == name


@pytest.mark.parametrize(
    ("fields", "name"),
    [
        ({"messages": [USER | {"toolCallId": "a"}]}, "toolCallId"),
        ({"messages": [USER | {"images": ["a"]}]}, "images"),
        ({"messages": [{"role": "assistant", "function_call": {"name": "a"}}]}, "function_call"),
        ({"messages": [{"role": "assistant", "contnet": "a"}]}, "contnet"),
        ({"tools": [TOOLS[0] | {"function": {"name": "a", "input_schema": {}}}]}, "input_schema"),
        ({"tools": [TOOLS[0] | {"strict": True}]}, "strict"),
        ({"response_format": {"type": "json_object", "schema": {}}}, "schema"),
        ({"response_format": {"type": "json_schema", "json_schema": {"enum": [1]}}}, "enum"),
        ({"structured_outputs": {"choices": ["a"]}}, "choices"),
        ({"stream_options": {"includeUsage": True}}, "includeUsage"),
        ({"options": {"temperature": 0}}, "options"),
        ({"extra_body": {"num_predict": 1}}, "extra_body"),
        ({"reasoning": {"max_tokens": 9}}, "max_tokens"),
        ({"messages": [USER | {"Images": []}, USER | {"Images": ["a"]}]}, "Images"),
        ({"badWords": ["a"]}, "badWords"),
        ({"tools": TOOLS, "allowed_tools": ["a"]}, "allowed_tools"),
        *[({name: 3}, name) for name in ("top_a", "lora_path", "format", "regex", "documents")],
    ],
)
def test_what_would_change_the_answer_is_refused(fields, name):
    assert refusal(ChatRequest, fields).param == name


@pytest.mark.parametrize(
    ("kind", "theirs"),
    [
        (ChatRequest, chat.completion_create_params.CompletionCreateParamsBase),
        (CompletionRequest, types.completion_create_params.CompletionCreateParamsBase),
        (EmbeddingRequest, types.EmbeddingCreateParams),
        (ImageRequest, image_generate_params.ImageGenerateParamsBase),
        (EditRequest, image_edit_params.ImageEditParamsBase),
    ],
)
def test_no_field_of_openai_is_unknown(kind, theirs, log):
    for name in get_type_hints(theirs).keys() - kind.model_fields.keys():
        try:
            read(kind, **{name: "a"})
        except RequestError as error:
            assert "did you mean" not in str(error)  # noqa: PT017
    assert log == []


def test_the_log_is_bounded_and_holds_names_as_text(log):
    refusal(ChatRequest, {"refused": 1, "n": 0})
    for _ in range(2):
        read(ChatRequest, **{"a\n\x1b\u202e%s": "secret", "b" * 100_000: 1})
    assert [line.split()[-1] for line in log] == [r'"a\n\u001b\u202e%s"', f'"{"b" * 100}"']
    for prefix in "xy":
        read(ChatRequest, **{f"{prefix}{index}": 1 for index in range(MAX_UNKNOWN)})
    assert len(log) == MAX_LOGGED
    assert "no more" in log[-1]
    too_many = {f"x{index}": 1 for index in range(MAX_UNKNOWN + 1)}
    assert "unknown fields" in str(refusal(ChatRequest, too_many))
    assert read(ChatRequest, messages=[USER | {"id": "a"}] * (MAX_UNKNOWN + 1))


def test_whole_numbers_are_integers_everywhere():
    lists = {"prompt", "input", "tokens", "stop_token_ids", "allowed_token_ids", "exclude"}
    shapes = dict.fromkeys(lists, lambda n: [n, 2]) | {"picks": lambda n: [[2, n]]}
    checked = set()
    for kind in LEAST.keys() - {EditRequest}:  # A form has only text.
        for name, field in kind.model_fields.items():
            if not re.search(r"\bint\b", str(field.annotation)):
                continue
            shape = shapes.get(name, lambda number: number)
            whole, exact = (getattr(read(kind, **{name: shape(n)}), name) for n in (3.0, 3))
            assert repr(whole) == repr(exact)
            assert [refusal(kind, {name: shape(n)}).param for n in (3.5, True)] == [name] * 2
            checked.add(name)
    assert checked > {*shapes, "n", "seed", "max_tokens", "top_logprobs", "dimensions", "steps"}
    assert repr(read(CompletionRequest, prompt=[[1.0], "a"]).prompt) == "[[1], 'a']"
    assert refusal(CompletionRequest, {"prompt": [1e308]}).param == "prompt"


def test_numbers_in_free_form_json_keep_their_spelling():
    fields = {"chat_template_kwargs": {"a": 3.0}, "guided_json": {"enum": [3.0]}}
    body = read(ChatRequest, **deepcopy(fields))
    assert repr([getattr(body, name) for name in fields]) == repr(list(fields.values()))


@pytest.mark.parametrize(
    ("fields", "effort"),
    [
        ({}, None),
        *[({"reasoning_effort": e}, e) for e in get_args(get_args(types.ReasoningEffort)[0])],
        ({"reasoning": {"effort": "low", "enabled": True}}, "low"),
        ({"reasoning": {"enabled": False}}, "none"),
        ({"thinking": {"type": "enabled"}}, "medium"),
        *[({name: False}, "none") for name in ("think", "thinking", "reasoning")],
        ({"enable_thinking": True, "reasoning_effort": "high"}, "high"),
    ],
)
def test_the_template_gets_the_effort(fields, effort):
    for kind in (ChatRequest, TokenizeChatRequest):
        assert read(kind, **fields).chat().reasoning_effort == effort


def test_thinking_cannot_be_both_on_and_off():
    with pytest.raises(RequestError, match="both on and off"):
        read(ChatRequest, reasoning_effort="high", think=False).chat()


def allowing(mode, tools):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}
    return read(ChatRequest, tools=TOOLS, tool_choice=choice)


@pytest.mark.parametrize("mode", ["auto", "required"])
def test_allowed_tools_are_the_only_ones_offered(mode):
    body, plain = allowing(mode, TOOLS[:0:-1]), read(ChatRequest, tools=TOOLS[1:], tool_choice=mode)
    assert (body.chat(), body.tool_use()) == (plain.chat(), plain.tool_use())
    with pytest.raises(RequestError, match="names d, which is not in tools"):
        allowing(mode, [{"type": "function", "function": {"name": "d"}}]).tool_use()


def test_a_choice_may_be_flat():
    flat = {"type": "function", "name": "b"}
    allowed = {"type": "allowed_tools", "mode": "required", "tools": [flat]}
    nested = read(ChatRequest, tool_choice=TOOLS[1]), allowing("required", TOOLS[1:2])
    for choice, expected in zip((flat, allowed), nested, strict=True):
        assert read(ChatRequest, tool_choice=choice).tool_choice == expected.tool_choice


def test_no_allowed_tool():
    assert allowing("auto", []).tool_use() is None
    with pytest.raises(RequestError, match="no tools"):
        allowing("required", []).tool_use()
