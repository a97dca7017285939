"""Streams outlive crashes and freezes, with real processes."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import openai
import pytest

from tests.launch import Server, wait_for
from tests.server.saboteur import sitecustomize as saboteur

WORKER, SCHEDULER = "onward-worker-0", "onward-scheduler"
RESTARTS = "onward:replica_restarts_total"
LONG = {"max_tokens": 1500, "temperature": 0.9, "seed": 5, "logprobs": 1}
LONG |= {"extra": {"ignore_eos": True}}


def sabotaged(model, folder):
    path = filter(None, [str(Path(saboteur.__file__).parent), os.environ.get("PYTHONPATH")])
    environment = os.environ | {"PYTHONPATH": ":".join(path), "SABOTAGE": str(folder)}
    return Server(model, "--speculate", "off", env=environment)


@pytest.fixture(scope="module")
def fragile(tiny_model, tmp_path_factory):
    with sabotaged(tiny_model, tmp_path_factory.mktemp("sabotage")) as running:
        yield running
        assert "Traceback" not in running.output()


@pytest.fixture(scope="module")
def undisturbed(fragile):
    return contents([fragile.complete("Hello", **LONG)])


def contents(chunks):
    choices = [chunk.choices[0] for chunk in chunks]
    logprobs = [value for choice in choices for value in choice.logprobs.token_logprobs]
    return "".join(choice.text for choice in choices), logprobs


@pytest.mark.parametrize(
    ("victim", "number", "cause"),
    [
        (WORKER, signal.SIGKILL, "the worker was ended by signal 9"),
        pytest.param(SCHEDULER, signal.SIGSTOP, "frozen", marks=pytest.mark.slow),
    ],
)
def test_a_stream_goes_on_with_the_same_text(fragile, undisturbed, victim, number, cause):
    restarts, children = fragile.metric(RESTARTS), fragile.children()
    steps = fragile.metric("onward:steps_total")
    stream = fragile.complete("Hello", stream=True, **LONG)
    first = next(stream)
    children[victim].send_signal(number)
    wait_for(lambda: fragile.metric(RESTARTS) > restarts)
    health = fragile.http.get("/health")
    assert health.status_code == 503
    assert "recovering" in health.text
    assert cause in health.text
    assert fragile.http.get("/health/live").status_code == 200
    assert fragile.metric("vllm:num_requests_waiting") == 1
    assert fragile.metric("onward:steps_total") >= steps
    assert fragile.complete("A latecomer", max_tokens=1).usage.completion_tokens == 1
    assert contents([first, *stream]) == undisturbed
    assert fragile.http.get("/health").status_code == 200
    assert not any(child.is_running() for child in children.values())


@pytest.mark.slow
def test_a_deadlock_is_a_freeze_but_a_slow_step_is_not(fragile):
    restarts = fragile.metric(RESTARTS)
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(fragile.complete, [saboteur.SLOW], max_tokens=1)
        wait_for(lambda: fragile.http.get("/health").raise_for_status() and slow.done())
        assert slow.result().usage.completion_tokens == 1
    assert fragile.metric(RESTARTS) == restarts
    assert fragile.complete([saboteur.HANG_ONCE], max_tokens=1).usage.completion_tokens == 1
    assert fragile.metric(RESTARTS) == restarts + 1


@pytest.mark.slow
def test_a_request_that_crashes_workers_fails_alone(fragile, undisturbed):
    restarts = fragile.metric(RESTARTS)
    stream = fragile.complete("Hello", stream=True, **LONG)
    first = next(stream)
    with pytest.raises(openai.InternalServerError, match="repeatedly while running alone"):
        fragile.complete([saboteur.CRASH])
    assert contents([first, *stream]) == undisturbed
    assert 3 <= fragile.metric(RESTARTS) - restarts <= 4


@pytest.mark.slow
def test_a_replica_that_cannot_start_ends_the_server(tiny_model, tmp_path):
    with sabotaged(tiny_model, tmp_path) as server:
        stream = server.complete("Hello", stream=True, **LONG)
        (tmp_path / "unstartable").touch()
        server.children()[WORKER].kill()
        cause = "failed to start 5 times: the worker exited with status 71"
        with pytest.raises(openai.APIError, match=cause):
            list(stream)
        assert server.process.wait(60) == 1
        assert server.output().splitlines()[-1].endswith(cause)
