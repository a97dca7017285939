"""A real Prometheus scrapes a real server, and answers every query that deploy/ asks."""

import json
import math
import re
import shutil
import subprocess
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from tests.doc_examples import ROOT
from tests.launch import wait_for

pytestmark = pytest.mark.slow

FOLDER = ROOT / "deploy" / "prometheus"
DASHBOARD = json.loads((ROOT / "deploy" / "grafana" / "dashboard.json").read_text())
[GROUP] = yaml.safe_load((FOLDER / "alerts.yml").read_text())["groups"]
QUERIES = {
    f"{panel['title']}: {target['legendFormat']}": target["expr"]
    for panel in DASHBOARD["panels"]
    for target in panel["targets"]
} | {
    rule["alert"]: re.fullmatch(r"(?s)(.+)\s(>|==) [\d.]+", rule["expr"])[1]
    for rule in GROUP["rules"]
}


@pytest.fixture(scope="module")
def prometheus(drafting_server, tmp_path_factory):
    """With the shipped configuration, but for the server's address and a quicker pace."""
    folder = shutil.copytree(FOLDER, tmp_path_factory.mktemp("prometheus") / "config")
    config = folder / "prometheus.yml"
    address = drafting_server.url.removeprefix("http://")
    config.write_text(config.read_text().replace("onward:8000", address).replace(" 5s", " 500ms"))
    flags = [f"--config.file={config}", "--web.listen-address=127.0.0.1:0"]
    with psutil.Popen(["prometheus", *flags, f"--storage.tsdb.path={folder}/data"]) as process:
        try:
            [port] = wait_for(
                lambda: [c.laddr.port for c in process.net_connections() if not c.raddr]
            )
            with httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False) as http:
                wait_for(lambda: http.get("/-/ready").is_success)
                # A rate needs two samples of each series, with traffic between them.
                for _ in range(3):
                    drafting_server.complete("one two " * 40, max_tokens=200)
                    wait_for_scrape(http, drafting_server)
                yield http
        finally:
            process.kill()


def wait_for_scrape(prometheus, server):
    name = "vllm:generation_tokens_total"
    wait_for(lambda: values(prometheus, name) == [server.metric(name)])


def values(prometheus, query):
    reply = prometheus.get("/api/v1/query", params={"query": query}).json()
    assert reply["status"] == "success", reply
    return [float(series["value"][1]) for series in reply["data"]["result"]]


@pytest.mark.parametrize("name", QUERIES)
def test_query_returns_numbers(prometheus, drafting_server, name):
    query = QUERIES[name].replace("$__rate_interval", "1m").replace("$model", drafting_server.model)
    found = values(prometheus, query)
    assert found
    assert all(map(math.isfinite, found))


def test_the_dashboard_lists_the_model(prometheus, drafting_server):
    [query] = [v["query"] for v in DASHBOARD["templating"]["list"] if v["name"] == "model"]
    metric, label = re.fullmatch(r"label_values\((\S+), (\w+)\)", query).groups()
    reply = prometheus.get(f"/api/v1/label/{label}/values", params={"match[]": metric})
    assert reply.json()["data"] == [drafting_server.model]


def test_no_alert_is_raised_on_a_healthy_server(prometheus):
    [group] = prometheus.get("/api/v1/rules").json()["data"]["groups"]
    assert len(group["rules"]) == len(GROUP["rules"])
    assert [rule["name"] for rule in group["rules"] if values(prometheus, rule["query"])] == []


def test_promtool_accepts_the_rules_and_sees_each_one_fire():
    scenarios = Path(__file__).with_name("alerts.yml")
    subprocess.run(["promtool", "check", "config", FOLDER / "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", scenarios], check=True)
    assert set(re.findall(r"Onward\w+", scenarios.read_text())) == {
        r["alert"] for r in GROUP["rules"]
    }
