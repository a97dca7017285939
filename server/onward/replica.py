"""A scheduler and its workers: starting them, talking to them and noticing that they ended."""

import asyncio
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace

import psutil
import zmq

from onward_protocol import process
from onward_protocol.control import Transport, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.requests import (
    FROM_SCHEDULER,
    TO_SCHEDULER,
    Cancel,
    FromScheduler,
    SchedulerConfig,
    Submit,
)

CHECK_SECONDS = 0.2
_EXIT_POLL_SECONDS = 0.01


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
    def __init__(self, message: str, *, explained: bool = False, crashed: bool = False) -> None:
        super().__init__(message)
        self.crashed = crashed or explained
        """Whether a process failed of itself, and was not stopped, killed or cut off."""
        self.explained = explained
        """Whether a process gave up of its own accord. The message is then its reason."""


class Replica:
    def __init__(self, config: ReplicaConfig) -> None:
        self._children: dict[str, subprocess.Popen[bytes]] = {}
        with ExitStack() as self._cleanup:
            self._folder = tempfile.mkdtemp(prefix="onward-")
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            server, rank = f"ipc://{self._folder}/server", config.worker.rank
            self._socket = self._cleanup.enter_context(_bind(server))
            rank = replace(
                rank, rendezvous=f"{self._folder}/ranks", local_count=config.count * rank.size
            )
            workers = tuple(f"ipc://{self._folder}/worker-{index}" for index in range(rank.size))
            for index, address in enumerate(workers):
                own = replace(rank, index=index, local_index=config.index * rank.size + index)
                name = f"worker {own.local_index}" if own.local_count > 1 else "worker"
                self._start(name, replace(config.worker, address=address, rank=own))
            self._start("scheduler", SchedulerConfig(server, workers, config.transport, rank))
            self.processes = {name: psutil.Process(c.pid) for name, c in self._children.items()}
            self._cleanup = self._cleanup.pop_all()

    async def follow(
        self, on_message: Callable[[FromScheduler], None], check: Callable[[], None]
    ) -> ReplicaLost:
        """Pass on messages until a process ends or `check` raises. Then end the others too."""
        self._loop, self._on_message = asyncio.get_running_loop(), on_message
        descriptor = self._socket.fileno()
        self._loop.add_reader(descriptor, self._read)
        try:
            while True:
                self._read()
                self._check_exits()
                check()
                await asyncio.sleep(CHECK_SECONDS)
        except ReplicaLost as cause:
            for child in self._children.values():
                child.kill()
            # A successor needs their memory, and giving it back takes a while.
            while any(child.poll() is None for child in self._children.values()):
                await asyncio.sleep(_EXIT_POLL_SECONDS)
            return cause
        finally:
            self._loop.remove_reader(descriptor)
            self.close()

    def send(self, message: Submit | Cancel) -> None:
        if self._socket.closed:
            return
        with suppress(zmq.Again):  # The scheduler is gone, which `follow` reports.
            self._socket.send_multipart(TO_SCHEDULER.to_frames(message), zmq.NOBLOCK)
        # ZeroMQ signals its descriptor on edges, and a send can swallow one.
        self._loop.call_soon(self._read)

    def close(self) -> None:
        self._cleanup.close()

    def _start(self, name: str, config: object) -> None:
        command = process.command(f"onward_{name.split()[0]}", config, self._folder)
        # In a group of its own, a child does not see Ctrl-C, even while it is still importing.
        child = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self._children[name] = self._cleanup.enter_context(child)
        self._cleanup.callback(child.kill)

    def _read(self) -> None:
        while not self._socket.closed:
            try:
                header = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            self._on_message(FROM_SCHEDULER.decode(header, self._socket.recv()))

    def _check_exits(self) -> None:
        for name, child in self._children.items():
            if (status := child.poll()) is not None:
                reason = process.reason_file(self._folder, child.pid)
                if status == process.EXPLAINED_EXIT and reason.exists():
                    raise ReplicaLost(reason.read_text("utf-8"), explained=True)
                crashed = status not in (-signal.SIGKILL, -signal.SIGTERM)
                raise ReplicaLost(f"the {name} {_describe_exit(status)}", crashed=crashed)


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"


def _bind(address: str) -> zmq.Socket[bytes]:
    socket: zmq.Socket[bytes] = zmq.Context.instance().socket(zmq.PAIR)
    socket.setsockopt(zmq.LINGER, 0)
    socket.set_hwm(0)
    try:
        socket.bind(address)
    except zmq.ZMQError as error:
        socket.close()
        raise OnwardError(f"cannot make a socket in the temporary folder: {error}") from error
    return socket
