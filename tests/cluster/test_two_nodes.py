"""A real Ray cluster of two nodes, in namespaces."""

import json
import shutil
import sys

import pytest

from tests.checkpoints import flip_one_bit, save_tiny_llama
from tests.cluster.nodes import HEAD, Cluster
from tests.launch import Command, wait_for

pytestmark = pytest.mark.slow

RESTARTS = "onward:replica_restarts_total"
LONG = {"max_tokens": 250, "temperature": 0.9, "extra": {"ignore_eos": True}}
TWO_RANKS = ("--tensor-parallel-size", 2, "--speculate", "off")
PROMPTS = ["Hello", "Once upon a time", "def main():"]
FAILING_REPLICA = """
import asyncio
from onward.replicas.ray import actor, placement
from onward.options import ModelOptions
from onward.replicas.supervisor import start_replica
{setup}
options = ModelOptions({model!r}, ray_address={address!r}, tensor_parallel_size={size})
cause = asyncio.run(start_replica(options.replica_config()).follow(print, lambda: None))
print(cause.explained, cause)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_llama(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def cluster():
    """For the tests that leave its network whole."""
    with Cluster(size=2) as nodes:
        yield nodes


@pytest.fixture
def server(cluster, model):
    for node in cluster.nodes:
        node.forget_servers()
    with cluster.nodes[0].serve(model, *TWO_RANKS) as served:
        yield served


@pytest.mark.parametrize(
    ("setup", "size", "cause"),
    [
        (
            "actor.TO_WORKER.version = 'old'",
            1,
            "but the server has onward 0.1.0 with protocol old",
        ),
        (
            "def newer(self): ...\n"
            "newer.__module__, newer.__qualname__ = actor.__name__, 'ProcessActor.newer'\n"
            "actor.ProcessActor.newer = newer",
            1,
            "every node needs onward 0.1.0",
        ),
        (
            "placement._GROWTH_SECONDS = placement._ROUND_SECONDS = 0",
            5,
            "5 workers need a CPU each, and the Ray cluster has 4: add nodes",
        ),
    ],
    ids=["another protocol", "another release", "too few nodes"],
)
def test_a_cluster_that_cannot_serve_is_explained(cluster, model, setup, size, cause):
    program = FAILING_REPLICA.format(setup=setup, model=model, address=HEAD, size=size)
    output = cluster.nodes[0].run(sys.executable, "-c", program)
    assert output.startswith("True ")
    assert cause in output


@pytest.mark.parametrize("flag", ["--tensor-parallel-size", "--data-parallel-size"])
def test_a_node_whose_copy_differs_in_one_bit_is_refused(cluster, model, tmp_path, flag):
    head, other = cluster.nodes
    shared, own = (shutil.copytree(model, tmp_path / name) for name in ("shared", "own"))
    flip_one_bit(own / "model.safetensors")
    other.run("mount", "--bind", own, shared)
    flags = ["--port", 0, "--ray-address", HEAD, flag, 2, "--speculate", "off"]
    try:
        with Command("serve", shared, *flags, prefix=head.prefix, env=head.environment) as command:
            command.wait_for_output("error: .*model.safetensors of the model")
            assert command.process.wait(60) == 1
    finally:
        other.run("umount", shared)


def test_each_node_has_a_rank_and_no_secret_is_on_show(cluster, server):
    assert [len(node.processes("onward-worker")) for node in cluster.nodes] == [1, 1]
    assert sum(len(node.processes("onward-scheduler")) for node in cluster.nodes) == 1
    wait_for(lambda: "] onward: loaded" in server.output())
    secrets = [file.read_text() for n in cluster.nodes for file in n.folder.glob("keys-*")]
    secrets = {secret for links in secrets for secret, _ in json.loads(links).values()}
    assert len(secrets) == 3
    shown = [server.output(), *(" ".join(p.cmdline()) for p in cluster.nodes[0].processes(""))]
    logs = [log for node in cluster.nodes for log in node.folder.glob("ray/*/logs/*.*")]
    shown += [log.read_text(errors="replace") for log in logs]
    assert logs
    assert not any(secret in text for secret in secrets for text in shown)


@pytest.fixture
def own_cluster(request):
    with Cluster(size=request.param) as nodes:
        yield nodes


@pytest.fixture
def own_server(own_cluster, model):
    with own_cluster.nodes[0].serve(model, *TWO_RANKS) as served:
        yield served


@pytest.mark.parametrize("own_cluster", [2], indirect=True)
def test_streams_outlive_a_partition(own_cluster, own_server):
    cluster, server = own_cluster, own_server
    head, other = cluster.nodes

    def start():
        return [server.complete(p, seed=i, stream=True, **LONG) for i, p in enumerate(PROMPTS)]

    def text(chunks):
        return "".join(chunk.choices[0].text for chunk in chunks)

    streams = start()
    openings = [next(stream) for stream in streams]
    cluster.partition(other)
    texts = [text([first, *stream]) for first, stream in zip(openings, streams, strict=True)]
    assert server.metric(RESTARTS) == 1
    assert texts == list(map(text, start()))
    first, second = head.processes("onward-worker")
    if len(head.init.cpu_affinity()) >= 4:  # Or it may have one core, with two threads.
        assert set(first.cpu_affinity()).isdisjoint(second.cpu_affinity())
    assert {first.cmdline()[0], second.cmdline()[0]} == {"onward-worker-0", "onward-worker-1"}
    wait_for(lambda: not other.processes("onward-") and not list(other.temporary.glob("onward-*")))


@pytest.mark.parametrize(
    ("own_cluster", "cause"),
    [(1, "is frozen, and the other ranks wait for it"), (2, "is frozen")],
    indirect=["own_cluster"],
    ids=["its peer spins in shared memory", "its peer waits on the network"],
)
def test_a_deadlocked_rank_is_found(own_cluster, own_server, cause):
    expected = own_server.complete("Hello", max_tokens=5).choices[0].text
    (own_cluster.nodes[0].folder / "deadlock").touch()
    assert own_server.complete("Hello", max_tokens=5).choices[0].text == expected
    assert cause in own_server.output()


def test_nothing_outlives_a_killed_server(cluster, server):
    head = cluster.nodes[0]
    head.processes("onward-worker")[0].suspend()
    server.own.kill()
    wait_for(lambda: not head.processes("onward-") and not head.processes("ray::ProcessActor"))
    wait_for(lambda: not list(head.temporary.glob("onward-*")))
