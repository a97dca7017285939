"""The actor that runs one process of a replica on its node, and reports on it."""

import importlib.metadata
import os
import socket
import subprocess
import tempfile
import threading
from contextlib import ExitStack, suppress
from dataclasses import replace
from typing import NamedTuple

import psutil

from onward.replicas.ray import network
from onward.replicas.ray.sizing import RayNode, WorkerResources
from onward.replicas.replica import ChildProcess, ProcessStatus
from onward_protocol.codec import Codec
from onward_protocol.control import FROM_WORKER, TO_WORKER, WorkerConfig
from onward_protocol.requests import FROM_SCHEDULER, TO_SCHEDULER, SchedulerConfig
from onward_protocol.transport import curve

REPORT_SECONDS = 0.4
_LEASE_SECONDS = 10
"""An actor that is not asked for a report in this time has been cut off, and replaced."""
_PIPE_BYTES = 1 << 16
_CLEANUP_SCRIPT = 'exec 3<&0; (read _ <&3; rm -rf -- "$0") &'
"""Removes a folder when its input closes. It is a grandchild: Ray kills an actor's children."""


class ProcessAddress(NamedTuple):
    """Where a process will be found."""

    folder: str
    address: str
    rendezvous: str
    public_key: str
    """Its secret never leaves the node, because Ray's own traffic is not encrypted."""


def version() -> str:
    configs = Codec[object](WorkerConfig, SchedulerConfig)
    codecs = (TO_WORKER, FROM_WORKER, TO_SCHEDULER, FROM_SCHEDULER, configs)
    protocol = "/".join(codec.version for codec in codecs)
    return f"onward {importlib.metadata.version('onward')} with protocol {protocol}"


class ProcessActor:
    def version(self) -> str:
        """The first call, which every release must answer."""
        return version()

    def prepare(self, node: RayNode) -> ProcessAddress:
        self._node, self._secret = node, curve.new_secret()
        self._held = ExitStack()
        self._folder = tempfile.mkdtemp(prefix="onward-")
        cleanup = ["sh", "-c", _CLEANUP_SCRIPT, self._folder]
        self._held.enter_context(
            subprocess.Popen(cleanup, stdin=subprocess.PIPE, start_new_session=True)
        )
        ports = [self._held.enter_context(network.reserve_port(node.host)) for _ in range(2)]
        address, rendezvous = map(network.tcp_address, ports)
        return ProcessAddress(self._folder, address, rendezvous, curve.public_key(self._secret))

    def out_of_reach(self, nodes: list[RayNode]) -> list[RayNode]:
        silent = network.silent([node.service for node in nodes])
        return [node for node in nodes if node.service in silent]

    def start_worker(
        self, config: WorkerConfig, peers: dict[str, str], share: WorkerResources
    ) -> None:
        interface = network.interface_of(self._node.host)
        environment = {
            "GLOO_SOCKET_IFNAME": os.environ.get("GLOO_SOCKET_IFNAME", interface),
            "NCCL_SOCKET_IFNAME": os.environ.get("NCCL_SOCKET_IFNAME", f"={interface}"),
        }
        count = self._node.holds(share)
        # Ray counts logical processors, and two threads on one core gain nothing.
        cores = min(int(self._node.resources.get("CPU", 0)), psutil.cpu_count(logical=False) or 1)
        environment["OMP_NUM_THREADS"] = str(max(cores // count, 1))
        # On a GPU it has nothing to divide: Ray shows it no device but its own.
        if share.resource == "CPU" and (index := self._claim(share.amount, count)) is not None:
            rank = replace(config.rank, local_index=index, local_count=count)
            config = replace(config, rank=rank)
        self._start("worker", config, peers, environment)

    def start_scheduler(self, config: SchedulerConfig, peers: dict[str, str]) -> None:
        self._start("scheduler", config, peers, {})

    def report(self) -> tuple[ProcessStatus, bytes]:
        """After REPORT_SECONDS, or when the process ends. With what it has printed meanwhile."""
        self._asked.set()
        with suppress(subprocess.TimeoutExpired):
            self._child.process.wait(REPORT_SECONDS)
        status, printed = self._child.poll(), b""
        with suppress(BlockingIOError):
            printed = os.read(self._log, _PIPE_BYTES)
        return status, printed

    def stop(self) -> None:
        self._held.close()

    def _start(
        self, role: str, config: object, peers: dict[str, str], environment: dict[str, str]
    ) -> None:
        self._log, log = os.pipe()
        os.set_blocking(self._log, False)
        environment |= curve.environment(self._secret, peers)
        self._child = ChildProcess(role, config, self._folder, environment, log)
        self._held.callback(self._child.close)
        self._asked = threading.Event()
        threading.Thread(target=self._end_when_forgotten, daemon=True).start()

    def _end_when_forgotten(self) -> None:
        while self._asked.wait(_LEASE_SECONDS):
            self._asked.clear()
        self.stop()
        os._exit(0)

    def _claim(self, cpus: int, count: int) -> int | None:
        """Which of `count` equal shares of the node is this worker's. None if none is free whole.

        Ray counts CPUs, but does not say which. A claim is a name in Linux's abstract sockets,
        which holds against any replica of any server, and goes with its owner.
        """
        for index in range(count):
            with suppress(OSError), ExitStack() as claims:
                for cpu in range(index * cpus, (index + 1) * cpus):
                    claim = claims.enter_context(socket.socket(socket.AF_UNIX))
                    claim.bind(f"\0onward-{self._node.id}-{cpu}")
                self._held.push(claims.pop_all())
                return index
        return None
