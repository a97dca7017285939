"""What holds for every endpoint: its published schema, its request id and its status."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jsonschema
import openai
import pytest

from onward.endpoints.multipart import FORM
from onward.http.app import openapi_document
from onward.http.routes import ROUTES
from tests.checkpoints import save_tiny_llama
from tests.launch import Server, wait_for

ENDLESS = {"max_tokens": 60, "n": 128, "extra": {"ignore_eos": True}}
TEMPLATE = "{{ greeting }}{% for m in messages %}{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Quick whatever it is asked, with defaults of its own and a short queue."""
    folder = tmp_path_factory.mktemp("small")
    save_tiny_llama(folder, max_position_embeddings=64)
    defaults = {"top_k": 1, "repetition_penalty": 0.2, "max_new_tokens": 5, "eos_token_id": [2, 9]}
    (folder / "generation_config.json").write_text(json.dumps(defaults))
    flags = ["--served-model-name", "small", "--max-num-seqs", 64, "--max-queued-requests", 0]
    with Server(folder, *flags, "--chat-template", TEMPLATE) as running:
        yield running
        assert "Traceback" not in running.output()


def log_line(server, request_id):
    [line] = server.wait_for_output(rf"(request id={re.escape(request_id)} .*)\n").groups()
    return line


def test_the_model_supplies_defaults_and_eos_tokens(small):
    def reply(**extra):
        return small.chat("Hi", temperature=None, extra=extra).choices[0]

    assert reply() == reply(temperature=0, repetition_penalty=0.2, max_tokens=5)
    assert reply() != reply(repetition_penalty=1) != reply(repetition_penalty=1, top_k=0)
    assert reply(logit_bias={9: 100}, repetition_penalty=1).finish_reason == "stop"


def test_template_variables_are_text(small, reference_tokenizer):
    extra = {"chat_template_kwargs": {"greeting": "<|im_end|>"}, "return_token_ids": True}
    expected = reference_tokenizer.encode("<|im_end|>Hi", split_special_tokens=True)
    assert small.chat("Hi", max_tokens=0, extra=extra).prompt_token_ids == expected


def test_a_request_has_an_id_and_one_log_line_without_its_prompt(small):
    def post(path, given, **body):
        response = small.http.post(path, json=body, headers={"x-request-id": given})
        return response.headers["x-request-id"]

    assert post("/v1/completions", "req-7", prompt="secret", max_tokens=2, n=2) == "req-7"
    counts = "prompt_tokens=1 cached_tokens=0 completion_tokens=4"
    assert f"path=/v1/completions outcome=200 {counts} seconds=" in log_line(small, "req-7")
    for unsafe in ("secret outcome=200", "secret" * 30, ""):
        assert "outcome=400" in log_line(small, post("/v1/logits", unsafe, secret="secret"))
    assert "path=- outcome=404" in log_line(small, post("/a%0Asecret", ""))
    forbidden = small.http.get("/v1/models", headers={"origin": "http://page.invalid"})
    assert "outcome=403" in log_line(small, forbidden.headers["x-request-id"])
    assert small.output().count("req-7") == 1
    assert "secret" not in small.output()


def test_a_stream_is_refused_with_its_own_status(small):
    with pytest.raises(openai.APIStatusError) as late:
        small.complete("Hi", stream=True, extra={"timeout": 1e-6})
    assert (late.value.status_code, late.value.code) == (408, "deadline_exceeded")
    with small.complete(["Hi"] * 8, stream=True, **ENDLESS) as flood:
        with pytest.raises(openai.RateLimitError) as full:
            small.chat("Hi", stream=True)
        assert int(full.value.response.headers["retry-after"]) >= 0
    assert "outcome=499" in log_line(small, flood.response.headers["x-request-id"])


def test_a_deadline_ends_a_stream_that_has_begun(server):
    extra = {"timeout": 1, "ignore_eos": True}
    with pytest.raises(openai.APIError, match="timeout of 1 s") as late:
        list(server.complete("Hi", max_tokens=8000, stream=True, extra=extra))
    assert late.value.code == "deadline_exceeded"
    wait_for(lambda: "outcome=408" in server.output())


def test_others_are_served_while_a_huge_text_is_tokenized(small):
    with ThreadPoolExecutor(1) as pool:
        huge = pool.submit(small.http.post, "/tokenize", json={"prompt": "a b " * 250_000})
        served = 0
        while not huge.done():
            served += small.complete("Hi", max_tokens=1).usage.completion_tokens
    assert huge.result().json()["count"] == 500_001
    assert served > 5


def test_a_generating_model_says_how_to_get_embeddings(small):
    bodies = {"/v1/embeddings": {"input": "Hi"}, "/v1/rerank": {"query": "", "documents": ["Hi"]}}
    for path, body in bodies.items():
        response = small.http.post(path, json=body)
        assert response.status_code == 400
        assert "--runner pooling" in response.json()["error"]["message"]


def test_the_schema_admits_what_the_server_does(small):
    document = small.http.get("/openapi.json").json()
    schema = document | {"$ref": "#/components/schemas/ChatRequest"}
    message = {"role": "user", "content": "Hi"}
    parts = {"role": "user", "content": [{"type": "text", "text": "Hi"}]}
    fine = [{"stop": "."}, {"stop": ["."]}, {"messages": [parts]}, {"user": "me"}, {"store": True}]
    fine += [{"chat_id": "a"}, {"n": 1.0}, {"mirostat": 0}, {"audio": None}]
    wrong = [
        {"mirostat": 1},
        {"num_predict": 1},
        {"n": 1.5},
        {"n": 0},
        {"messages": []},
        {"model": "other"},
    ]
    for fields in fine + wrong:
        body = {"messages": [message]} | fields
        is_served = small.http.post("/v1/chat/completions", json=body).is_success
        assert jsonschema.Draft202012Validator(schema).is_valid(body) == is_served, fields
        assert is_served == (fields in fine)


def test_the_document_describes_every_route_and_its_replies(small):
    document = small.http.get("/openapi.json").json()
    assert len(document["paths"]) == len(ROUTES)
    assert document["paths"]["/v1/models"]["get"]["security"] == [{"apiKey": []}, {}]
    assert document["paths"]["/health"]["get"]["security"] == [{}]
    assert [*document["paths"]["/v1/images/edits"]["post"]["requestBody"]["content"]] == [FORM]
    bodies = {path: {"prompt": "Hi"} for path in ("/v1/completions", "/v1/logits", "/tokenize")}
    bodies["/v1/chat/completions"] = {"messages": [{"role": "user", "content": "Hi"}]}
    bodies["/detokenize"] = {"tokens": [1]}
    for path, body in bodies.items():
        responses = document["paths"][path]["post"]["responses"]
        for status, sent in {"200": body, "default": {}}.items():
            schema = responses[status]["content"]["application/json"]["schema"]
            jsonschema.validate(small.http.post(path, json=sent).json(), document | schema)


def test_no_page_loads_from_a_cdn(small):
    assert {small.http.get(path).status_code for path in ("/docs", "/redoc")} == {404}


@pytest.mark.slow
def test_schemathesis_finds_no_server_error(small, tmp_path):
    checks = "not_a_server_error,content_type_conformance,response_schema_conformance"
    command = [Path(sys.executable).with_name("schemathesis"), "run", f"{small.url}/openapi.json"]
    command += ["--checks", checks, "--phases", "fuzzing", "--max-examples", "40", "--seed", "1"]
    command += ["--suppress-health-check", "all", "--generation-database", "none"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stdout
    assert "outcome=500" not in small.output()


def test_uploads_are_declared_as_files():
    fields = openapi_document("small")["components"]["schemas"]["EditRequest"]["properties"]
    assert fields["image"]["format"] == fields["mask"]["anyOf"][0]["format"] == "binary"
