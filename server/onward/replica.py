"""A scheduler and its worker: starting them, talking to them and noticing that they ended."""

import asyncio
import shutil
import signal
import subprocess
import tempfile
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from typing import Self

import zmq

from onward_protocol import process
from onward_protocol.control import Transport, WorkerConfig, WorkerInfo
from onward_protocol.errors import OnwardError
from onward_protocol.requests import (
    FROM_SCHEDULER,
    TO_SCHEDULER,
    Cancel,
    Progress,
    RequestFailure,
    SchedulerConfig,
    SchedulerStats,
    Submit,
)

Message = WorkerInfo | Progress | RequestFailure | SchedulerStats


@dataclass(frozen=True)
class ReplicaConfig:
    worker: WorkerConfig
    """The replica chooses the address."""
    transport: Transport
    enable_prefix_caching: bool


class ProcessEnded(OnwardError):
    def __init__(self, name: str, status: int) -> None:
        how = f"exited with status {status}"
        if status < 0:
            how = f"was ended by signal {-status} ({signal.strsignal(-status)})"
        if status == -signal.SIGKILL:
            how += ", perhaps for lack of memory"
        super().__init__(f"the {name} {how}")
        self.explained = status == process.EXPLAINED_EXIT


class Replica:
    """The processes start loading at once, before any event loop exists to `listen` to them."""

    def __init__(self, config: ReplicaConfig) -> None:
        self.config = config
        self._processes: dict[str, subprocess.Popen[bytes]] = {}
        with ExitStack() as self._cleanup:
            self._folder = tempfile.mkdtemp(prefix="onward-")
            self._cleanup.callback(shutil.rmtree, self._folder, ignore_errors=True)
            server, worker = f"ipc://{self._folder}/server", f"ipc://{self._folder}/worker"
            self._socket = self._cleanup.enter_context(_bind(server))
            self._start("worker", replace(config.worker, address=worker))
            self._start(
                "scheduler",
                SchedulerConfig(server, worker, config.transport, config.enable_prefix_caching),
            )
            self._cleanup = self._cleanup.pop_all()

    def listen(
        self, on_message: Callable[[Message], None], on_end: Callable[[ProcessEnded], None]
    ) -> None:
        """Have the running event loop call these as messages arrive and processes end."""
        self._loop, self._on_message = asyncio.get_running_loop(), on_message

        def watch(name: str) -> None:
            ended = ProcessEnded(name, self._processes[name].wait())
            with suppress(RuntimeError):  # The loop has closed, so nobody is left to tell.
                self._loop.call_soon_threadsafe(on_end, ended)

        for name in self._processes:
            threading.Thread(target=watch, args=[name], daemon=True).start()
        self._loop.add_reader(self._socket.fileno(), self._read)
        self._read()

    def send(self, message: Submit | Cancel) -> None:
        with suppress(zmq.Again):  # The scheduler is gone, which `on_end` reports.
            self._socket.send_multipart(TO_SCHEDULER.to_frames(message), zmq.NOBLOCK)
        # ZeroMQ signals its descriptor on edges, and a send can swallow one.
        self._loop.call_soon(self._read)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def _start(self, name: str, config: object) -> None:
        command = process.command(f"onward_{name}", config, self._folder)
        # In a group of its own, a child does not see Ctrl-C, even while it is still importing.
        child = subprocess.Popen(command, stdin=subprocess.PIPE, process_group=0)
        self._processes[name] = self._cleanup.enter_context(child)
        self._cleanup.callback(child.kill)

    def _read(self) -> None:
        while True:
            try:
                header = self._socket.recv(zmq.NOBLOCK)
            except zmq.Again:
                return
            self._on_message(FROM_SCHEDULER.decode(header, self._socket.recv()))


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
