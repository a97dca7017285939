"""`onward bench` against a mock server whose counts and faults are known."""

import asyncio
import json
import socket
import statistics
import subprocess
import sys
import threading
from itertools import islice, pairwise

import pytest
import typer
from aiohttp import web
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

from onward.cli.bench import client
from onward.cli.bench.client import LoadResult, arrival_times
from onward.cli.bench.command import bench
from onward.cli.bench.report import summarize
from onward.cli.bench.stream import CompletedRequest, FailedRequest, parse_stream
from onward_protocol.errors import OnwardError


def event(**fields):
    return b"data: " + json.dumps(fields, ensure_ascii=False).encode() + b"\n\n"


def usage(prompt_tokens, completion_tokens):
    counts = {"prompt_tokens": prompt_tokens, "completion_tokens": completion_tokens}
    return event(choices=[], usage=counts)


ROLE = event(choices=[{"delta": {"role": "assistant", "content": ""}}])
TEXT = event(choices=[{"delta": {"content": "é\u2028"}}])
FINISH = event(choices=[{"delta": {}, "finish_reason": "stop"}])
DONE = b"data: [DONE]\n\n"


class Mock:
    """Counts a token for each word, and sends two tokens in each chunk. A prompt names a fault."""

    def __init__(self):
        self.requests = []
        self.open = self.most_open = 0
        self.peak = 1
        self.crowd_arrived = asyncio.Event()
        self.key = None

    async def models(self, request):
        if self.key and request.headers.get("Authorization") != f"Bearer {self.key}":
            return web.json_response({"error": {"message": "wrong key"}}, status=401)
        return web.json_response({"data": [{"id": "first"}, {"id": "second"}]})

    async def complete(self, request):
        body = await request.json()
        self.requests.append((request.path, request.headers.get("Authorization"), body))
        chat = "messages" in body
        prompt = body["messages"][0]["content"] if chat else body["prompt"]
        if prompt == "refuse":
            return web.json_response({"error": {"message": "[/b]too\n\x1b long"}}, status=400)
        if prompt == "redirect":
            raise web.HTTPTemporaryRedirect(request.path, text="moved")
        self.open += 1
        self.most_open = max(self.most_open, self.open)
        if self.open == self.peak:
            self.crowd_arrived.set()
        await self.crowd_arrived.wait()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        for _ in range(body["max_tokens"] // 2):
            await response.write(TEXT if chat else event(choices=[{"text": "a b"}]))
            await asyncio.sleep(0.001)
        self.open -= 1
        counts = usage(len(prompt.split()), body["max_tokens"])
        if prompt == "hang":
            await asyncio.Event().wait()
        elif prompt == "drop":
            request.transport.close()
            return response
        endings = {
            "truncate": counts,
            "uncounted": FINISH + DONE,
            "crash": event(error={"message": "worker died"}),
            "garble": b"data: {oops\n\n",
        }
        await response.write(endings.get(prompt, FINISH + counts + DONE))
        return response

    @property
    def prompts(self):
        return sorted(body["messages"][0]["content"] for _, _, body in self.requests)


@pytest.fixture
def mock():
    mock = Mock()
    app = web.Application()
    app.router.add_get("/v1/models", mock.models)
    app.router.add_post("/v1/completions", mock.complete)
    app.router.add_post("/v1/chat/completions", mock.complete)
    runner = web.AppRunner(app, handler_cancellation=True)
    loop = asyncio.new_event_loop()
    loop.run_until_complete(runner.setup())
    loop.run_until_complete(web.TCPSite(runner, "127.0.0.1", 0).start())
    mock.url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    thread = threading.Thread(target=loop.run_forever)
    thread.start()
    yield mock
    asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture
def run(mock, tmp_path):
    """Runs the command, and returns its result with the JSON that it wrote as `figures`."""
    app = typer.Typer()
    app.command()(bench)
    path = tmp_path / "result.json"

    def run(options="", url=mock.url, lines=None):
        arguments = ["--base-url", url, "--result-filename", str(path), "--output-len", "6"]
        if lines:
            (tmp_path / "prompts.txt").write_text("\n".join(lines))
            arguments += ["--dataset-path", str(tmp_path / "prompts.txt")]
        result = CliRunner().invoke(app, arguments + options.split(), catch_exceptions=False)
        result.figures = json.loads(path.read_text()) if path.exists() else None
        return result

    return run


@pytest.mark.parametrize("suffix", ["", "/", "/v1", "/v1/"])
@pytest.mark.parametrize(
    ("backend", "path"), [("openai-chat", "/v1/chat/completions"), ("openai", "/v1/completions")]
)
def test_counts_come_from_usage(mock, run, suffix, backend, path):
    result = run(f"--backend {backend} --num-prompts 5 --input-len 7", url=mock.url + suffix)
    figures = result.figures
    assert result.exit_code == 0
    assert (figures["completed"], figures["failed"]) == (5, 0)
    assert (figures["total_input_tokens"], figures["total_output_tokens"]) == (35, 30)
    assert figures["output_throughput"] == pytest.approx(30 / figures["duration"])
    assert {(path, body["model"]) for path, _, body in mock.requests} == {(path, "first")}
    assert "Time to first token" in result.output


def test_options_reach_the_server(mock, run):
    run("--model mine --api-key k --temperature 0.5 --top-p 0.9 --ignore-eos", lines=["hi"])
    body = {
        "model": "mine",
        "messages": [{"role": "user", "content": "hi"}],
        "max_tokens": 6,
        "temperature": 0.5,
        "top_p": 0.9,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    assert mock.requests == [("/v1/chat/completions", "Bearer k", body)]


@pytest.mark.parametrize(("options", "peak"), [("--max-concurrency 3", 3), ("", 120)])
def test_concurrency_is_reached_and_never_passed(mock, run, options, peak):
    mock.peak = peak
    assert run(f"--num-prompts 120 --timeout 30 {options}").figures["completed"] == 120
    assert mock.most_open == peak


def test_requests_wait_for_their_arrival(run):
    last = list(islice(arrival_times(50, seed=1), 10))[-1]
    # The event loop's timers are whole milliseconds.
    assert run("--num-prompts 10 --request-rate 50 --seed 1").figures["duration"] > last - 0.002


def test_arrivals_are_poisson():
    gaps = [b - a for a, b in pairwise(islice(arrival_times(4, seed=0), 20_000))]
    assert statistics.mean(gaps) == pytest.approx(0.25, rel=0.03)
    assert statistics.stdev(gaps) == pytest.approx(0.25, rel=0.03)


def test_prompts_are_fresh_unless_the_seed_is_given(mock, run):
    seed = run("--num-prompts 4 --num-warmups 2").figures["settings"]["seed"]
    assert run("--num-prompts 4 --num-warmups 2").figures["completed"] == 4
    assert len(set(mock.prompts)) == 12
    run(f"--num-prompts 4 --seed {seed}")
    assert (len(mock.prompts), len(set(mock.prompts))) == (16, 12)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("refuse", "HTTP 400: [/b]too long"),
        ("redirect", "HTTP 307: moved"),
        ("drop", "ClientPayloadError"),
        ("truncate", "finish_reason"),
        ("uncounted", "no token counts"),
        ("crash", "error in the stream: worker died"),
        ("garble", "malformed event: {oops"),
    ],
)
def test_failures_are_counted_by_cause(run, fault, cause):
    result = run(lines=[fault, "a good prompt", fault])
    [(found, count)] = result.figures["failures"].items()
    assert (result.exit_code, count, result.figures["completed"]) == (1, 2, 1)
    assert result.figures["total_output_tokens"] == 6
    assert cause in found
    assert cause in " ".join(result.output.split())


def test_endless_responses_are_given_up(run, monkeypatch):
    assert run("--model m --timeout 0.1", lines=["hang"]).figures["failures"] == {
        "timed out after 0.1 s": 1
    }
    monkeypatch.setattr(client, "_MAX_RESPONSE_BYTES", 0)
    assert run("--model m", lines=["hang"]).figures["failures"] == {"the response is over 0 MiB": 1}


def test_a_server_that_is_down_or_locked_is_explained(mock, run):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        with pytest.raises(OnwardError, match="Cannot connect"):
            run(url=f"http://127.0.0.1:{closed.getsockname()[1]}")
    mock.key = "secret"
    with pytest.raises(OnwardError, match="HTTP 401: wrong key"):
        run()
    assert "secret" not in json.dumps(run("--api-key secret").figures)


def test_the_first_of_the_servers_keys_is_sent(mock, run, monkeypatch):
    monkeypatch.setenv("ONWARD_API_KEY", " first\nsecond")
    assert run("--num-prompts 1").exit_code == 0
    assert [key for _, key, _ in mock.requests] == ["Bearer first"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--base-url 127.0.0.1", "not a URL"),
        ("--base-url http://[", "not a URL"),
        ("--metric-percentiles 50,101", "from 0 to 100"),
        ("--input-len 1000000000", "exceed the limit"),
        ("--dataset-path missing.txt", "No such file"),
        ("--result-filename missing/result.json", "does not exist"),
    ],
)
def test_bad_options_are_refused_before_any_request(mock, run, options, message):
    with pytest.raises(OnwardError, match=message):
        run(options)
    assert not mock.requests


@pytest.mark.parametrize("options", ["--request-rate 0", "--timeout nan", "--temperature nan"])
def test_impossible_numbers_are_usage_errors(run, options):
    assert run(options).exit_code == 2


def test_figures_of_known_times():
    first = parse_stream([(0.5, ROLE), (1, TEXT), (2, TEXT), (5, TEXT + FINISH + usage(10, 5))])
    textless = parse_stream([(0.5, ROLE), (3, FINISH), (4, usage(20, 1) + DONE)])
    summary = summarize(LoadResult(10, [first, textless, FailedRequest("lost")]), [50, 75])
    assert (summary.request_throughput, summary.input_throughput) == (0.2, 3)
    assert summary.ttft_ms == {"mean": 2000, "p50": 2000, "p75": 2500, "max": 3000}
    assert summary.itl_ms == {"mean": 2000, "p50": 2000, "p75": 2500, "max": 3000}
    assert (summary.tpot_ms["mean"], summary.e2el_ms["mean"]) == (1000, 4500)


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(0, 400)), st.sampled_from([b"\n", b"\r\n", b"\r"]))
def test_a_stream_reads_the_same_however_it_is_cut(cuts, newline):
    stream = b": ping\n\n" + ROLE + 3 * TEXT + FINISH + usage(4, 9) + DONE
    stream = stream.replace(b"\n", newline)
    pieces = [(1.0, stream[a:b]) for a, b in pairwise([0, *sorted(cuts), None])]
    assert parse_stream(pieces) == CompletedRequest(4, 9, [1.0] * 3, 1.0)


JSON = st.recursive(
    st.none() | st.floats() | st.integers() | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["choices", "delta", "usage", "prompt_tokens", "error", "message"]),
            inner,
        )
    ),
    max_leaves=5,
)


@settings(derandomize=True, deadline=None)
@given(JSON)
def test_any_stray_event_is_a_failure_not_a_crash(value):
    assert isinstance(parse_stream([(0, f"data: {json.dumps(value)}\n".encode())]), FailedRequest)


def test_the_command_imports_no_heavy_library():
    code = "import sys, onward.cli.bench.command; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"aiohttp", "rich.progress", "torch"} & set(modules)
