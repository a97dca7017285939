"""The scheduler process: the policy between its two sockets."""

import time

import zmq

from onward_protocol.client import WorkerClient
from onward_protocol.control import WorkerInfo
from onward_protocol.errors import WorkerError
from onward_protocol.requests import (
    FROM_SCHEDULER,
    TO_SCHEDULER,
    SchedulerConfig,
    SchedulerStats,
    Submit,
)
from onward_scheduler.policy import Report, Scheduler

BATCHES_IN_FLIGHT = 2
"""One runs while the next waits at the worker, which so never waits for the scheduler."""
STATS_INTERVAL = 0.2


def serve(config: SchedulerConfig) -> None:
    server = ServerLink(config.server_address)
    worker = WorkerClient(config.worker_address, config.transport, timeout=None)
    scheduler = Scheduler(worker.info, prefix_caching=config.enable_prefix_caching)
    server.send(worker.info)
    sockets = [(server.socket, zmq.POLLIN), (worker.socket, zmq.POLLIN)]
    reports: list[Report] = []
    while True:
        while len(scheduler.in_flight) < BATCHES_IN_FLIGHT and (batch := scheduler.schedule()):
            worker.send(batch)
        busy = bool(scheduler.in_flight)
        stats_wait = server.update(scheduler.stats(), busy=busy)
        for report in reports:
            server.send(report)
        reports.clear()

        ready = dict(zmq.zmq_poll(sockets, int(stats_wait * 1000) + 1 if busy else -1))
        if worker.socket in ready:
            try:
                reports += scheduler.complete(worker.receive())
            except WorkerError as error:
                reports += scheduler.fail(str(error))
        while server.socket in ready and server.socket.poll(0):
            message = TO_SCHEDULER.decode(server.socket.recv(), server.socket.recv())
            if isinstance(message, Submit):
                reports += scheduler.submit(message)
            else:
                scheduler.cancel(message.request_id)


class ServerLink:
    def __init__(self, address: str) -> None:
        self.socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
        self.socket.set_hwm(0)
        self.socket.setsockopt(zmq.LINGER, 0)
        self.socket.connect(address)
        self._load = (0, 0, False)
        self._stats_due = float("inf")

    def send(self, message: WorkerInfo | Report | SchedulerStats) -> None:
        header, payload = FROM_SCHEDULER.to_frames(message)
        self.socket.send(header, zmq.SNDMORE)
        self.socket.send(payload, copy=False)

    def update(self, stats: SchedulerStats, *, busy: bool) -> float:
        """Send the stats if the load has changed or they are due. Returns seconds until due."""
        load, now = (stats.running, stats.waiting, busy), time.monotonic()
        if load != self._load or now >= self._stats_due:
            self.send(stats)
            self._load, self._stats_due = load, now + STATS_INTERVAL
        return self._stats_due - now
