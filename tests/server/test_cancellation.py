"""Work ends when nobody wants its result."""

import http.client
import json
from contextlib import closing

import pytest

from tests.launch import wait_for

ENDLESS = {"prompt": ["Once", "Twice"], "max_tokens": 8000, "ignore_eos": True}


def wait_until_idle(server):
    names = ["num_requests_running", "num_requests_waiting", "kv_cache_usage_perc"]
    wait_for(lambda: not any(server.metric(f"vllm:{name}") for name in names), 30)


@pytest.mark.parametrize(
    ("path", "body", "aborts"),
    [
        ("completions", ENDLESS, 2),
        ("completions", ENDLESS | {"stream": True}, 2),
        ("completions", ENDLESS | {"stream": True, "timeout": 10, "n": 3}, 6),
        ("completions", ENDLESS | {"use_beam_search": True, "n": 2}, 4),
        ("logits", {"prompt": list(range(8000))}, 1),
    ],
    ids=["whole", "streamed", "several choices", "beams", "logits"],
)
def test_a_disconnect_frees_the_cache(server, path, body, aborts):
    wait_until_idle(server)
    steps = server.metric("onward:steps_total")
    before = server.metric("vllm:request_success_total", finished_reason="abort")
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"))) as connection:
        headers = {"content-type": "application/json"}
        connection.request("POST", f"/v1/{path}", json.dumps(body), headers)
        wait_for(lambda: server.metric("vllm:kv_cache_usage_perc"))
        assert server.http.get("/health").status_code == 200
    wait_until_idle(server)
    assert server.metric("onward:steps_total") - steps < 1000
    assert server.metric("vllm:request_success_total", finished_reason="abort") == before + aborts


def test_a_stop_string_ends_generation(server):
    steps = server.metric("onward:steps_total")
    server.complete("one, two,", stop=",", max_tokens=8000, extra={"ignore_eos": True})
    wait_until_idle(server)
    assert server.metric("onward:steps_total") - steps < 1000
