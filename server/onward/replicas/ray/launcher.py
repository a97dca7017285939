"""A replica's life on a cluster. Ray's calls block, so a thread makes them."""

import atexit
import functools
import sys
import threading
import traceback
from contextlib import suppress
from typing import Any

import ray
import zmq
from ray.exceptions import RayError

from onward.replicas.child import ProcessStatus
from onward.replicas.ray.actor import REPORT_SECONDS
from onward.replicas.ray.launch import Launch
from onward.replicas.ray.placement import Cluster
from onward.replicas.replica import CHECK_SECONDS, ReplicaConfig, ReplicaLost
from onward_protocol.errors import OnwardError

_START_SECONDS = 60
_SILENT_SECONDS = 2 + REPORT_SECONDS
_STOP_SECONDS = 3

_cluster = functools.cache(Cluster)


class RayLauncher:
    def __init__(self, address: str, config: ReplicaConfig) -> None:
        worker, self._config = config.worker, config
        self._cluster = _cluster(address, worker.device, worker.rank.size, config.count)
        self.socket: zmq.Socket[bytes] | None = None
        self._vitals: dict[str, ProcessStatus] = {}
        self._loss: ReplicaLost | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ray-crew", daemon=True)
        self._thread.start()

    def examine(self) -> dict[str, ProcessStatus]:
        if self._loss:
            raise self._loss
        return self._vitals

    def kill(self) -> None:
        self._closed.set()

    async def wait(self) -> None:
        """A successor need not wait: Ray gives it these places only once they are free."""

    def close(self) -> None:
        self._closed.set()
        if self.socket:
            self.socket.close()

    def _run(self) -> None:
        try:
            host = self._cluster.join()
            atexit.register(self._finish)  # Before Ray's own, which was registered earlier.
            with self._cluster.place(self._pause) as placement:
                self._launch = Launch(placement)
                try:
                    self._follow(host)
                except Exception as error:
                    self._report(error)  # The server moves on, while the rest is cleared away.
                stops = [keeper.stop.remote() for keeper in self._launch.keepers]
                ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
                for keeper in self._launch.keepers:
                    ray.kill(keeper)  # If it went with its group, Ray would report a crash.
        except Exception as error:
            self._report(error)
        atexit.unregister(self._finish)

    def _follow(self, host: str) -> None:
        launch = self._launch
        launch.check(self._cluster, self._gather)
        self.socket = launch.start(self._config, host, self._gather)
        unfinished = dict.fromkeys(launch.names, b"")
        while True:
            reports = self._gather([k.report.remote() for k in launch.keepers], _SILENT_SECONDS)
            for name, (_, printed) in zip(launch.names, reports, strict=True):
                unfinished[name] = _relay(name, unfinished[name] + printed)
            self._vitals = dict(zip(launch.names, (vitals for vitals, _ in reports), strict=True))
            if any(vitals.status is not None for vitals in self._vitals.values()):
                return

    def _gather(self, calls: list[Any], seconds: float = _START_SECONDS) -> list[Any]:
        """It counts waits, not the clock, so a pause of this process proves nothing."""
        for _ in range(round(seconds / CHECK_SECONDS)):
            self._pause(0)
            if not ray.wait(calls, num_returns=len(calls), timeout=CHECK_SECONDS)[1]:
                break
        answers = []
        for name, call in zip(self._launch.names, calls, strict=True):
            try:
                answers.append(ray.get(call, timeout=0))
            except ray.exceptions.GetTimeoutError:
                silence = f"the {name} has been out of reach for {seconds:g} s"
                raise ReplicaLost(silence, cut_off=True) from None
            except RayError as error:
                cause = str(error).strip().splitlines()[-1]
                cut_off = not isinstance(error, ray.exceptions.OutOfMemoryError)
                raise ReplicaLost(f"Ray has lost the {name}: {cause}", cut_off=cut_off) from error
        return answers

    def _pause(self, seconds: float) -> None:
        if self._closed.wait(seconds):
            raise ReplicaLost("the replica was closed")

    def _report(self, error: Exception) -> None:
        if not isinstance(error, OnwardError | OSError | RayError):
            traceback.print_exception(error)
        if not isinstance(error, ReplicaLost):
            error = ReplicaLost(str(error), explained=isinstance(error, OnwardError))
        self._loss = self._loss or error

    def _finish(self) -> None:
        self._closed.set()
        self._thread.join(2 * _STOP_SECONDS)


def _relay(name: str, printed: bytes) -> bytes:
    """Prints the whole lines, each as a terminal would leave it, and returns the rest."""
    *lines, rest = printed.split(b"\n")
    with suppress(OSError):
        for line in lines:
            shown = line.rstrip().rpartition(b"\r")[2].decode(errors="replace")
            sys.stderr.write(f"[{name}] {shown}\n")
    return rest
