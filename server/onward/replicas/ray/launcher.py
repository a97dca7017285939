"""Starts, connects and watches a replica's processes on a cluster."""

import atexit
import functools
import sys
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import zmq
from ray.exceptions import RayError
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from onward.replicas.ray import network
from onward.replicas.ray.actor import REPORT_SECONDS, ProcessActor, ProcessAddress, version
from onward.replicas.ray.placement import RayCluster, ReplicaPlacement
from onward.replicas.replica import CHECK_SECONDS, ProcessStatus, ReplicaConfig, ReplicaLost, bind
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, is_local
from onward_protocol.limits import Pins
from onward_protocol.requests import SchedulerConfig
from onward_protocol.transport import curve

_START_SECONDS = 60
_SILENT_SECONDS = 2 + REPORT_SECONDS
_STOP_SECONDS = 3

Gather = Callable[[list[Any]], list[Any]]
"""Waits for a call to each actor, in their order."""

_RemoteActor: Any = ray.remote(ProcessActor)
_cluster = functools.cache(RayCluster)


class RayLauncher:
    """Ray's calls block, so a thread makes them."""

    def __init__(self, address: str, config: ReplicaConfig) -> None:
        worker, self._config = config.worker, config
        self._cluster = _cluster(address, worker.device, worker.rank.size, config.count)
        self.socket: zmq.Socket[bytes] | None = None
        self._processes: dict[str, ProcessStatus] = {}
        self._loss: ReplicaLost | None = None
        self._closed = threading.Event()
        self._thread = threading.Thread(target=self._run, name="ray-launcher", daemon=True)
        self._thread.start()

    def poll(self) -> dict[str, ProcessStatus]:
        if self._loss:
            raise self._loss
        return self._processes

    def kill(self) -> None:
        self._closed.set()

    async def wait(self) -> None:
        """A successor need not wait: Ray gives it these bundles only once they are free."""

    def close(self) -> None:
        self._closed.set()
        if self.socket:
            self.socket.close()

    def _run(self) -> None:
        try:
            host = self._cluster.join()
            atexit.register(self._finish)  # Before Ray's own, which was registered earlier.
            with self._cluster.place(self._pause) as placement:
                self._actors = _ActorGroup(placement)
                try:
                    self._follow(host)
                except Exception as error:
                    self._report(error)  # The server moves on, while the rest is cleared away.
                stops = [actor.stop.remote() for actor in self._actors.handles]
                ray.wait(stops, num_returns=len(stops), timeout=_STOP_SECONDS)
                for actor in self._actors.handles:
                    ray.kill(actor)  # If it went with its group, Ray would report a crash.
        except Exception as error:
            self._report(error)
        atexit.unregister(self._finish)

    def _follow(self, host: str) -> None:
        actors = self._actors
        actors.check(self._cluster, self._gather)
        self.socket = actors.start(self._config, host, self._gather)
        unfinished = dict.fromkeys(actors.names, b"")
        while True:
            reports = self._gather([a.report.remote() for a in actors.handles], _SILENT_SECONDS)
            for name, (_, printed) in zip(actors.names, reports, strict=True):
                unfinished[name] = _relay(name, unfinished[name] + printed)
            statuses = [status for status, _ in reports]
            self._processes = dict(zip(actors.names, statuses, strict=True))
            if any(process.status is not None for process in statuses):
                return

    def _gather(self, calls: list[Any], seconds: float = _START_SECONDS) -> list[Any]:
        """It counts waits, not the clock, so a pause of this process proves nothing."""
        for _ in range(round(seconds / CHECK_SECONDS)):
            self._pause(0)
            if not ray.wait(calls, num_returns=len(calls), timeout=CHECK_SECONDS)[1]:
                break
        answers = []
        for name, call in zip(self._actors.names, calls, strict=True):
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


class _ActorGroup:
    """An actor for each worker, by rank, and then one for the scheduler, beside rank 0."""

    def __init__(self, placement: ReplicaPlacement) -> None:
        group, self._share, bundles = placement
        self.handles: list[Any] = []
        self.nodes = [node for _, node in (*bundles, bundles[0])]
        roles = [*(f"worker {rank}" for rank in range(len(bundles))), "scheduler"]
        self.names = [f"{r} on {node.host}" for r, node in zip(roles, self.nodes, strict=True)]
        reserved = {f"num_{self._share.resource.lower()}s": self._share.amount}
        for bundle, options in [*((index, reserved) for index, _ in bundles), (bundles[0][0], {})]:
            where = PlacementGroupSchedulingStrategy(group, bundle)
            actor = _RemoteActor.options(scheduling_strategy=where, **{"num_cpus": 0} | options)
            self.handles.append(actor.remote())

    def check(self, cluster: RayCluster, gather: Gather) -> None:
        own = version()
        try:
            versions = gather([a.version.remote() for a in self.handles])
        except ReplicaLost as loss:
            # With another release, or none, a node may not even be able to make an actor.
            if getattr(loss.__cause__, "actor_init_failed", False):
                raise OnwardError(f"every node needs {own}. {loss}") from loss
            raise
        for node, theirs in zip(self.nodes, versions, strict=True):
            if theirs != own:
                raise OnwardError(f"the node {node.host} has {theirs}, but the server has {own}")
        peers = list({node.id: node for node in self.nodes}.values())
        unreached = gather([a.out_of_reach.remote(peers) for a in self.handles])
        # A node that is cut off reaches the fewest.
        node, others = max(zip(self.nodes, unreached, strict=True), key=lambda pair: len(pair[1]))
        if others:
            cluster.avoid(node)
            raise ReplicaLost(f"the node {node.host} cannot reach {others[0].host}")

    def start(self, config: ReplicaConfig, host: str, gather: Gather) -> zmq.Socket[bytes]:
        """Returns the socket, at `host`, that the scheduler will connect to."""
        calls = [a.prepare.remote(node) for a, node in zip(self.handles, self.nodes, strict=True)]
        addresses: list[ProcessAddress] = gather(calls)
        *workers, scheduler = addresses
        at_home = [node.id == self.nodes[0].id for node in self.nodes]
        rendezvous = f"{addresses[0].folder}/ranks" if all(at_home) else addresses[0].rendezvous
        worker = replace(
            config.worker,
            model=_anchored(config.worker.model),
            draft_model=config.worker.draft_model and _anchored(config.worker.draft_model),
            catalogue=config.worker.catalogue and _anchored(config.worker.catalogue),
            pins=_pins(config.worker),
            device="cpu" if self._share.resource == "CPU" else config.worker.device,
        )
        rank, calls, peers = replace(worker.rank, rendezvous=rendezvous), [], {}
        for index, process in enumerate(workers):
            address = f"ipc://{process.folder}/worker" if at_home[index] else process.address
            own = replace(worker, address=address, rank=replace(rank, index=index))
            admitted, peers[address] = {address: scheduler.public_key}, process.public_key
            calls.append(self.handles[index].start_worker.remote(own, admitted, self._share))

        secret = curve.new_secret()
        with network.reserve_port(host) as port:
            server = network.tcp_address(port)
            socket = bind(server, curve.CurveKeys(secret, scheduler.public_key))
        try:
            plan = SchedulerConfig(server, tuple(peers), config.transport, rank)
            peers[server] = curve.public_key(secret)
            gather([*calls, self.handles[-1].start_scheduler.remote(plan, peers)])
        except BaseException:
            socket.close()
            raise
        return socket


def _anchored(name: str) -> str:
    """A path must be the same on every node, whatever their working directories."""
    return str(Path(name).absolute()) if is_local(name) else name


def _pins(worker: WorkerConfig) -> Pins:
    """Each node's cache may have another commit for a branch, so all take the server's."""
    if worker.pins.model or is_local(worker.model):
        return worker.pins
    return Pins(ModelFiles(worker.model, worker.revision).pin)


def _relay(name: str, printed: bytes) -> bytes:
    """Prints the whole lines, each as a terminal would leave it, and returns the rest."""
    *lines, rest = printed.split(b"\n")
    with suppress(OSError):
        for line in lines:
            shown = line.rstrip().rpartition(b"\r")[2].decode(errors="replace")
            sys.stderr.write(f"[{name}] {shown}\n")
    return rest
