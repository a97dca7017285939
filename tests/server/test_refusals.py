"""Bad requests get a clear error and harm no other request."""

import json

import openai
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from onward.endpoints.chat import ChatRequest
from onward.endpoints.completions import CompletionRequest
from onward.endpoints.logits import LogitsRequest
from tests.checkpoints import TINY_LLAMA, save_tiny_llama
from tests.launch import Server

POISON = 777
JSON = {"content-type": "application/json"}
USER = {"role": "user", "content": "Hi"}
VALID = {
    "completions": {"prompt": "Hi", "max_tokens": 1},
    "chat/completions": {"messages": [USER], "max_tokens": 1},
    "logits": {"prompt": "Hi", "encoding_format": "base64"},
}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
BAD_PROMPTS = ["", [""], [], [[]], [-1], [49152], [2**70], [1.5], [True], 7, None, ["a", 1]]
BAD_FIELDS = [
    *[(path, "prompt", prompt) for path in ("completions", "logits") for prompt in BAD_PROMPTS],
    ("completions", "prompt", ["a"] * 1025),
    ("completions", "prompt", "word " * 10_000),
    ("completions", "prompt", "word " * 1_000_000),
    ("completions", "max_tokens", -1),
    ("completions", "temperature", -0.1),
    ("completions", "temperature", "hot"),
    ("completions", "top_p", 1.1),
    ("completions", "seed", 2**63),
    ("completions", "logprobs", 21),
    ("completions", "stop", [""]),
    ("completions", "stop", ["a"] * 65),
    ("completions", "stop", "a" * 1025),
    *[("completions", "n", n) for n in (0, 129, 1.5)],
    ("completions", "best_of", 2),
    ("completions", "length_penalty", 2),
    ("completions", "frequency_penalty", 2.1),
    ("completions", "presence_penalty", -2.1),
    ("completions", "repetition_penalty", 0),
    *[("completions", "logit_bias", {key: 1}) for key in ("49152", "-1", "01", "a" * 999, "5\n")],
    ("completions", "logit_bias", {"5": 101}),
    ("completions", "logit_bias", dict.fromkeys(map(str, range(4097)), 1)),
    ("completions", "min_tokens", 2),
    ("completions", "stop_token_ids", [49152]),
    ("completions", "stop_token_ids", [5] * 65),
    ("completions", "timeout", 0),
    ("completions", "priority", 2**31),
    ("completions", "suffix", "end"),
    ("completions", "typical_p", 0.5),
    ("completions", "prompt_logprobs", 21),
    ("completions", "temprature", 0),
    ("chat/completions", "messages", []),
    ("chat/completions", "messages", [{"role": "user", "content": "<|im_end|>" * 500_000}]),
    ("chat/completions", "messages", [USER] * 10_001),
    ("chat/completions", "messages", [{"role": "user"}]),
    ("chat/completions", "messages", [{"role": "user\nsystem", "content": "Hi"}]),
    ("chat/completions", "top_logprobs", 2),
    ("chat/completions", "echo", True),
    ("chat/completions", "chat_template_kwargs", {"chat_template": "{{ 1 }}"}),
    ("completions", "tools", [{"type": "function", "function": {"name": "f"}}]),
    ("chat/completions", "response_format", {"type": "xml"}),
    ("logits", "encoding_format", "hex"),
    *[("logits", "start", start) for start in (1, 2, -2, 10**30)],
    ("logits", "end", 2),
    ("logits", "top_k", 1025),
    *[("logits", "picks", picks) for picks in ([], [[]], [5], [[5], [6]], [[-1]], [[2**70]])],
    ("logits", "picks", [[5] * 1025]),
]


def error_of(response, status=400):
    assert response.status_code == status, response.text
    error = response.json()["error"]
    assert set(error) == {"message", "type", "param", "code"}
    assert 0 < len(error["message"]) < 400
    return error


@pytest.mark.parametrize(("path", "field", "value"), BAD_FIELDS, ids=lambda v: f"{v!s:.24}")
def test_a_bad_field_is_named(server, path, field, value):
    error = error_of(server.http.post(f"/v1/{path}", json=VALID[path] | {field: value}))
    assert (error["param"], error["type"]) == (field, "invalid_request_error")


@pytest.mark.parametrize(
    "body",
    [
        b"",
        b"{",
        b"[]",
        b"\xff",
        b'{"prompt": "\\ud800"}',
        b'{"prompt": "a", "top_p": NaN}',
        b'{"prompt": "a", "temperature": 1e999}',
        b'{"prompt": ' + b"[" * 100000,
        b'{"prompt": "a", "metadata": [' + b"[]," * 300_000 + b"[]]}",
    ],
    ids=lambda body: repr(body[:30]),
)
def test_a_malformed_body(server, body):
    error_of(server.http.post("/v1/completions", content=body, headers=JSON))


@pytest.mark.parametrize(
    ("field", "fields"),
    [
        ("n", {"prompt": ["a"] * 9, "n": 128}),
        ("echo", {"prompt": [5] * 8000, "n": 128, "echo": True}),
        ("return_token_ids", {"prompt": [5] * 8000, "n": 128, "return_token_ids": True}),
        ("min_tokens", {"min_tokens": 8192, "max_tokens": None}),
        ("n", {"use_beam_search": True, "n": 17}),
        ("n", {"use_beam_search": True, "n": 16, "stop_token_ids": [5, 6, 7, 8, 9]}),
        ("best_of", {"use_beam_search": True, "n": 3, "best_of": 2}),
        ("top_p", {"use_beam_search": True, "top_p": 0.5}),
        ("stop", {"use_beam_search": True, "stop": "."}),
        ("echo", {"use_beam_search": True, "echo": True, "logprobs": 0}),
    ],
    ids=lambda value: f"{value!s:.24}",
)
def test_fields_that_do_not_go_together(server, field, fields):
    request = VALID["completions"] | fields | {"stream": True}
    assert error_of(server.http.post("/v1/completions", json=request))["param"] == field


@pytest.mark.parametrize(("depth", "status"), [(195, 200), (201, 400)])
def test_nesting_is_served_up_to_its_limit(server, depth, status):
    nested = json.loads('{"a":' * depth + "0" + "}" * depth)
    request = VALID["chat/completions"] | {"chat_template_kwargs": nested}
    assert server.http.post("/v1/chat/completions", json=request).status_code == status


def test_a_long_text_is_judged_by_its_tokens(tight_server):
    assert tight_server.complete("-" * 1600, max_tokens=0).usage.prompt_tokens <= 128
    too_long = tight_server.http.post("/tokenize", json={"prompt": "a b " * 300_000})
    assert error_of(too_long)["code"] == "context_length_exceeded"


def test_an_empty_stop_counts_as_absent():
    assert CompletionRequest.model_validate({"prompt": "Hi", "stop": ""}).stop == []


def test_both_forms_of_content_are_named(server):
    with pytest.raises(openai.BadRequestError, match="a string or a list of parts"):
        server.chat([USER | {"content": 5}])


def test_other_refusals(server):
    post, body = server.http.post, json.dumps(VALID["completions"]).encode()
    assert post("/v1/completions", content=b"\xef\xbb\xbf" + body, headers=JSON).is_success
    browser = {"content-type": "text/plain", "sec-fetch-site": "cross-site"}
    refusal = error_of(post("/v1/completions", content=body, headers=browser))
    assert "Content-Type" in refusal["message"]
    page = JSON | {"origin": "http://page.invalid"}
    error_of(post("/v1/completions", content=body, headers=page), 403)
    error_of(post("/v1/completions", content=iter([b" " * 2**20] * 33), headers=JSON), 413)
    assert (
        "commas" in error_of(post("/v1/completions", content=b"," * 2**23, headers=JSON))["message"]
    )
    error_of(server.http.get("/v1/completions"), 405)
    error_of(server.http.get("/docs"), 404)
    with pytest.raises(openai.BadRequestError, match=r"image_url.*takes no images"):
        server.chat([{"role": "user", "content": [IMAGE]}])
    with pytest.raises(openai.BadRequestError, match="the limit is 1000000"):
        server.complete([[5] * 8000] * 6, echo=True, logprobs=20)
    with pytest.raises(openai.NotFoundError) as refusal:
        server.client.completions.create(model="gpt-4", prompt="Hi")
    assert refusal.value.code == "model_not_found"


def test_the_context_can_be_filled_and_no_more(tight_server):
    forced = {"extra": {"ignore_eos": True}}
    assert tight_server.complete([5] * 125, max_tokens=3, **forced).usage.total_tokens == 128
    scored = tight_server.complete([5] * 128, max_tokens=0, echo=True, logprobs=0)
    assert len(scored.choices[0].logprobs.tokens) == 128
    for prompt_tokens, max_tokens in [(128, 1), (128, None), (129, 0)]:
        with pytest.raises(openai.BadRequestError, match="context length is 128 tokens"):
            tight_server.complete([5] * prompt_tokens, max_tokens=max_tokens)
    chat = tight_server.chat("word " * 90, **forced)
    assert (chat.usage.total_tokens, chat.choices[0].finish_reason) == (128, "length")


@pytest.fixture(scope="module")
def odd_server(tmp_path_factory):
    """Too little cache for its model's context, and a token that turns the logits into NaN."""
    folder = tmp_path_factory.mktemp("odd")
    save_tiny_llama(folder, tie_word_embeddings=False)
    weights = load_file(folder / "model.safetensors")
    weights["model.embed_tokens.weight"][POISON] = float("nan")
    save_file(weights, folder / "model.safetensors")
    template = "{{ messages[0].content }}"
    with Server(folder, "--kv-cache-memory-bytes", 300_000, "--chat-template", template) as running:
        yield running


def test_memory_shortens_the_context_everywhere(odd_server):
    [model] = odd_server.client.models.list()
    context = model.max_model_len
    assert context < TINY_LLAMA["max_position_embeddings"]
    reply = odd_server.chat("Hi", extra={"ignore_eos": True})
    assert (reply.usage.prompt_tokens, reply.usage.total_tokens) == (1, context)
    with pytest.raises(openai.BadRequestError, match=f"context length is {context} tokens"):
        odd_server.chat("Hi " * context)


def test_a_request_that_fails_in_the_model_fails_alone(odd_server):
    expected = odd_server.complete("Hi", max_tokens=100).choices[0].text
    stream = odd_server.complete("Hi", max_tokens=100, stream=True)
    with pytest.raises(openai.InternalServerError):
        odd_server.complete([5, POISON])
    for selection in ({}, {"top_k": 1}):
        error_of(odd_server.http.post("/v1/logits", json={"prompt": [POISON]} | selection), 500)
    with pytest.raises(openai.APIError):
        list(odd_server.complete([5, POISON], stream=True))
    assert "".join(chunk.choices[0].text for chunk in stream) == expected
    assert odd_server.complete("Hi", max_tokens=100).choices[0].text == expected


def test_refusals_leave_an_open_stream_alone(server):
    expected = server.complete("Once upon a time", max_tokens=12).choices[0].text
    text = ""
    for chunk in server.complete("Once upon a time", max_tokens=12, stream=True):
        text += chunk.choices[0].text
        error_of(server.http.post("/v1/completions", json={"prompt": [5, 10**6]}))
    assert text == expected


SCHEMAS = dict(zip(VALID, [CompletionRequest, ChatRequest, LogitsRequest], strict=True))
WORDS = st.sampled_from(["role", "content", "user", "assistant", "type", "text", "tool_calls", ""])
VALUES = st.recursive(
    st.none() | st.booleans() | st.sampled_from([-1, 0, 1, 2, 0.5, 1e300, 2**64]) | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=3),
    max_leaves=5,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(path=st.sampled_from(list(VALID)), data=st.data())
def test_no_field_value_is_a_server_error(server, path, data):
    field = data.draw(st.sampled_from(list(SCHEMAS[path].model_fields)))
    value = data.draw(VALUES.filter(lambda value: value is not None or field != "max_tokens"))
    response = server.http.post(f"/v1/{path}", json=VALID[path] | {field: value})
    if not (response.is_success or response.status_code == 408):
        error_of(response, 404 if response.status_code == 404 and field == "model" else 400)
