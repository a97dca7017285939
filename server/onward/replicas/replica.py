"""A replica is a scheduler and its workers: starting them, talking to them, seeing them end."""

import asyncio
import os
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import psutil
import zmq

from onward_protocol.codec import Buffer, adopt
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
from onward_protocol.runtime import logs, process
from onward_protocol.transport import curve
from onward_protocol.transport.socket_paths import short_address

CHECK_SECONDS = 0.2
_NO_SPINNING = {"OPENBLAS_THREAD_TIMEOUT": "4"}
"""Once NumPy is imported, its idle threads would take a tenth of a second from the start."""
_TRACEBACK_EXIT = 1
_MAX_FRAMES = 64
_EXIT_POLL_SECONDS = 0.01
_HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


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


class ProcessStatus(NamedTuple):
    status: int | None = None
    """As `Popen.returncode`."""
    reason: str | None = None
    """Why it gave up, if it has said so."""
    halted: bool = False
    user_seconds: float = 0.0
    system_seconds: float = 0.0
    sleeps: int = 0
    """How often its main thread has waited for something."""
    preemptions: int = 0


class Launcher(Protocol):
    """Runs a replica's processes, on this host or on a Ray cluster."""

    @property
    def socket(self) -> zmq.Socket[bytes] | None:
        """To the scheduler, once the processes have been placed."""

    def poll(self) -> dict[str, ProcessStatus]:
        """By name, with the scheduler last. It does not block, and may raise ReplicaLost."""

    def kill(self) -> None: ...

    async def wait(self) -> None:
        """After `kill`, until a successor can be started."""

    def close(self) -> None: ...


class Replica:
    def __init__(self, launcher: Launcher) -> None:
        self._launcher = launcher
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
                if descriptor is None and (socket := self._launcher.socket):
                    self._socket, descriptor = socket, socket.fileno()
                    self._loop.add_reader(descriptor, self._read)
                self._read()
                self.processes.update(self._launcher.poll())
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
            self._launcher.kill()

    async def wait_closed(self) -> None:
        """After `follow`. Once it returns, a successor can be started."""
        await self._launcher.wait()
        self.close()

    def send(self, message: Submit | Cancel) -> None:
        """Those of one turn of the event loop go together, since each send wakes other threads."""
        if not self._socket:
            return
        if not self._outbox:
            self._loop.call_soon(self._flush)
        self._outbox += TO_SCHEDULER.to_frames(message)
        if len(self._outbox) >= _MAX_FRAMES:
            self._flush()

    def close(self) -> None:
        self._socket = None
        self._launcher.close()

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
        by_likelihood = sorted(self.processes.items(), key=lambda p: p[1].status == _TRACEBACK_EXIT)
        for name, child in by_likelihood:
            if child.reason is not None:
                raise ReplicaLost(child.reason, explained=True)
            if (status := child.status) is not None:
                crashed = status not in (-signal.SIGKILL, -signal.SIGTERM)
                raise ReplicaLost(f"the {name} {_describe_exit(status)}", crashed=crashed)


class LocalLauncher:
    def __init__(self, worker: WorkerConfig, transport: Transport, index: int, count: int) -> None:
        """It is replica `index` of the `count` that divide this host."""
        self._children: dict[str, ChildProcess] = {}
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

    def poll(self) -> dict[str, ProcessStatus]:
        return {name: child.poll() for name, child in self._children.items()}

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
        self._children[name] = ChildProcess(name.split()[0], config, self._folder)
        self._cleanup.callback(self._children[name].close)


class ChildProcess:
    """A scheduler or a worker. It ends, and removes `folder`, when this process does."""

    def __init__(
        self,
        role: str,
        config: object,
        folder: str,
        environment: dict[str, str] | None = None,
        log: int | None = None,
    ) -> None:
        self._folder = folder
        self.process = subprocess.Popen(
            process.command(f"onward_{role}", config, folder),
            stdin=subprocess.PIPE,
            stdout=logs.relayed(logs.STDOUT) if log is None else log,
            stderr=logs.relayed(logs.STDERR) if log is None else log,
            env=_NO_SPINNING | os.environ | (environment or {}),
            process_group=0,  # It then does not see Ctrl-C, even while it is still importing.
        )
        self._usage = psutil.Process(self.process.pid)

    def poll(self) -> ProcessStatus:
        if (status := self.process.poll()) is not None:
            reason = process.reason_file(self._folder, self.process.pid)
            explained = status == process.EXPLAINED_EXIT and reason.exists()
            return ProcessStatus(status, reason.read_text("utf-8") if explained else None)
        with suppress(psutil.Error, OSError), self._usage.oneshot():
            halted, times = self._usage.status() in _HALTED, self._usage.cpu_times()
            return ProcessStatus(None, None, halted, *times[:2], *self._usage.num_ctx_switches())
        return ProcessStatus()  # It is just ending.

    def close(self) -> None:
        with self.process:
            self.process.kill()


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


def _describe_exit(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    hint = ", perhaps for lack of memory" if status == -signal.SIGKILL else ""
    return f"was ended by signal {-status} ({signal.strsignal(-status)}){hint}"
