"""The scheduler's end of its channel to the server."""

import time
from contextlib import ExitStack

import numpy as np
import zmq

from onward_protocol.codec import Buffer
from onward_protocol.requests import FROM_SCHEDULER, FromScheduler, SchedulerStats, StageTimes
from onward_protocol.transport import curve
from onward_protocol.transport.socket_paths import short_address

STATS_INTERVAL = 0.2


class ServerLink:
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
