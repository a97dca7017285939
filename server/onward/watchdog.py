"""Tells a frozen replica from a slow one."""

from collections.abc import Callable
from contextlib import suppress

import psutil

from onward.replica import CHECK_SECONDS, ReplicaLost
from onward_protocol.control import WorkerInfo
from onward_protocol.requests import FromScheduler, SchedulerStats

_STOPPED_SECONDS = 2
_STALLED_SECONDS = 3
_STALLED_LOAD_SECONDS = 300
"""A worker that is loading may be waiting for its compiler, or for a download."""
_HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class Watchdog:
    """It counts checks, not the clock, so a pause of the whole machine proves nothing.

    A heartbeat would come from a thread, which beats on while the step beside it is deadlocked.
    """

    def __init__(self, processes: dict[str, psutil.Process], is_busy: Callable[[], bool]) -> None:
        self._processes, self._is_busy = processes, is_busy
        self._stopped = dict.fromkeys(processes, 0.0)
        self._steps, self._longest_step = 0, float("inf")
        self._is_loading = True
        self._worker_activity: object = None
        self._without_step = self._without_work = 0.0

    def observe(self, message: FromScheduler) -> None:
        if isinstance(message, WorkerInfo):
            self._is_loading, self._longest_step = False, message.longest_step
            self._without_step = self._without_work = 0
        elif isinstance(message, SchedulerStats) and message.steps != self._steps:
            self._steps, self._without_step, self._without_work = message.steps, 0, 0

    def check(self) -> None:
        """Called every CHECK_SECONDS. Raises ReplicaLost."""
        with suppress(psutil.Error, OSError):  # The replica itself notices an exit.
            for name, process in self._processes.items():
                halted = process.status() in _HALTED
                self._stopped[name] = self._stopped[name] + CHECK_SECONDS if halted else 0
                if self._stopped[name] > _STOPPED_SECONDS:
                    raise ReplicaLost(f"the {name} is frozen")
            if self._is_loading or self._is_busy():
                self._check_progress()
            else:
                self._without_step = self._without_work = 0

    def _check_progress(self) -> None:
        # A worker that waits for swapped pages takes little processor time, but it does take them.
        workers = [process for name, process in self._processes.items() if name != "scheduler"]
        activity = [(worker.cpu_times()[:2], worker.num_ctx_switches()) for worker in workers]
        self._without_step += CHECK_SECONDS
        self._without_work += CHECK_SECONDS
        if activity != self._worker_activity:
            self._worker_activity, self._without_work = activity, 0
        if self._without_work >= (_STALLED_LOAD_SECONDS if self._is_loading else _STALLED_SECONDS):
            raise ReplicaLost("the scheduler or the worker is frozen")
        if self._without_step > self._longest_step:
            raise ReplicaLost(f"the worker has spent {self._longest_step:g} s on one step")
