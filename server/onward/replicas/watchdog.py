"""Tells a frozen replica from a slow one."""

from collections import Counter, deque
from collections.abc import Callable
from enum import Enum, auto

from onward.replicas.child import ProcessStatus
from onward.replicas.replica import CHECK_SECONDS, ReplicaLost
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import FromScheduler, SchedulerStats

_STOPPED_SECONDS = 2
_STALLED_SECONDS = 3
_STALLED_LOAD_SECONDS = 300
"""A worker that is loading may be waiting for its compiler, or for a download."""
_BACKGROUND_SHARE = 0.02
"""Of a core. The threads of a collectives library tick even while nothing happens."""


class _Activity(Enum):
    STILL = auto()
    SPINNING = auto()
    WORKING = auto()


class Watchdog:
    """It counts checks, not the clock, so a pause of the whole machine proves nothing.

    A heartbeat would come from a thread, which beats on while the step beside it is deadlocked.
    """

    def __init__(self, processes: dict[str, ProcessStatus], is_busy: Callable[[], bool]) -> None:
        self._processes, self._is_busy = processes, is_busy
        self._stopped: Counter[str] = Counter()
        self._steps, self._longest_step = 0, float("inf")
        self._is_loading = True
        self._without_step = 0.0
        self._samples: deque[dict[str, ProcessStatus]] = deque()
        """The latest, since the last step."""

    def observe(self, message: FromScheduler) -> None:
        if isinstance(message, WorkerInfo):
            self._is_loading, self._longest_step = False, message.longest_step
            self._reset()
        elif isinstance(message, SchedulerStats) and message.steps != self._steps:
            self._steps = message.steps
            self._reset()

    def check(self) -> None:
        """Called every CHECK_SECONDS. Raises ReplicaLost."""
        for name, vitals in self._processes.items():
            self._stopped[name] = self._stopped[name] + 1 if vitals.halted else 0
            if self._stopped[name] * CHECK_SECONDS > _STOPPED_SECONDS:
                raise ReplicaLost(f"the {name} is frozen")
        if self._processes and (self._is_loading or self._is_busy()):
            self._check_progress()
        else:
            self._reset()

    def _reset(self) -> None:
        self._without_step = 0
        self._samples.clear()

    def _check_progress(self) -> None:
        self._without_step += CHECK_SECONDS
        if self._without_step > self._longest_step:
            raise ReplicaLost(f"the worker has spent {self._longest_step:g} s on one step")
        now = {name: v for name, v in self._processes.items() if name.startswith("worker")}
        self._samples.append(now)
        seconds = _STALLED_LOAD_SECONDS if self._is_loading else _STALLED_SECONDS
        if len(self._samples) <= seconds / CHECK_SECONDS:
            return
        before = self._samples.popleft()
        activities = {name: _activity(before[name], now[name], seconds) for name in now}
        still = [name for name in now if activities[name] is _Activity.STILL]
        if len(still) == len(now):
            raise ReplicaLost("the scheduler or the worker is frozen")
        # A rank may sleep while a slow one works, but not while the others only wait for it.
        if _Activity.WORKING in activities.values():
            return
        if still:
            raise ReplicaLost(f"the {still[0]} is frozen, and the other ranks wait for it")
        # For a few seconds, touching new memory looks the same. A step has its own limit.
        if self._is_loading:
            raise ReplicaLost("the ranks all wait for each other")


def _activity(before: ProcessStatus, now: ProcessStatus, seconds: float) -> _Activity:
    user = now.user_seconds - before.user_seconds
    system = now.system_seconds - before.system_seconds
    # A worker that waits for swapped pages takes little processor time, but it does take them.
    if now.sleeps != before.sleeps:
        return _Activity.WORKING
    if now.preemptions == before.preemptions and user + system < _BACKGROUND_SHARE * seconds:
        return _Activity.STILL
    # A rank that waits in shared memory keeps yielding its core, which is time in the kernel.
    return _Activity.SPINNING if system > user else _Activity.WORKING
