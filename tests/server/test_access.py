"""API keys, tenants, a full queue and draining."""

import asyncio
import os
import select
import signal
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import openai
import psutil
import pytest
import uvicorn
from starlette.responses import PlainTextResponse

from onward.http.server import Connection
from tests.launch import ONWARD, Server, wait_for

ENDLESS = {"max_tokens": 8000, "extra": {"ignore_eos": True}}
HITS = "vllm:prefix_cache_hits_total"


def serve(model):
    flags = "--tenant-header X-Team --max-num-seqs 1 --max-queued-requests 1 --drain-seconds 600"
    environment = os.environ | {"ONWARD_API_KEY": "red blue"}
    with Server(model, *flags.split(), "--speculate", "off", env=environment) as running:
        running.client.api_key = "red"
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture(scope="module")
def guarded(tiny_model):
    yield from serve(tiny_model)


@pytest.fixture
def disposable(tiny_model):
    yield from serve(tiny_model)


def connect(server):
    return socket.create_connection((server.http.base_url.host, server.http.base_url.port), 60)


def post(server, key, headers=(), **fields):
    headers = [("Authorization", f"Bearer {key}"), *headers]
    body = {"prompt": "Hello", "max_tokens": 1} | fields
    return server.http.post("/v1/completions", json=body, headers=headers)


@pytest.mark.parametrize("header", [None, "Bearer", "Bearer re", "Bearer red blue", "Basic red"])
@pytest.mark.parametrize("path", ["/v1/models", "/v1/completions", "/tokenize", "/health/../x"])
def test_all_but_probes_need_a_key(guarded, header, path):
    reply = guarded.http.post(path, json={}, headers={"Authorization": header} if header else {})
    assert reply.status_code == 401
    assert "API key" in reply.json()["error"]["message"]


def test_every_key_works_and_probes_need_none(guarded):
    assert [post(guarded, key).status_code for key in ("red", "blue")] == [200, 200]
    assert guarded.http.get("/v1/models", headers={"Authorization": b"Bearer \xff"}).is_error
    assert all(guarded.http.get(p).is_success for p in ("/health", "/health/live", "/metrics"))
    assert post(guarded, "green").status_code == 401
    assert guarded.metric("onward:http_responses_total", status="401") > 0
    assert post(guarded, "red", [("Origin", "http://localhost")]).status_code == 403
    assert post(guarded, "red", [("X-Team", "x" * 257)]).status_code == 400


@pytest.mark.parametrize("filler", [b"a", b"a:b\r\n"])
def test_endless_headers_are_cut_off(guarded, filler):
    with connect(guarded) as client:
        client.sendall(b"GET /health HTTP/1.1\r\nx:" + filler * (70_000 // len(filler)))
        assert client.recv(100).startswith(b"HTTP/1.1 431")


def test_connections_cannot_take_the_last_files(guarded):
    front = psutil.Process(guarded.process.pid)
    usual = front.rlimit(psutil.RLIMIT_NOFILE)
    front.rlimit(psutil.RLIMIT_NOFILE, (200, usual[1]))
    with ExitStack() as stack:
        *_, last = [stack.enter_context(connect(guarded)) for _ in range(250)]
        assert last.recv(100).startswith(b"HTTP/1.1 429")
        assert front.num_fds() < 150
    front.rlimit(psutil.RLIMIT_NOFILE, usual)
    assert post(guarded, "red").is_success


def test_unfinished_uploads_are_bounded_for_each_tenant(guarded):
    head = b"POST /v1/completions HTTP/1.1\r\nauthorization: Bearer red\r\n"
    head += b"content-type: application/json\r\ncontent-length: 8000001\r\n\r\n"
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(guarded)) for _ in range(34)]
        for client in clients:
            client.sendall(head + bytes(8_000_000))
        [refused, *_] = select.select(clients, [], [], 60)[0]
        assert refused.recv(100).startswith(b"HTTP/1.1 429")
        assert post(guarded, "blue").is_success
    wait_for(lambda: post(guarded, "red").is_success)


def test_only_a_client_that_owes_a_request_is_timed_out(monkeypatch):
    monkeypatch.setattr("onward.http.server.REQUEST_TIMEOUT_SECONDS", 0.3)

    async def slow(scope, receive, send):
        await asyncio.sleep(0.6)
        await PlainTextResponse("done")(scope, receive, send)

    async def main():
        config = uvicorn.Config(slow, http=Connection, lifespan="off", log_config=None)
        config.timeout_keep_alive = 0.1
        server, listener = uvicorn.Server(config), socket.create_server(("127.0.0.1", 0))
        serving = asyncio.create_task(server.serve([listener]))

        async def send(data):
            reader, writer = await asyncio.open_connection(*listener.getsockname())
            with closing(writer):
                writer.write(data)
                return await reader.read()

        unfinished = [b"", b"GET / HT", b"POST / HTTP/1.1\r\ncontent-length: 2\r\n\r\n{"]
        *silent, answer = await asyncio.gather(*map(send, [*unfinished, b"GET / HTTP/1.1\r\n\r\n"]))
        server.should_exit = True
        await serving
        assert silent == [b""] * 3
        assert answer.endswith(b"done")

    asyncio.run(asyncio.wait_for(main(), 60))


def test_tenants_never_share_a_cached_prefix(guarded):
    def hits(key, *teams):
        before = guarded.metric(HITS)
        post(guarded, key, [("X-Team", t) for t in teams], prompt=[7] * 100).raise_for_status()
        wait_for(lambda: not guarded.metric("vllm:num_requests_running"))
        return guarded.metric(HITS) - before

    callers = [("red",), ("blue",), ("red", "a"), ("red", "b"), ("blue", "a"), ("red", "a", "b")]
    assert [hits(*caller) for caller in callers] == [0] * len(callers)
    assert [hits(*caller) for caller in callers] == [99] * len(callers)


def test_a_full_queue_answers_429_and_stays_healthy(guarded):
    with (
        guarded.complete("Hello", stream=True, **ENDLESS),
        guarded.complete("Hello", stream=True, **ENDLESS),
    ):
        for stream in (False, True):
            reply = post(guarded, "red", stream=stream)
            assert reply.status_code == 429
            assert int(reply.headers["retry-after"]) >= 1
        assert guarded.http.get("/health").is_success
        assert post(guarded, "blue", timeout=0.01).status_code == 408
    wait_for(lambda: post(guarded, "red").is_success)


@pytest.mark.slow
def test_a_signal_drains_and_a_second_stops_at_once(disposable):
    short = disposable.complete("Hello", stream=True, **ENDLESS | {"max_tokens": 1500})
    with ThreadPoolExecutor() as pool:
        endless = pool.submit(disposable.complete, "Hello", **ENDLESS)
        wait_for(lambda: disposable.metric("vllm:num_requests_waiting") == 1)
        disposable.process.send_signal(signal.SIGTERM)
        wait_for(lambda: "draining" in disposable.http.get("/health").text)
        assert post(disposable, "blue").status_code == 503
        assert disposable.http.get("/health/live").is_success
        assert list(short)[-1].choices[0].finish_reason == "length"
        disposable.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.InternalServerError, match="shutting down"):
            endless.result()
    assert disposable.process.wait(60) == 0


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0"], "--no-auth"),
        (["--host", ""], "--no-auth"),
        (["--api-key", " "], "empty"),
        (["--api-key", "k", "--no-auth"], "contradicts"),
    ],
)
def test_an_unsafe_start_is_refused(flags, cause):
    result = subprocess.run([ONWARD, "serve", "any", *flags], capture_output=True, text=True)
    assert result.returncode == 1
    assert cause in result.stderr
