"""The scheduler process: the policy between its two sockets."""

import time
from collections import deque

import zmq

from onward_protocol.ranks_client import RanksClient
from onward_protocol.requests import TO_SCHEDULER, SchedulerConfig, Submit
from onward_scheduler.policy import Report, Scheduler
from onward_scheduler.server_link import ServerLink

BATCHES_IN_FLIGHT = 2
"""One runs while the next waits at the worker, which so never waits for the scheduler."""


def serve(config: SchedulerConfig) -> None:
    server = ServerLink(config.server_address)
    worker = RanksClient(config.worker_addresses, config.transport)
    scheduler = Scheduler(worker.info)
    steps = Steps(scheduler, worker, server)
    server.send(worker.info)
    sockets = [(socket, zmq.POLLIN) for socket in (server.socket, *worker.sockets)]
    reports: list[Report] = []
    while True:
        steps.launch()
        busy = bool(scheduler.in_flight)
        stats_wait = server.update(scheduler.stats(), busy=busy)
        for report in reports:
            server.send(report)
        reports.clear()

        ready = dict(zmq.zmq_poll(sockets, int(stats_wait * 1000) + 1 if busy else -1))
        if not ready.keys().isdisjoint(worker.sockets):
            reports += steps.collect()
        while server.socket in ready and server.socket.poll(0):
            message = TO_SCHEDULER.decode(server.socket.recv(), server.socket.recv())
            if isinstance(message, Submit):
                reports += scheduler.submit(message)
            else:
                scheduler.cancel(message.request_id)


class Steps:
    """Carries batches to the worker and results back, and times each stage."""

    def __init__(self, scheduler: Scheduler, worker: RanksClient, server: ServerLink) -> None:
        self._scheduler, self._worker, self._server = scheduler, worker, server
        self._launches: deque[tuple[float, float]] = deque()
        self._last_reply = 0.0

    def launch(self) -> None:
        while len(self._launches) < BATCHES_IN_FLIGHT:
            started = time.perf_counter()
            if not (batch := self._scheduler.schedule()):
                return
            self._launches.append((started, time.perf_counter()))
            # First, so that the server knows whom to suspect if this batch is the worker's last.
            if reading := self._scheduler.in_flight[-1].reading():
                self._server.send(reading)
            self._worker.send(batch)

    def collect(self) -> list[Report]:
        started, built = self._launches.popleft()
        # A failed batch ends this process. The server then recovers, and finds who is to blame.
        output = self._worker.receive()
        replied, times = time.perf_counter(), output.times
        reports = self._scheduler.complete(output)
        transport = max(replied - max(built, self._last_reply) - times.total, 0)
        in_worker = (times.draft, times.guide, max(times.total - times.draft - times.guide, 0))
        stages = (built - started, transport, *in_worker, time.perf_counter() - replied)
        self._server.stage_times.append(stages)
        self._last_reply = replied
        return reports
