"""The scheduler process: its loop, and its channels to the server and the workers."""

import time
from collections import deque
from contextlib import ExitStack

import numpy as np
import zmq

from onward_protocol.codec import Buffer
from onward_protocol.errors import OnwardError
from onward_protocol.experts import ExpertLoad
from onward_protocol.hub.file_watch import first_difference
from onward_protocol.requests import (
    FROM_SCHEDULER,
    TO_SCHEDULER,
    FromScheduler,
    SchedulerConfig,
    SchedulerStats,
    StageTimes,
    Submit,
)
from onward_protocol.transport import curve
from onward_protocol.transport.client import RanksClient, receive_all
from onward_protocol.transport.socket_paths import short_address
from onward_scheduler.dp_scheduler import DPScheduler
from onward_scheduler.scheduler import Report

STATS_INTERVAL = 0.2


def serve(config: SchedulerConfig) -> None:
    server = ServerLink(config.server_address)
    addresses, width = config.worker_addresses, config.layout.tensor_size
    workers = [
        RanksClient(addresses[first : first + width], config.transport)
        for first in range(0, len(addresses), width)
    ]
    for index, rank in enumerate(rank for worker in workers for rank in worker.ranks):
        if name := first_difference(workers[0].info.files, rank.info.files):
            raise OnwardError(f"ranks 0 and {index} differ in {name}")
    scheduler = DPScheduler(workers[0].info, config.layout)
    steps = StepPipeline(scheduler, workers, server)
    server.post(workers[0].info)
    replies = [rank.socket for worker in workers for rank in worker.ranks]
    sockets = [(socket, zmq.POLLIN) for socket in (server.socket, *replies)]
    reports: list[Report | ExpertLoad] = []
    while True:
        try:
            steps.launch()
            # First, so that a client with its whole answer finds it counted in the metrics.
            stats_wait = server.update(scheduler.stats(), busy=steps.busy)
            for report in reports:
                server.post(report)
        finally:
            server.flush()
        reports.clear()

        ready = dict(zmq.zmq_poll(sockets, int(stats_wait * 1000) + 1 if steps.busy else -1))
        if not ready.keys().isdisjoint(replies):
            reports += steps.collect()
        while server.socket in ready and server.socket.poll(0):
            message = TO_SCHEDULER.decode(server.socket.recv(), server.socket.recv())
            if isinstance(message, Submit):
                reports += scheduler.submit(message)
            else:
                scheduler.cancel(message.request_id)


class ServerLink:
    """The scheduler's end of its channel to the server."""

    def __init__(self, address: str) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self.socket.set_hwm(0)
        self.socket.setsockopt(zmq.LINGER, 0)
        # A new connection would hide the loss of the tokens that were on their way.
        self.socket.setsockopt(zmq.RECONNECT_IVL, -1)
        curve.secure(self.socket, curve.find_keys(address, listens=False), listens=False)
        self._held = ExitStack()
        self.socket.connect(short_address(address, self._held))
        self.stage_times: list[tuple[float, ...]] = []
        self._outbox: list[Buffer] = []
        self._load = (0, 0, False)
        self._stats_due = float("inf")

    def post(self, message: FromScheduler) -> None:
        """It goes with the next `flush`."""
        self._outbox += FROM_SCHEDULER.to_frames(message)

    def flush(self) -> None:
        """As one message, since each wakes three threads."""
        if self._outbox:
            self.socket.send_multipart(self._outbox, copy=False)
            self._outbox = []

    def update(self, stats: SchedulerStats, *, busy: bool) -> float:
        """Post the stats if the load has changed or they are due. Returns seconds until due."""
        load, now = (stats.running, stats.waiting, busy), time.monotonic()
        if load != self._load or now >= self._stats_due:
            self.post(stats)
            self._load, self._stats_due = load, now + STATS_INTERVAL
            if self.stage_times:
                self.post(StageTimes(np.array(self.stage_times, np.float32)))
                self.stage_times.clear()
        return self._stats_due - now


class StepPipeline:
    """Carries batches to each data rank's workers and results back, and times each stage."""

    def __init__(
        self, scheduler: DPScheduler, workers: list[RanksClient], server: ServerLink
    ) -> None:
        self._scheduler, self._workers, self._server = scheduler, workers, server
        self._launches: deque[tuple[float, float]] = deque()
        self._last_reply = 0.0

    @property
    def busy(self) -> bool:
        return bool(self._launches)

    def launch(self) -> None:
        while len(self._launches) < self._workers[0].info.batching.batches_in_flight:
            started = time.perf_counter()
            if not (batches := self._scheduler.schedule()):
                return
            self._launches.append((started, time.perf_counter()))
            # For poison-request detection, should this batch crash the worker.
            for start in self._scheduler.prefill_starts():
                self._server.post(start)
            for worker, batch in zip(self._workers, batches, strict=True):
                worker.send(batch)

    def collect(self) -> list[Report | ExpertLoad]:
        started, built = self._launches.popleft()
        # A failed batch ends this process. The server then recovers, and isolates the cause.
        outputs = receive_all(self._workers)
        replied = time.perf_counter()
        times = max((output.times for output in outputs), key=lambda times: times.total)
        reports = self._scheduler.complete(outputs)
        transport = max(replied - max(built, self._last_reply) - times.total, 0)
        in_worker = (times.draft, times.guide, max(times.total - times.draft - times.guide, 0))
        stages = (built - started, transport, *in_worker, time.perf_counter() - replied)
        self._server.stage_times.append(stages)
        self._last_reply = replied
        return reports
