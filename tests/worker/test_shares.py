"""How workers on one host divide its cores and memory."""

import os
from unittest.mock import Mock

import pytest

from onward_worker import host


@pytest.mark.parametrize(
    ("own", "other", "share"),
    [(0, 0, 50), (0, 45, 50), (35, 35, 15), (35, 45, 15), (0, 80, 20)],
    ids=["first", "successor", "loaded", "successor loaded", "crowded"],
)
def test_a_successor_gets_the_memory_that_the_first_had(monkeypatch, own, other, share):
    monkeypatch.setattr(host, "_sharers", 2)
    monkeypatch.setattr(host, "available_memory", lambda: 100 - own - other)
    monkeypatch.setattr(host, "_held_by_workers", lambda: {os.getpid(): own, 0: other})
    assert host.memory_share() == share


def test_siblings_are_this_users_workers_whoever_started_them(monkeypatch):
    def process(pid, name, user):
        answers = {"name": name, "uids": Mock(real=user), "memory_info": Mock(rss=9, shared=2)}
        return Mock(pid=pid, **{f"{call}.return_value": value for call, value in answers.items()})

    me = os.getuid()
    kinds = [("onward-worker-1", me), ("onward-worker-0", me + 1), ("onward-scheduler", me)]
    processes = [process(pid, *kind) for pid, kind in enumerate(kinds)]
    monkeypatch.setattr("psutil.process_iter", lambda: processes)
    assert host._held_by_workers() == {0: 7}


def test_workers_get_whole_cores_of_one_numa_node(monkeypatch, tmp_path):
    """Twelve nodes, whose two cores with two threads each are numbered in turn."""
    for cpu in range(48):
        (topology := tmp_path / f"cpu{cpu}" / "topology").mkdir(parents=True)
        (topology / "thread_siblings_list").write_text(f"{cpu % 24},{cpu % 24 + 24}")
        (topology.parent / f"node{cpu % 12}").mkdir()
    shares = []
    monkeypatch.setattr(host, "_CPUS", tmp_path)
    monkeypatch.setattr(host, "_sharers", 1)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(48)))
    monkeypatch.setattr(os, "sched_setaffinity", lambda _, cpus: shares.append(sorted(cpus)))
    for index in range(12):
        host.take_share(index, 12)
    assert sorted(shares) == [list(range(node, 48, 12)) for node in range(12)]
