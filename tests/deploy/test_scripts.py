"""Short forms of the load tests. Their limits on time are lifted, because tests share the cores."""

import math
import mmap
import re
import socket
from importlib import import_module
from xml.etree import ElementTree

import psutil
import pytest

from tests.doc_examples import ROOT


@pytest.fixture
def load(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "deploy")
    return import_module


def test_smoke(script, drafting_server):
    assert "8 of 8 chat completions" in script("smoke.py", "--base-url", drafting_server.url)


def test_smoke_explains_a_server_that_is_down(script):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{closed.getsockname()[1]}"
        assert "Cannot connect" in script("smoke.py", "--base-url", url, status=1)


def test_shared_prefix(script, drafting_server):
    options = "--num-prompts 8 --prefix-len 200 --input-len 4 --output-len 2"
    output = script("shared_prefix.py", "--base-url", drafting_server.url, options)
    distinct, shared = map(int, re.findall(r"(\d+)%", output))
    assert distinct < 20
    assert shared > 60


def test_sweep(script, drafting_server, tmp_path):
    chart = tmp_path / "sweep.svg"
    options = "--rate 80 --rate 40 --seconds 0.2 --output-len 8 --ttft-ms inf --tpot-ms 1e6"
    output = script("sweep.py", "--base-url", drafting_server.url, options, "--output", chart)
    assert "meets the targets is 80 requests a second" in output
    assert ElementTree.parse(chart).getroot().tag.endswith("svg")


def test_the_sweep_names_the_last_rate_before_the_first_miss(load):
    sweep = load("sweep")
    first, second, lucky = (sweep.Point(rate, 9, 0, (10, 1)) for rate in (1, 2, 4))
    for failed, latencies in ((0, (11, 1)), (0, (10, 2)), (1, (10, 1)), (0, (10, math.nan))):
        miss = sweep.Point(3, 9, failed, latencies)
        assert sweep.highest_that_meets([first, second, miss, lucky], (10, 1)) == second
        assert sweep.highest_that_meets([miss, lucky], (10, 1)) is None


@pytest.mark.slow
def test_chaos(script, model):
    options = "--faults 2 --streams 6 --max-tokens 64 --notice-seconds inf --seed 37"
    output = script("chaos.py", model, options)
    assert "SIGKILL to onward-worker-0" in output
    assert "SIGSTOP to onward-scheduler" in output
    assert " 0 lost, 0 texts changed" in output


@pytest.mark.slow
def test_soak(script, model):
    options = "--seconds 3 --growth-mb 50 -- --max-num-seqs 4 --max-queued-requests 28"
    output = script("soak.py", model, options)
    for outcome in ("completed", "HTTP 429", "left early", "bad, and refused"):
        assert outcome in output


def test_the_soak_sees_leaks(load):
    usage = load("soak").Usage("leaky", psutil.Process())
    for _ in range(40):
        usage.sample()
    with socket.socket(), mmap.mmap(-1, 30_000_000) as memory:
        memory.write(bytes(len(memory)))
        for _ in range(20):
            usage.sample()
        descriptors, growth = usage.problems(allowed_megabytes=8)
    assert descriptors == "leaky kept 1 descriptors"
    assert growth.startswith("leaky grew by")


@pytest.mark.slow
def test_fairness(script, model):
    options = "--slots 2 --probes 3 --output-len 8 --prompt-len 600 --slowdown inf --pause-ms inf"
    output = script("fairness.py", model, options)
    assert re.search(r"median [\d.]+ times as long\n(.*\n)?The longest pause is \d+ ms", output)
