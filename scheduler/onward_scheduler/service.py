"""The scheduler process: the policy between the server and the workers."""

import time
from collections import deque

import zmq

from onward_protocol.errors import OnwardError
from onward_protocol.experts import ExpertLoad
from onward_protocol.hub.file_watch import first_difference
from onward_protocol.requests import TO_SCHEDULER, SchedulerConfig, Submit
from onward_protocol.transport.client import RanksClient, receive_all
from onward_scheduler.dp_scheduler import DPScheduler
from onward_scheduler.scheduler import Report
from onward_scheduler.server_link import ServerLink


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
    steps = Steps(scheduler, workers, server)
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


class Steps:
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
            # So that the server knows whom to suspect if this batch is the worker's last.
            for reading in self._scheduler.readings():
                self._server.post(reading)
            for worker, batch in zip(self._workers, batches, strict=True):
                worker.send(batch)

    def collect(self) -> list[Report | ExpertLoad]:
        started, built = self._launches.popleft()
        # A failed batch ends this process. The server then recovers, and finds who is to blame.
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
