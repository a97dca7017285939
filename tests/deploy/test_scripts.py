"""Short forms of the load tests. Their limits on time are lifted, because tests share the cores."""

import math
import re
import socket
from importlib import import_module
from xml.etree import ElementTree

from tests.doc_examples import ROOT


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


def test_the_sweep_names_the_last_rate_before_the_first_miss(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "deploy")
    sweep = import_module("sweep")
    first, second, lucky = (sweep.Point(rate, 9, 0, (10, 1)) for rate in (1, 2, 4))
    for failed, latencies in ((0, (11, 1)), (0, (10, 2)), (1, (10, 1)), (0, (10, math.nan))):
        miss = sweep.Point(3, 9, failed, latencies)
        assert sweep.highest_that_meets([first, second, miss, lucky], (10, 1)) == second
        assert sweep.highest_that_meets([miss, lucky], (10, 1)) is None
