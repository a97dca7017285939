"""The processes of one replica, and how they are started on this host."""

import asyncio
import shutil
import tempfile
from contextlib import ExitStack
from dataclasses import replace
from typing import Protocol

import zmq

from onward.replicas.child import Child, ProcessStatus
from onward_protocol.control import Transport, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.requests import SchedulerConfig
from onward_protocol.transport import curve
from onward_protocol.transport.socket_paths import short_address

_EXIT_POLL_SECONDS = 0.01


class Launcher(Protocol):
    @property
    def socket(self) -> zmq.Socket[bytes] | None:
        """To the scheduler, once the processes have their places."""

    def examine(self) -> dict[str, ProcessStatus]:
        """By name, with the scheduler last. It does not block, and may raise ReplicaLost."""

    def kill(self) -> None: ...

    async def wait(self) -> None:
        """After `kill`, until a successor can be started."""

    def close(self) -> None: ...


class LocalLauncher:
    def __init__(self, worker: WorkerConfig, transport: Transport, index: int, count: int) -> None:
        """It is replica `index` of the `count` that divide this host."""
        self._children: dict[str, Child] = {}
        with ExitStack() as self._cleanup:
            self._folder = tempfile.mkdtemp(prefix="onward-")
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            server, size = f"ipc://{self._folder}/server", worker.rank.size
            self.socket = self._cleanup.enter_context(bind(short_address(server, self._cleanup)))
            rank = replace(
                worker.rank, rendezvous=f"{self._folder}/ranks", local_count=count * size
            )
            workers = tuple(f"ipc://{self._folder}/worker-{number}" for number in range(size))
            for number, address in enumerate(workers):
                own = replace(rank, index=number, local_index=index * size + number)
                name = f"worker {own.local_index}" if own.local_count > 1 else "worker"
                self._start(name, replace(worker, address=address, rank=own))
            self._start("scheduler", SchedulerConfig(server, workers, transport, rank))
            self._cleanup = self._cleanup.pop_all()

    def examine(self) -> dict[str, ProcessStatus]:
        return {name: child.vitals() for name, child in self._children.items()}

    def kill(self) -> None:
        for child in self._children.values():
            child.process.kill()

    async def wait(self) -> None:
        # A successor needs their memory, and giving it back takes a while.
        while any(child.process.poll() is None for child in self._children.values()):
            await asyncio.sleep(_EXIT_POLL_SECONDS)

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, name: str, config: object) -> None:
        self._children[name] = Child(name.split()[0], config, self._folder)
        self._cleanup.callback(self._children[name].close)


def bind(address: str, keys: curve.CurveKeys | None = None) -> zmq.Socket[bytes]:
    """The server's end of its link to a scheduler."""
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
    socket.setsockopt(zmq.LINGER, 0)
    socket.set_hwm(0)
    curve.secure(socket, keys, listens=True)
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        socket.close()
        raise OnwardError(f"cannot make a socket for the scheduler: {error}") from error
    return socket
