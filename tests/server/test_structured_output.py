"""Constrained answers from a real model, through the official client."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from tests.checkpoints import SMOL_360M
from tests.doc_examples import examples, run_example

QUESTION = [{"role": "user", "content": "Describe the capital of France in JSON."}]
CITY = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 20},
        "sights": {"type": "array", "items": {"enum": ["tower", "river"]}, "maxItems": 3},
        "big": {"type": "boolean"},
    },
    "required": ["name", "sights", "big"],
}
AS_CITY = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY}}


class Capital(BaseModel):
    name: str
    continent: Literal["Asia", "Europe"]


def test_a_model_that_favours_whitespace_still_closes_its_json(server, reference_tokenizer):
    blanks = {reference_tokenizer.encode(blank)[0]: 100 for blank in (" ", "\n", "\t", " " * 4)}
    reply = server.chat(QUESTION, response_format=AS_CITY, logit_bias=blanks, max_tokens=600)
    assert reply.choices[0].finish_reason == "stop"
    jsonschema.validate(json.loads(reply.choices[0].message.content), CITY)


def test_json_object(server):
    question = "What is the capital of France? Answer in JSON."
    [choice] = server.chat(
        question, response_format={"type": "json_object"}, max_tokens=200
    ).choices
    assert choice.finish_reason == "stop"
    assert isinstance(json.loads(choice.message.content), dict)


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}-[a-f]{2}"}}, r"\d{3}-[a-f]{2}"),
        ({"structured_outputs": {"choice": [" 東京", "😀"]}}, " 東京|😀"),
        ({"structured_outputs": {"grammar": 'root ::= "x" [0-9]'}}, r"x\d"),
        ({"structured_outputs": {"json": '{"enum": [7, 8]}'}}, r"\s*[78]"),
        ({"guided_json": {"type": "boolean"}}, r"\s*(true|false)"),
        ({"guided_regex": "(ab){2}"}, "abab"),
        ({"guided_choice": ["yes", "no"]}, "yes|no"),
        ({"guided_grammar": 'start: "a" | "b"'}, "a|b"),
        ({"grammar": 'root ::= "c"'}, "c"),
        ({"json_schema": {"const": "d"}}, r'\s*"d"'),
    ],
    ids=str,
)
def test_each_field_binds_each_choice(server, fields, pattern):
    reply = server.complete(["A", "B"], n=2, temperature=1, seed=1, max_tokens=30, extra=fields)
    assert len(reply.choices) == 4
    for choice in reply.choices:
        assert re.fullmatch(pattern, choice.text), choice
        assert choice.finish_reason == "stop"


def test_the_clients_helpers_parse_and_their_messages_come_back(server):
    completions = server.client.chat.completions
    request = {"model": server.model, "response_format": Capital, "temperature": 0}
    whole = completions.parse(messages=QUESTION, **request).choices[0].message
    with completions.stream(messages=QUESTION, **request) as stream:
        streamed = stream.get_final_completion().choices[0].message
    assert whole.parsed == streamed.parsed == Capital(name="Paris", continent="Europe")
    history = [*QUESTION, whole, *QUESTION, streamed, *QUESTION]
    assert server.chat(history, max_tokens=1).choices[0].finish_reason


def test_answers_depend_on_neither_flags_nor_load(server, tight_server):
    def ask(where, temperature):
        options = {"temperature": temperature, "seed": 5, "max_tokens": 32, "logprobs": True}
        return where.chat(QUESTION, response_format=AS_CITY, **options).choices

    temperatures = [0, 1.2]
    alone = [ask(tight_server, temperature) for temperature in temperatures]
    for _ in range(2):  # The second time from the prefix cache.
        assert [ask(server, temperature) for temperature in temperatures] == alone
    for where in (server, tight_server):
        with ThreadPoolExecutor(5) as threads:
            free = threads.submit(where.complete, "Once upon a time", max_tokens=24)
            assert list(threads.map(ask, [where] * 4, temperatures * 2)) == alone * 2
            assert free.result().choices[0].text


@pytest.mark.parametrize(
    ("param", "cause", "fields"),
    [
        ("guided_regex", "unclosed group", {"guided_regex": "("}),
        ("guided_regex", "longer than", {"guided_regex": "a" * (1 << 20)}),
        ("guided_choice", "at least 1", {"guided_choice": []}),
        ("guided_json", "EOF", {"guided_json": "{"}),
        ("guided_json", "pattern at #", {"guided_json": {"type": "string", "pattern": r"(a)\1"}}),
        ("guided_json", "nested", {"guided_json": json.loads('{"items":' * 70 + "{}" + "}" * 70)}),
        ("response_format", "json_schema", {"response_format": {"type": "json_schema"}}),
        ("guided_regex", "one constraint", {"response_format": AS_CITY, "guided_regex": "a"}),
        ("ignore_eos", "grammar", {"guided_regex": "a", "ignore_eos": True}),
        ("min_tokens", "grammar", {"guided_regex": "a", "min_tokens": 2}),
        ("use_beam_search", "grammar", {"guided_regex": "a", "use_beam_search": True}),
    ],
    ids=lambda value: f"{value!s:.20}",
)
def test_refusals_come_before_the_stream(server, param, cause, fields):
    with pytest.raises(openai.BadRequestError, match=cause) as refusal:
        server.chat("Hi", stream=True, extra=fields)
    assert refusal.value.param == param


@pytest.mark.parametrize("language", ["python", "bash"])
def test_the_examples_in_the_docs(server, language):
    here = {"http://127.0.0.1:8000": server.url, SMOL_360M: server.model}
    outputs = [
        run_example(c, language, here)
        for c in examples("docs/guides/structured-output.md", language)
    ]
    assert outputs
    assert all("Paris" in output for output in outputs), outputs
