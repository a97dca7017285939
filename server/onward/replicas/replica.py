"""A scheduler and its workers: talking to them and noticing that they ended."""

import asyncio
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from importlib.util import find_spec

import zmq

from onward.replicas.child import ProcessStatus
from onward.replicas.launcher import Launcher, LocalLauncher
from onward_protocol.codec import Buffer, adopt
from onward_protocol.control import Transport, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.requests import FROM_SCHEDULER, TO_SCHEDULER, Cancel, FromScheduler, Submit

CHECK_SECONDS = 0.2
_TRACEBACK_EXIT = 1
_MOST_FRAMES = 64


@dataclass(frozen=True)
class ReplicaConfig:
    worker: WorkerConfig
    """The replica chooses the address, and fills in the rank."""
    transport: Transport = Transport.SHM
    index: int = 0
    count: int = 1
    """Of the replicas that divide the devices."""
    ray_address: str | None = None


class ReplicaLost(OnwardError):
    def __init__(
        self, message: str, *, explained: bool = False, crashed: bool = False, cut_off: bool = False
    ) -> None:
        super().__init__(message)
        self.cut_off = cut_off
        """Whether a node was lost or out of reach, which is no request's doing."""
        self.crashed = crashed or explained
        """Whether a process failed of itself, and was not stopped, killed or cut off."""
        self.explained = explained
        """Whether a process gave up of its own accord. The message is then its reason."""


class Replica:
    def __init__(self, config: ReplicaConfig) -> None:
        self._crew = _start(config)
        self._socket: zmq.Socket[bytes] | None = None
        self._outbox: list[Buffer] = []
        self.processes: dict[str, ProcessStatus] = {}
        """By name. It is brought up to date before each `check`."""

    async def follow(
        self, on_message: Callable[[FromScheduler], None], check: Callable[[], None]
    ) -> ReplicaLost:
        """Pass on messages until a process ends or `check` raises. Then kill the others too."""
        self._loop, self._on_message = asyncio.get_running_loop(), on_message
        descriptor = None
        try:
            while True:
                if descriptor is None and (socket := self._crew.socket):
                    self._socket, descriptor = socket, socket.fileno()
                    self._loop.add_reader(descriptor, self._read)
                self._read()
                self.processes.update(self._crew.examine())
                self._check_exits()
                check()
                await asyncio.sleep(CHECK_SECONDS)
        except ReplicaLost as cause:
            return cause
        finally:
            if descriptor is not None:
                self._loop.remove_reader(descriptor)
            self._socket = None
            self.processes.clear()
            self._crew.kill()

    async def make_way(self) -> None:
        """After `follow`. Once it returns, a successor can be started."""
        await self._crew.wait()
        self.close()

    def send(self, message: Submit | Cancel) -> None:
        """Those of one turn of the event loop go together, since each send wakes other threads."""
        if not self._socket:
            return
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox += TO_SCHEDULER.to_frames(message)
        if len(self._outbox) >= _MOST_FRAMES:
            self._flush()

    def close(self) -> None:
        self._socket = None
        self._crew.close()

    def _flush(self) -> None:
        frames, self._outbox = self._outbox, []
        if self._socket and frames:
            with suppress(zmq.Again):  # The scheduler is gone, which `follow` reports.
                self._socket.send_multipart(frames, zmq.NOBLOCK)
            # ZeroMQ signals its descriptor on edges, and a send can swallow one.
            self._loop.call_soon(self._read)

    def _read(self) -> None:
        while self._socket:
            try:
                header = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            payload = adopt(self._socket.recv(copy=False).buffer)
            self._on_message(FROM_SCHEDULER.decode(header, payload))

    def _check_exits(self) -> None:
        # A rank that loses its peer ends with a traceback, and is not the cause.
        suspects = sorted(self.processes.items(), key=lambda p: p[1].status == _TRACEBACK_EXIT)
        for name, vitals in suspects:
            if vitals.reason is not None:
                raise ReplicaLost(vitals.reason, explained=True)
            if (status := vitals.status) is not None:
                crashed = status not in (-signal.SIGKILL, -signal.SIGTERM)
                raise ReplicaLost(f"the {name} {_describe_exit(status)}", crashed=crashed)


def _start(config: ReplicaConfig) -> Launcher:
    if config.ray_address is None:
        return LocalLauncher(config.worker, config.transport, config.index, config.count)
    if find_spec("ray") is None:
        raise OnwardError("--ray-address needs Ray: install onward with its extra, as onward[ray]")
    from onward.replicas.ray.launcher import RayLauncher

    return RayLauncher(config.ray_address, config)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
