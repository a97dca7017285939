"""Tokens in, rows out: opens sessions, and keeps replicas alive to serve them."""

import asyncio
import json
import logging
import math
import time
import uuid
from dataclasses import replace

from onward.engine.budget import Reservation
from onward.engine.dispatcher import Dispatcher
from onward.engine.metrics import Metrics
from onward.engine.session import RequestStream
from onward.engine.ticket import Caller
from onward.errors import OverloadedError, RequestError, UnavailableError
from onward.replicas.replica import Replica, ReplicaLost
from onward.replicas.supervisor import Supervisor
from onward_protocol.errors import OnwardError
from onward_protocol.experts import ExpertLoad
from onward_protocol.limits import Task, WorkerInfo
from onward_protocol.requests import FromScheduler, SchedulerStats, StageTimes

_ROOM_FOR_LIGHT_TENANTS = 8192
"""Well above what a few requests, with all their choices, can overfill the queue by."""
_ROOM_FOR_PAUSED = 8192
"""So many sequences may wait for their readers without taking places in the queue."""
_WHERE_TO_ASK = {
    Task.GENERATE: "/v1/chat/completions, /v1/completions or /v1/logits",
    Task.POOL: "/v1/embeddings or /v1/rerank (in Python, embed or score)",
    Task.RECOMMEND: "/v1/recommendations (in Python, recommend)",
    Task.DIFFUSION: "/v1/images/generations or /v1/images/edits (in Python, draw)",
}
_WHAT_TO_SERVE = {
    Task.GENERATE: "a language model, with --runner generate and no --catalogue",
    Task.POOL: "a model made for them, or a language model with --runner pooling",
    Task.RECOMMEND: "a model with --catalogue",
    Task.DIFFUSION: "a diffusers pipeline",
}

_log = logging.getLogger("onward")


class Engine:
    """It serves while a task awaits `run`."""

    def __init__(
        self, supervisor: Supervisor, name: str, prefix_caching: bool, max_queued: float
    ) -> None:
        self.metrics = Metrics(name)
        self.ready = asyncio.Event()
        """Set when the model has first loaded."""
        self._supervisor, self._dispatcher = supervisor, Dispatcher(self.metrics)
        self._prefix_caching, self._max_queued = prefix_caching, max_queued
        self._limits: WorkerInfo | None = None
        self._trouble = "the model is loading"
        self._refusal: str | None = None
        self._data_ranks = supervisor.config.worker.rank.data_size
        self._awaited = set(range(supervisor.config.count))
        """Replicas whose first start is still going on."""
        self._reported: dict[int, WorkerInfo] = {}
        self._stats: dict[int, SchedulerStats] = {}
        """Of the replicas that serve."""
        self.metrics.running.set_function(self._count_running)
        self.metrics.waiting.set_function(self._count_waiting)
        self.metrics.cache_usage.set_function(self._cache_usage)
        for index in range(supervisor.config.count):
            self.metrics.watch_replica(index, self._stats.__contains__, self._dispatcher.count_sent)

    @property
    def width(self) -> int:
        """How many steps run side by side: one on each replica, or on each of its data ranks."""
        return len(self._reported) * self._data_ranks

    async def run(self) -> None:
        """Raises ReplicaLost if no replica can start. However it ends, open sessions fail."""
        cause = "the server is shutting down"
        try:
            await self._supervisor.run(self)
        except OnwardError as error:
            cause = str(error)
            raise
        finally:
            self._refusal = cause
            self._dispatcher.fail_all(UnavailableError(cause))

    def limits(self) -> WorkerInfo:
        """The context that every replica has, and the sequences that all can run together.

        Raises UnavailableError until the model has first loaded.
        """
        if self._limits is None:
            raise UnavailableError(self._refusal or self._trouble)
        return self._limits

    def check_health(self) -> None:
        """Raises UnavailableError while loading or draining, or if no replica serves."""
        if self._refusal or not (self._limits and self._stats):
            raise UnavailableError(self._refusal or self._trouble)

    def check_room(self, tenant: str, task: Task = Task.GENERATE) -> None:
        """Raises unless a session could open now. During a recovery it can, and waits."""
        if self._refusal:
            raise UnavailableError(self._refusal)
        if task is not (served := self.limits().task):
            raise RequestError(
                f"this model gives {served}: use {_WHERE_TO_ASK[served]}. "
                f"For {task}, serve {_WHAT_TO_SERVE[task]}"
            )
        loads, total = self._dispatcher.tenant_loads, len(self._dispatcher.sessions)
        room = self.limits().max_num_seqs + self.width * self._max_queued
        if total >= room:  # Counting takes time.
            total -= min(self._count_paused(), _ROOM_FOR_PAUSED)
        # Whoever filled the queue must not lock out a tenant that has less than its share.
        has_share = loads[tenant] >= room / (len(loads) + (tenant not in loads))
        if total >= (room if has_share else room + _ROOM_FOR_LIGHT_TENANTS):
            oldest = next(iter(self._dispatcher.sessions))
            wait = min(math.ceil((time.monotonic() - oldest.created) / 10), 30)
            raise OverloadedError(f"the queue is full, with {total} sequences open", wait)

    def session(
        self, caller: Caller, task: Task = Task.GENERATE, reservation: Reservation | None = None
    ) -> RequestStream:
        """Once open, a session is never refused for lack of room."""
        self.check_room(caller.tenant, task)
        return RequestStream(self._dispatcher, caller, self.cache_scope(caller), reservation)

    def cache_scope(self, caller: Caller) -> str:
        """Requests reuse each other's work only within one scope."""
        shared = json.dumps([caller.tenant, caller.cache_salt])
        return shared if self._prefix_caching else uuid.uuid4().hex

    def drain(self) -> None:
        """Refuse new sessions, and let the open ones finish."""
        self._refusal = self._refusal or "the server is draining"

    def is_busy(self, index: int) -> bool:
        return self._dispatcher.count_sent(index) > 0

    def on_ready(self, index: int, replica: Replica, limits: WorkerInfo) -> None:
        if self._limits:
            _log.info("recovered, with %d sequences open", len(self._dispatcher.sessions))
        self._reported[index], self._stats[index] = limits, SchedulerStats()
        self._dispatcher.attach(index, replica, limits, self._data_ranks)
        self._settle_limits(index)

    def on_message(self, index: int, message: FromScheduler) -> None:
        if isinstance(message, SchedulerStats):
            self.metrics.record_stats(message, self._stats[index])
            self._stats[index] = message
        elif isinstance(message, StageTimes):
            self.metrics.record_stages(message)
        elif isinstance(message, ExpertLoad):
            self.metrics.record_expert_load(message)
        elif not isinstance(message, WorkerInfo):
            self._dispatcher.receive(message)

    def on_loss(self, index: int, cause: ReplicaLost) -> None:
        self.metrics.restarts.inc()
        self._stats.pop(index, None)
        self._dispatcher.detach(index, cause)
        self._settle_limits(index)
        if self._limits:
            self._trouble = f"recovering, because {cause}"

    def on_vacancy(self, index: int) -> None:
        self._dispatcher.stop_waiting_for(index)

    def _settle_limits(self, heard_from: int) -> None:
        """Any replica may have to take over a request, so none is admitted until all are known."""
        self._awaited.discard(heard_from)
        if self._reported and not self._awaited:
            reports = self._reported.values()
            slots = self._data_ranks * sum(limits.max_num_seqs for limits in reports)
            shortest = min(reports, key=lambda limits: limits.max_model_len)
            self._limits = replace(shortest, max_num_seqs=slots)
            self.ready.set()

    def _cache_usage(self) -> float:
        return sum(stats.cache_usage for stats in self._stats.values()) / max(len(self._stats), 1)

    def _count_running(self) -> int:
        return sum(stats.running for stats in self._stats.values())

    def _count_waiting(self) -> int:
        """Those that wait for a recovery count; those that wait for their reader do not."""
        unpaused = len(self._dispatcher.sessions) - self._count_paused()
        return max(unpaused - self._count_running(), 0)

    def _count_paused(self) -> int:
        return sum(session.paused for session in self._dispatcher.sessions.values())
