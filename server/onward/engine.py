"""Tokens in, rows out: opens sessions, and keeps a replica alive to serve them."""

import asyncio
import json
import logging
import math
import time
import uuid
from typing import NoReturn

from onward.dispatcher import Dispatcher
from onward.errors import OverloadedError, RequestError, UnavailableError
from onward.metrics import Metrics
from onward.replica import Replica, ReplicaLost
from onward.session import Session
from onward.supervisor import Supervisor
from onward.ticket import Caller
from onward_protocol.control import WorkerInfo
from onward_protocol.errors import OnwardError
from onward_protocol.requests import ExpertLoad, FromScheduler, SchedulerStats, StageTimes

_ROOM_FOR_LIGHT_TENANTS = 8192
"""Well above what a few requests, with all their choices, can overfill the queue by."""
_GIVES_NO_VECTORS = (
    "this model is serving text generation; for embeddings or reranking, serve a model made for "
    "them, or this one with --runner pooling"
)
_GIVES_NO_TOKENS = (
    "this model gives vectors or scores, and no text or logits: use /v1/embeddings or /v1/rerank "
    "(in Python, embed or score), or serve a language model with --runner generate"
)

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
        self._trouble: str | None = "the model is loading"
        self._refusal: str | None = None
        self._stats = SchedulerStats()
        self.metrics.waiting.set_function(self._count_waiting)

    async def run(self) -> NoReturn:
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
        """Raises UnavailableError until the model has first loaded."""
        if self._limits is None:
            raise UnavailableError(self._refusal or self._trouble)
        return self._limits

    def check_health(self) -> None:
        """Raises UnavailableError while loading, recovering or draining."""
        if reason := self._refusal or self._trouble:
            raise UnavailableError(reason)

    def check_room(self, tenant: str, *, pools: bool = False) -> None:
        """Raises unless a session could open now. During a recovery it can, and waits.

        One that `pools` asks for vectors, and any other for tokens or logits.
        """
        if self._refusal:
            raise UnavailableError(self._refusal)
        if pools != (self.limits().pooling is not None):
            raise RequestError(_GIVES_NO_VECTORS if pools else _GIVES_NO_TOKENS)
        loads, total = self._dispatcher.tenant_loads, len(self._dispatcher.sessions)
        room = self.limits().max_num_seqs + self._max_queued
        # Whoever filled the queue must not lock out a tenant that has less than its share.
        has_share = loads[tenant] >= room / (len(loads) + (tenant not in loads))
        if total >= (room if has_share else room + _ROOM_FOR_LIGHT_TENANTS):
            oldest = next(iter(self._dispatcher.sessions))
            wait = min(math.ceil((time.monotonic() - oldest.created) / 10), 30)
            raise OverloadedError(f"the queue is full, with {total} sequences open", wait)

    def session(self, caller: Caller, *, pools: bool = False) -> Session:
        """Once open, a session is never refused for lack of room."""
        self.check_room(caller.tenant, pools=pools)
        scope = json.dumps([caller.tenant, caller.cache_salt])
        return Session(
            self._dispatcher, caller, scope if self._prefix_caching else uuid.uuid4().hex
        )

    def drain(self) -> None:
        """Refuse new sessions, and let the open ones finish."""
        self._refusal = self._refusal or "the server is draining"

    def is_busy(self) -> bool:
        return bool(self._dispatcher.sent)

    def on_ready(self, replica: Replica, limits: WorkerInfo) -> None:
        if self._limits:
            _log.info("recovered; resuming %d sequences", len(self._dispatcher.sessions))
        self._limits, self._trouble = limits, None
        self._dispatcher.attach(replica)
        self.ready.set()

    def on_message(self, message: FromScheduler) -> None:
        if isinstance(message, SchedulerStats):
            self.metrics.record_stats(message, self._stats)
            self._stats = message
        elif isinstance(message, StageTimes):
            self.metrics.record_stages(message)
        elif isinstance(message, ExpertLoad):
            self.metrics.record_expert_load(message)
        elif not isinstance(message, WorkerInfo):
            self._dispatcher.receive(message)

    def on_loss(self, cause: ReplicaLost) -> None:
        if self._limits:
            self._trouble = f"recovering, because {cause}"
        self.metrics.restarts.inc()
        self._stats = SchedulerStats()
        self.metrics.record_stats(self._stats, self._stats)
        self._dispatcher.detach(cause)

    def _count_waiting(self) -> float:
        """Those that wait for a recovery count; those that wait for their reader do not."""
        unpaused = sum(not session.paused for session in self._dispatcher.sessions.values())
        return max(unpaused - self._stats.running, 0)
