"""`/v1/logits` returns the rows from which completions are scored."""

import base64
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import safetensors.numpy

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


PROMPT = list(range(1000, 1030))


def tensors(server, **options):
    request = {"prompt": PROMPT, "encoding_format": "safetensors"} | options
    response = server.http.post("/v1/logits", json=request).raise_for_status()
    return safetensors.numpy.load(response.content)


@pytest.mark.parametrize(
    "bounds", [{"start": 3, "end": 7}, {"start": -2}, {"end": 1}, {"start": 26, "end": -1}], ids=str
)
def test_a_range_of_positions(server, bounds):
    expected = fetch(server, PROMPT, all_positions=True)[bounds.get("start") : bounds.get("end")]
    reply = tensors(server, **bounds)
    assert reply["token_ids"].tolist() == PROMPT
    assert np.array_equal(reply["logits"], expected)


def test_selections_agree_with_whole_rows_in_every_format(server, tight_server):
    rows = fetch(server, PROMPT, start=2)
    picks = np.random.default_rng(0).integers(49152, size=(28, 3))
    options = {"start": 2, "top_k": 5, "picks": picks.tolist()}
    reply = tensors(tight_server, **options)
    assert np.array_equal(reply["top_logits"], -np.sort(-rows)[:, :5])
    assert np.array_equal(reply["top_logits"], np.take_along_axis(rows, reply["top_token_ids"], 1))
    assert np.array_equal(reply["picked_logits"], np.take_along_axis(rows, picks, 1))
    expected = np.logaddexp.reduce(rows.astype(float), axis=1)
    np.testing.assert_allclose(reply["log_sum_exp"], expected, atol=1e-4)

    as_json = server.http.post("/v1/logits", json={"prompt": PROMPT} | options).json()
    assert as_json["start"] == 2
    assert all(np.array_equal(as_json[name], values) for name, values in reply.items())
    options |= {"prompt": PROMPT, "encoding_format": "base64"}
    encoded = server.http.post("/v1/logits", json=options).json()
    assert base64.b64decode(encoded["top_token_ids"][-1]) == reply["top_token_ids"][-1].tobytes()
    assert encoded["log_sum_exp"] == as_json["log_sum_exp"]

    shared = tensors(server, start=2, picks=[[7, 9]])
    assert set(shared) == {"token_ids", "picked_logits", "log_sum_exp"}
    assert np.array_equal(shared["picked_logits"], rows[:, [7, 9]])


def test_different_queries_at_once_get_their_own_columns(server):
    queries = [{}, {"top_k": 2}, {"top_k": 40}, {"picks": [[1]]}, {"picks": [[4, 5, 6]]}] * 2
    with ThreadPoolExecutor(len(queries)) as pool:
        crowd = list(pool.map(lambda query: tensors(server, start=25, **query), queries))
    np.testing.assert_equal(crowd, [tensors(server, start=25, **query) for query in queries])
