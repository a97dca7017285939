"""Keeps replicas alive: replaces each one that has died or frozen."""

import asyncio
import functools
import itertools
import logging
from collections import Counter, deque
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from enum import Enum, auto
from importlib.util import find_spec
from typing import NoReturn, Protocol, Self

from onward.replicas.catalogue import keep_catalogue
from onward.replicas.replica import (
    CHECK_SECONDS,
    LocalLauncher,
    ProcessStatus,
    Replica,
    ReplicaConfig,
    ReplicaLost,
)
from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import FileWatch, first_difference
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import FromScheduler, SchedulerStats

_BACKOFF_SECONDS = (0, 0.5, 1, 2, 4, 30)
"""By the number of starts in a row that have failed. The last goes on while others can serve."""
_MAX_FAILED_STARTS = len(_BACKOFF_SECONDS) - 1
_OVERDUE_SECONDS = 10
"""Enough for a round of placement on a cluster, and for starting the processes there.

After this long with no processes, requests that wait for the successor move to other replicas.
"""
_STOPPED_SECONDS = 2
_STALLED_SECONDS = 3
_STALLED_LOAD_SECONDS = 300
"""A worker that is loading may be waiting for its compiler, or for a download."""
_BACKGROUND_SHARE = 0.02
"""Of a core. The threads of a collectives library tick even while nothing happens."""

_log = logging.getLogger("onward")


class _FilesDiffer(ReplicaLost):
    """A replica has loaded files that are not those being served. Another would do the same."""


class ReplicaListener(Protocol):
    """Each call names a replica by its index, which its successors inherit."""

    def is_busy(self, index: int) -> bool: ...

    def on_ready(self, index: int, replica: Replica, limits: WorkerInfo) -> None: ...

    def on_message(self, index: int, message: FromScheduler) -> None: ...

    def on_loss(self, index: int, cause: ReplicaLost) -> None: ...

    def on_overdue(self, index: int) -> None:
        """Called again and again while a successor is overdue. It may never come."""


class Supervisor:
    """The first replicas start loading at once, before any event loop exists to `run` them."""

    def __init__(self, config: ReplicaConfig) -> None:
        self._files = ExitStack()
        self.config = self._files.enter_context(keep_catalogue(config))
        self._replicas: dict[int, Replica] = {}
        self._failed_starts = [0] * config.count
        """In a row. A start counts as failed until it has succeeded."""
        self._failing: set[int] = set()
        self._context: int | None = None
        self._first: WorkerInfo | None = None
        """Of the first replica that loaded. All others must have read the same files."""
        self.watch = FileWatch()
        """For the model's files that this process reads, before `run`."""
        with ExitStack() as undo:
            undo.enter_context(self)
            for index in range(config.count):
                self._start(index)
            undo.pop_all()

    async def run(self, listener: ReplicaListener) -> None:
        """Ends only with an OnwardError, when no replica can start."""
        try:
            async with asyncio.TaskGroup() as group:
                for index in range(self.config.count):
                    group.create_task(self._keep_alive(index, listener))
                    group.create_task(self._report_overdue(index, listener))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for replica in self._replicas.values():
            replica.close()
        self._files.close()

    async def _keep_alive(self, index: int, listener: ReplicaListener) -> NoReturn:
        name = f"replica {index}: " if self.config.count > 1 else ""
        attempts = itertools.count()
        while True:
            self._failed_starts[index] += 1
            cause = await self._follow(index, listener)
            failures, is_first = self._failed_starts[index], next(attempts) == 0
            if cause.explained and failures and (is_first or self._context is None):
                raise cause  # A wrong model or flag does not mend itself.
            listener.on_loss(index, cause)
            if isinstance(cause, _FilesDiffer):
                failures = _MAX_FAILED_STARTS
            if failures >= _MAX_FAILED_STARTS:
                self._failing.add(index)
            if len(self._failing) == self.config.count:
                if isinstance(cause, _FilesDiffer):
                    raise cause
                raise OnwardError(f"the model failed to start {failures} times: {cause}")
            _log.warning("%s%s; starting another", name, cause)
            if index in self._replicas:
                await self._replicas[index].wait_closed()
                del self._replicas[index]
            await asyncio.sleep(_BACKOFF_SECONDS[min(failures, _MAX_FAILED_STARTS)])

    async def _report_overdue(self, index: int, listener: ReplicaListener) -> NoReturn:
        """A successor has no processes while it waits for room, or for the old ones to exit."""
        checks = 0
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            replica = self._replicas.get(index)
            checks = 0 if replica and replica.processes else checks + 1
            if checks * CHECK_SECONDS > _OVERDUE_SECONDS:
                listener.on_overdue(index)

    def _start(self, index: int) -> Replica:
        # Open requests were checked against the shortest context, so a successor must have it.
        context = self._context or self.config.worker.max_model_len
        worker = replace(self.config.worker, max_model_len=context, checks_tokenizer=True)
        if self._first:
            worker = replace(worker, pins=self._first.pins, checks_tokenizer=False)
        self._replicas[index] = start_replica(replace(self.config, worker=worker, index=index))
        return self._replicas[index]

    async def _follow(self, index: int, listener: ReplicaListener) -> ReplicaLost:
        """Pass on the replica's messages until it is lost."""
        try:
            replica = self._replicas.get(index) or self._start(index)
        except (OSError, OnwardError) as error:
            return ReplicaLost(f"cannot start a process: {error}")
        watchdog = Watchdog(replica.processes, functools.partial(listener.is_busy, index))
        refusal: ReplicaLost | None = None

        def check() -> None:
            if refusal:
                raise refusal
            watchdog.check()

        def on_message(message: FromScheduler) -> None:
            nonlocal refusal
            watchdog.observe(message)
            if refusal or (
                isinstance(message, WorkerInfo) and (refusal := self._check_files(message))
            ):
                return
            if isinstance(message, WorkerInfo):
                self._first = self._first or message
                self._failed_starts[index] = 0
                self._failing.discard(index)
                self._context = min(self._context or message.context, message.context)
                listener.on_ready(index, replica, message)
            else:
                listener.on_message(index, message)

        return await replica.follow(on_message, check)

    def _check_files(self, loaded: WorkerInfo) -> ReplicaLost | None:
        """Why this replica must not serve, if it would answer as another model."""
        try:
            if self._first:
                name = first_difference(self._first.files, loaded.files)
            else:
                own = {file.name: file for file in self.watch.digests()}
                name = next((f.name for f in loaded.files if own.get(f.name, f) != f), None)
        except OnwardError as error:
            return _FilesDiffer(str(error), explained=True)
        if name is None:
            return None
        return _FilesDiffer(
            f"{name} is not the same as when the server started, or differs between nodes: "
            "put the same files everywhere, and restart the server",
            explained=True,
        )


def start_replica(config: ReplicaConfig) -> Replica:
    if config.ray_address is None:
        return Replica(LocalLauncher(config.worker, config.transport, config.index, config.count))
    if find_spec("ray") is None:
        raise OnwardError("--ray-address needs Ray: install onward with its extra, as onward[ray]")
    from onward.replicas.ray.launcher import RayLauncher

    return Replica(RayLauncher(config.ray_address, config))


class _Activity(Enum):
    STILL = auto()
    SPINNING = auto()
    WORKING = auto()


class Watchdog:
    """Tells a frozen replica from a slow one.

    It counts checks, not the clock, so a pause of the whole machine proves nothing.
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
        for name, process in self._processes.items():
            self._stopped[name] = self._stopped[name] + 1 if process.halted else 0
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
