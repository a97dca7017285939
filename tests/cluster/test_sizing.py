"""What workers reserve, and what is refused before any cluster is joined."""

import asyncio
import socket
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ray.exceptions import GetTimeoutError, NodeDiedError, OutOfMemoryError

from onward.options import ModelOptions
from onward.replicas import replica, supervisor
from onward.replicas.ray.launcher import RayLauncher
from onward.replicas.ray.sizing import WorkerResources, largest_share
from onward_protocol.errors import OnwardError


@given(st.lists(st.integers(0, 40), max_size=5), st.integers(1, 30))
def test_a_cpu_share_is_the_largest_that_fits(cpus, workers):
    share = largest_share([{"CPU": float(count)} for count in cpus], "CPU", workers)
    if sum(cpus) < workers:
        assert share is None
    else:
        fitting = [
            sum(count // each for count in cpus) for each in (share.amount, share.amount + 1)
        ]
        assert fitting[0] >= workers > fitting[1]


def test_a_worker_has_one_gpu_however_many_there_are():
    nodes = [{"CPU": 64, "GPU": 8}, {"CPU": 4}]
    assert largest_share(nodes, "GPU", 2) == WorkerResources("GPU", 1)
    assert largest_share(nodes, "GPU", 9) is None


def start(address):
    return supervisor.start_replica(ModelOptions("any", ray_address=address).replica_config())


@pytest.mark.parametrize("address", ["local", "auto", "ray://head:10001", "head:99999", ""])
def test_only_the_address_of_a_head_is_taken(address):
    with pytest.raises(OnwardError, match="HOST:PORT"):
        start(address)


def test_a_head_that_is_not_there(monkeypatch):
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("started Ray"))
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        cause = asyncio.run(start(address).follow(print, lambda: None))
    assert (str(cause), cause.explained) == (f"no Ray cluster answers at {address}", True)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setattr(supervisor, "find_spec", lambda _: None)
    with pytest.raises(OnwardError, match=r"onward\[ray\]"):
        start("head:6379")


@pytest.mark.parametrize(
    ("error", "cut_off"),
    [(GetTimeoutError(), True), (NodeDiedError("gone"), True), (OutOfMemoryError("full"), False)],
)
def test_only_a_lack_of_memory_may_be_a_requests_doing(monkeypatch, error, cut_off):
    monkeypatch.setattr("ray.get", Mock(side_effect=error))
    with pytest.raises(replica.ReplicaLost) as loss:
        RayLauncher._gather(Mock(_actors=Mock(names=["worker"])), [None], seconds=0)
    assert loss.value.cut_off == cut_off
