"""Admits requests, and keeps their sequences running on whichever replicas are alive."""

import asyncio
import itertools
import json
import logging
import math
import time
import uuid
from collections import Counter
from dataclasses import replace

from onward.engine.metrics import Metrics
from onward.engine.poison import PoisonDetector
from onward.engine.request import Caller, RequestState, Rows, SequenceState
from onward.engine.routing import ReplicaRouter, Route, Target
from onward.errors import OverloadedError, RequestError, UnavailableError
from onward.replicas.replica import Replica, ReplicaLost
from onward.replicas.supervisor import Supervisor
from onward_protocol.errors import OnwardError, WorkerError
from onward_protocol.experts import ExpertLoad
from onward_protocol.limits import Task, WorkerInfo
from onward_protocol.requests import (
    Cancel,
    FromScheduler,
    PrefillStart,
    Progress,
    RequestFailure,
    SchedulerStats,
    StageTimes,
)

_ROOM_FOR_LIGHT_TENANTS = 8192
"""Well above what a few requests, with all their choices, can overfill the queue by."""
_ROOM_FOR_PAUSED = 8192
"""So many sequences may wait for their readers without counting as queued."""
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
    """It serves while a task awaits `run`. Requests reach it through a `RequestStream`."""

    def __init__(
        self, supervisor: Supervisor, name: str, prefix_caching: bool, max_queued: float
    ) -> None:
        self.metrics = Metrics(name)
        self.ready = asyncio.Event()
        """Set when the model has first loaded."""
        self._supervisor = supervisor
        self._prefix_caching, self._max_queued = prefix_caching, max_queued
        self._limits: WorkerInfo | None = None
        self._trouble = "the model is loading"
        self._refusal: str | None = None
        self._data_ranks = supervisor.config.worker.rank.data_size
        self.dispatcher = Dispatcher(self.metrics, supervisor.config.count * self._data_ranks)
        self._awaited = set(range(supervisor.config.count))
        """Replicas whose first start is still going on."""
        self._reported: dict[int, WorkerInfo] = {}
        self._stats: dict[int, SchedulerStats] = {}
        """Of the replicas that serve."""
        self.metrics.running.set_function(self._count_running)
        self.metrics.waiting.set_function(self._count_waiting)
        self.metrics.cache_usage.set_function(self._cache_usage)
        for index in range(supervisor.config.count):
            self.metrics.watch_replica(index, self._stats.__contains__, self.dispatcher.count_sent)

    @property
    def width(self) -> int:
        """How many steps run side by side: one on each replica, or on each of its data ranks."""
        return len(self._reported) * self._data_ranks

    async def run(self) -> None:
        """Raises ReplicaLost if no replica can start. However it ends, open requests fail."""
        cause = "the server is shutting down"
        try:
            await self._supervisor.run(self)
        except OnwardError as error:
            cause = str(error)
            raise
        finally:
            self._refusal = cause
            self.dispatcher.fail_all(UnavailableError(cause))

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
        """Raises unless a request could be admitted now. During a recovery it can, and waits."""
        if self._refusal:
            raise UnavailableError(self._refusal)
        if task is not (served := self.limits().task):
            raise RequestError(
                f"this model gives {served}: use {_WHERE_TO_ASK[served]}. "
                f"For {task}, serve {_WHAT_TO_SERVE[task]}"
            )
        loads, total = self.dispatcher.tenant_loads, len(self.dispatcher.sequences)
        room = self.limits().max_num_seqs + self.width * self._max_queued
        if total >= room:  # Counting takes time.
            total -= min(self._count_paused(), _ROOM_FOR_PAUSED)
        # Whoever filled the queue must not lock out a tenant that has less than its share.
        has_share = loads[tenant] >= room / (len(loads) + (tenant not in loads))
        if total >= (room if has_share else room + _ROOM_FOR_LIGHT_TENANTS):
            oldest = next(iter(self.dispatcher.sequences))
            wait = min(math.ceil((time.monotonic() - oldest.created) / 10), 30)
            raise OverloadedError(f"the queue is full, with {total} sequences open", wait)

    def cache_scope(self, caller: Caller) -> str:
        """Requests reuse each other's work only within one scope."""
        shared = json.dumps([caller.tenant, caller.cache_salt])
        return shared if self._prefix_caching else uuid.uuid4().hex

    def drain(self) -> None:
        """Refuse new requests, and let the open ones finish."""
        self._refusal = self._refusal or "the server is draining"

    def is_busy(self, index: int) -> bool:
        return self.dispatcher.count_sent(index) > 0

    def on_ready(self, index: int, replica: Replica, limits: WorkerInfo) -> None:
        if self._limits:
            _log.info("recovered, with %d sequences open", len(self.dispatcher.sequences))
        self._reported[index], self._stats[index] = limits, SchedulerStats()
        self.dispatcher.attach(index, replica, limits, self._data_ranks)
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
            self.dispatcher.receive(message)

    def on_loss(self, index: int, cause: ReplicaLost) -> None:
        self.metrics.restarts.inc()
        self._stats.pop(index, None)
        self.dispatcher.detach(index, cause)
        self._settle_limits(index)
        if self._limits:
            self._trouble = f"recovering, because {cause}"

    def on_overdue(self, index: int) -> None:
        self.dispatcher.stop_waiting_for(index)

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
        unpaused = len(self.dispatcher.sequences) - self._count_paused()
        return max(unpaused - self._count_running(), 0)

    def _count_paused(self) -> int:
        return sum(request.paused for request in self.dispatcher.sequences.values())


class Dispatcher:
    """Sends each open sequence to a replica, again if that is lost, and hands out its rows."""

    def __init__(self, metrics: Metrics, targets: int) -> None:
        self.sequences: dict[SequenceState, RequestState] = {}
        """The open ones, oldest first."""
        self.tenant_loads = Counter[str]()
        self._replicas: dict[int, Replica] = {}
        """Those that serve, by index."""
        self._targets: list[Target] = []
        self._sent: dict[int, SequenceState] = {}
        self._replica_loads = Counter[int]()
        self._router = ReplicaRouter() if targets > 1 else None
        self._routes: dict[SequenceState, Route] = {}
        self._metrics, self._poison = metrics, PoisonDetector()
        self._request_ids = itertools.count()

    def count_sent(self, index: int) -> int:
        return self._replica_loads[index]

    def open(self, sequence: SequenceState, request: RequestState) -> None:
        self.sequences[sequence], request.sequences[sequence] = request, None
        self.tenant_loads[request.caller.tenant] += 1
        self._send(sequence)

    def close(self, sequence: SequenceState) -> None:
        """Does nothing to one that has ended."""
        if request := self.sequences.pop(sequence, None):
            del request.sequences[sequence]
            self.tenant_loads[tenant := request.caller.tenant] -= 1
            if not self.tenant_loads[tenant]:
                del self.tenant_loads[tenant]
            self._withdraw(sequence)

    def close_request(self, request: RequestState) -> None:
        for sequence in list(request.sequences):
            self.close(sequence)

    def resume(self, request: RequestState) -> None:
        request.paused = False
        for sequence in request.sequences:
            self._send(sequence)

    def fail(self, request: RequestState, cause: OnwardError) -> None:
        request.failure = request.failure or cause
        self.close_request(request)
        request.wake()

    def fail_all(self, cause: OnwardError) -> None:
        for request in set(self.sequences.values()):
            self.fail(request, cause)

    def attach(self, index: int, replica: Replica, limits: WorkerInfo, data_ranks: int) -> None:
        self._replicas[index] = replica
        self._targets += [Target(index, data_rank, limits) for data_rank in range(data_ranks)]
        self._send_all()

    def detach(self, index: int, cause: ReplicaLost) -> None:
        """The replica has crashed, or has failed to start."""
        if self._replicas.pop(index, None):
            self._targets = [target for target in self._targets if target.replica != index]
            self._recover(index, cause)
        else:
            self._poison.release(index)
        self._send_all()

    def stop_waiting_for(self, index: int) -> None:
        """What is pinned to this replica's successor moves, if it has anywhere to go."""
        if self._replicas and index in self._poison.pinned.values():
            self._poison.release(index)
            self._send_all()

    def receive(self, message: Progress | PrefillStart | RequestFailure) -> None:
        match message:
            case Progress():
                self._distribute(message)
            case PrefillStart(request_ids, positions):
                for request_id, position in zip(request_ids.tolist(), positions, strict=True):
                    if sequence := self._sent.get(request_id):
                        self._note_prefill(sequence, int(position))
            case RequestFailure(request_id, reason, request_at_fault):
                if sequence := self._sent.get(request_id):
                    error = RequestError(reason) if request_at_fault else WorkerError(reason)
                    self.fail(self.sequences[sequence], error)

    def _distribute(self, step: Progress) -> None:
        output, end = step.output, 0
        tokens = [] if output.tokens is None else output.tokens.tolist()
        for request_id, count, finish in zip(
            step.request_ids.tolist(), step.row_counts.tolist(), step.finish.tolist(), strict=True
        ):
            start, end = end, end + count
            if sequence := self._sent.get(request_id):
                request = self.sequences[sequence]
                sequence.rows += count
                sequence.tokens.extend(tokens[start:end])
                if finish:
                    self._forget(sequence)
                    self.close(sequence)
                elif sequence in self._poison.pinned:
                    self._unpin(sequence)
                if request.put(Rows(sequence, output, range(start, end), finish)):
                    self._pause(request)

    def _note_prefill(self, sequence: SequenceState, position: int) -> None:
        sequence.chunk_start = position
        if not sequence.has_started:
            sequence.has_started, sequence.cached_tokens = True, position
            self._metrics.queue_time.observe(time.monotonic() - sequence.created)

    def _send(self, sequence: SequenceState) -> None:
        """Unless it is on a replica already, or must wait for one, its reader or an isolation."""
        request, poison, targets = self.sequences[sequence], self._poison, self._targets
        if sequence.request_id is not None or (request.paused and not poison.is_isolated(sequence)):
            return
        if poison.pinned:
            targets = [target for target in targets if poison.allows(sequence, target.replica)]
        if not targets:
            return
        request_id, target = next(self._request_ids), targets[0]
        submit = sequence.remainder(request_id, request.caller, request.cache_scope)
        if self._router:
            route = self._router.open(submit, targets, request.route)
            self._routes[sequence] = request.route = route
            target = route.target
            submit = replace(submit, data_rank=target.data_rank)
        sequence.request_id, sequence.chunk_start = request_id, None
        sequence.replica, self._sent[request_id] = target.replica, sequence
        self._replica_loads[target.replica] += 1
        self._replicas[target.replica].send(submit)

    def _send_all(self) -> None:
        for sequence in self.sequences:
            self._send(sequence)

    def _pause(self, request: RequestState) -> None:
        request.paused = True
        for sequence in request.sequences:
            self._withdraw(sequence)

    def _withdraw(self, sequence: SequenceState) -> None:
        """Takes it off its replica. If it was isolated, the others wait for it no longer."""
        if sequence.request_id is not None:
            self._replicas[sequence.replica].send(Cancel(sequence.request_id))
        self._forget(sequence)
        poison = self._poison
        if (sequence in poison.records or sequence in poison.pinned) and poison.clear(sequence):
            self._send_all()

    def _forget(self, sequence: SequenceState) -> None:
        if sequence.request_id is not None:
            del self._sent[sequence.request_id]
            self._replica_loads[sequence.replica] -= 1
            sequence.request_id = None
            if self._router:
                self._router.close(self._routes.pop(sequence))

    def _recover(self, index: int, cause: ReplicaLost) -> None:
        sent = [sequence for sequence in self._sent.values() if sequence.replica == index]
        for sequence in sent:
            self._forget(sequence)
        if cause.cut_off:
            return
        running = [sequence for sequence in sent if sequence.chunk_start is not None] or sent
        # A prefill is the likeliest cause of a crash, and would bring down any other replica too,
        # so its request waits for the successor. After a kill or a freeze, it moves at once.
        prefilling = {self.sequences[s] for s in running if cause.crashed and s.is_prefilling}
        self._poison.pinned |= {s: index for s in sent if self.sequences[s] in prefilling}
        for sequence in self._poison.crashed(index, running):
            message = f"this request crashed the model repeatedly while running alone: {cause}"
            self.fail(self.sequences[sequence], WorkerError(message))

    def _unpin(self, sequence: SequenceState) -> None:
        """It has got further. It makes way for the next isolated one, or else all join it."""
        if len(self._poison.isolated[self._poison.pinned[sequence]]) > 1:
            self._withdraw(sequence)
        elif self._poison.clear(sequence):
            self._send_all()
