"""Which mixtures of working, waiting and deadlocked ranks count as frozen."""

from contextlib import nullcontext

import pytest

from onward.replicas.replica import CHECK_SECONDS, ProcessStatus, ReplicaLost
from onward.replicas.supervisor import Watchdog
from tests.protocol.messages import LIMITS

# What each adds in a second.
COMPUTES = ProcessStatus(user_seconds=1, preemptions=5)
SWAPS = ProcessStatus(system_seconds=0.01, sleeps=100)
SPINS = ProcessStatus(user_seconds=0.2, system_seconds=0.8, preemptions=50)
SLEEPS = ProcessStatus()
WAITS_IN_GLOO = ProcessStatus(system_seconds=0.004)


def watch(ranks, seconds, messages):
    processes = {}
    watchdog = Watchdog(processes, is_busy=lambda: True)
    for message in messages:
        watchdog.observe(message)
    for check in range(int(seconds / CHECK_SECONDS)):
        for index, rate in enumerate(ranks):
            totals = (check * CHECK_SECONDS * amount for amount in rate[3:])
            processes[f"worker {index}"] = ProcessStatus(None, None, False, *totals)
        watchdog.check()


@pytest.mark.parametrize(
    ("ranks", "verdict"),
    [
        ([COMPUTES], None),
        ([SWAPS], None),
        ([SPINS], None),
        ([COMPUTES, SPINS], None),
        ([COMPUTES, WAITS_IN_GLOO, SPINS], None),
        ([SWAPS, WAITS_IN_GLOO], None),
        ([SLEEPS], "the scheduler or the worker is frozen"),
        ([SLEEPS, WAITS_IN_GLOO], "the scheduler or the worker is frozen"),
        ([SPINS, SLEEPS, SPINS], "worker 1 is frozen"),
    ],
)
def test_twenty_seconds_without_a_step(ranks, verdict):
    with pytest.raises(ReplicaLost, match=verdict) if verdict else nullcontext():
        watch(ranks, 20, [LIMITS])


def test_ranks_that_all_spin_while_loading():
    with pytest.raises(ReplicaLost, match="wait for each other"):
        watch([SPINS, SPINS], 400, [])


def test_a_replica_that_waits_for_a_node_is_not_frozen():
    watchdog = Watchdog({}, is_busy=lambda: True)
    assert not any(watchdog.check() for _ in range(10_000))
