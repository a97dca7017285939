"""Repeated items are left out of sets, however the text is split."""

import json
import random

import pytest
from pydantic import BaseModel, Field

from onward.structured.parts import Parts
from onward.structured.repeats import RepeatFilter
from tests.server.walks import RandomOutputs

SET = {"type": "array", "uniqueItems": True}


def tagged(kind, items):
    properties = {"kind": {"const": kind}, "v": items}
    return {"type": "object", "properties": properties, "required": ["kind", "v"]}


EITHER = {"anyOf": [tagged("set", SET), tagged("list", {"type": "array"})]}
TREE = {"type": "object", "properties": {"c": SET | {"items": {"$ref": "#"}}}}


@pytest.mark.parametrize(
    ("schema", "text", "kept"),
    [
        (SET, "[ ]", "[ ]"),
        (SET, r'["a,]\"", "b", "a,]\"", "\\", "\\"]', r'["a,]\"", "b", "\\"]'),
        (SET, '[1, 1.0, 1e0, true, "1", 1]', '[1, true, "1"]'),
        (SET, '[{"a": 1, "b": [2, 2]}, {"b":[2,2],"a":1}]', '[{"a": 1, "b": [2, 2]}]'),
        (SET | {"items": SET}, "[[1, 1], [1], [2]]", "[[1], [2]]"),
        (TREE, '{"c": [{"c": [{}, {}]}, {"c": [{}]}]}', '{"c": [{"c": [{}]}]}'),
        (EITHER, '{"kind": "set", "v": [1, 1]}', '{"kind": "set", "v": [1]}'),
        (EITHER, '{"kind": "list", "v": [1, 1]}', '{"kind": "list", "v": [1, 1]}'),
        (SET | {"minItems": 2}, "[1, 1, 2]", "[1, 2]"),
        (SET | {"minItems": 2}, "[1, 1]", None),
        (SET | {"prefixItems": [{}, {"type": "integer"}]}, '[1, 1, "a"]', None),
        ({"type": "object", "minProperties": 2}, '{"a": 1, "a": 2}', None),
    ],
)
def test_repeats_are_left_out_or_the_output_is_left_open(schema, text, kept):
    sets, rng, texts = RandomOutputs(schema).sets, random.Random(0), set()
    for count in (0, 2, 2, len(text)):
        repeats, cuts = RepeatFilter(sets), sorted(rng.sample(range(len(text)), count))
        pieces = [text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
        parts = [repeats.apply(Parts(content=piece), last=False) for piece in pieces]
        texts.add("".join(each.content for each in [*parts, repeats.apply(Parts(), last=True)]))
        assert repeats.is_truncated == (kept is None)
    [result] = texts
    if kept:
        assert result == kept
    else:
        with pytest.raises(json.JSONDecodeError):
            json.loads(result)


class Post(BaseModel):
    tags: set[str] = Field(max_length=4)


PROMPT = 'Copy this exactly: {"tags": ["cat", "dog", "cat", "dog"]}'
SCHEMA = Post.model_json_schema()


def test_a_set_has_no_repeats_in_content(server):
    def tags(schema):
        fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
        [choice] = server.chat(PROMPT, max_tokens=60, **fields).choices
        assert choice.finish_reason == "stop"
        return json.loads(choice.message.content)["tags"]

    as_list = SCHEMA["properties"]["tags"] | {"uniqueItems": False}
    assert tags(SCHEMA | {"properties": {"tags": as_list}}) == ["cat", "dog", "cat", "dog"]
    assert tags(SCHEMA) == ["cat", "dog"]


def test_a_set_has_no_repeats_in_a_text_completion(server):
    prompt = '{"tags": ["cat", "dog", "cat", "dog"]}\n' * 3
    reply = server.complete(prompt, max_tokens=60, extra={"guided_json": SCHEMA})
    assert json.loads(reply.choices[0].text) == {"tags": ["cat", "dog"]}


def test_a_set_has_no_repeats_in_a_streamed_call(server):
    function = {"name": "post", "parameters": SCHEMA}
    fields = {"tools": [{"type": "function", "function": function}], "tool_choice": "required"}
    chunks = server.chat(PROMPT, max_tokens=80, stream=True, parallel_tool_calls=False, **fields)
    calls = [call for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()]
    assert json.loads("".join(call.function.arguments for call in calls)) == {
        "tags": ["cat", "dog"]
    }
