"""`/v1/logits` returns the rows from which completions are scored."""

import base64

import numpy as np

from tests.launch import wait_for


def fetch(server, prompt, **options):
    request = {"prompt": prompt, "encoding_format": "base64"} | options
    rows = server.http.post("/v1/logits", json=request).raise_for_status().json()["logits"]
    return np.stack([np.frombuffer(base64.b64decode(row), "<f4") for row in rows])


def test_text_or_ids_and_floats_or_base64(server, reference_tokenizer):
    text = "The capital of France is"
    reply = server.http.post("/v1/logits", json={"prompt": text}).json()
    assert reply["token_ids"] == reference_tokenizer.encode(text)
    assert np.array_equal(reply["logits"], fetch(server, reply["token_ids"]))
    best = reference_tokenizer.decode(int(np.argmax(reply["logits"])))
    assert best == server.complete(text, max_tokens=1).choices[0].text


def test_all_positions_over_several_windows(server, tight_server):
    prompt = list(range(1000, 1100))
    rows = fetch(server, prompt, all_positions=True)
    assert rows.shape == (100, 49152)
    assert np.array_equal(rows, fetch(tight_server, prompt, all_positions=True))
    assert np.array_equal(rows[-1:], fetch(server, prompt))
    logprobs = rows - np.logaddexp.reduce(rows.astype(np.float64), axis=1, keepdims=True)
    [scored] = server.complete(prompt, max_tokens=0, echo=True, logprobs=0).choices
    expected = scored.logprobs.token_logprobs[1:]
    np.testing.assert_allclose(logprobs[range(99), prompt[1:]], expected, atol=1e-4)


def test_with_no_prefix_cache_the_prompt_is_read_once(tight_server):
    before = tight_server.metric("onward:steps_total")
    fetch(tight_server, list(range(1000, 1100)), all_positions=True)
    wait_for(lambda: tight_server.metric("vllm:num_requests_running") == 0)
    assert tight_server.metric("onward:steps_total") - before <= 5  # Of 24 tokens each.


def test_too_many_rows(server):
    response = server.http.post("/v1/logits", json={"prompt": [5] * 2049, "all_positions": True})
    assert response.status_code == 400
    assert "the limit is 2048" in response.json()["error"]["message"]
