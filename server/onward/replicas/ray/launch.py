"""Starts a replica's processes at the places that Ray has found, and connects them."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import zmq
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from onward.replicas.launcher import bind
from onward.replicas.ray import network
from onward.replicas.ray.actor import ProcessActor, Site, version
from onward.replicas.ray.placement import Cluster, Placement
from onward.replicas.replica import ReplicaConfig, ReplicaLost
from onward_protocol.control import WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles
from onward_protocol.limits import Pins
from onward_protocol.requests import SchedulerConfig
from onward_protocol.transport import curve

Gather = Callable[[list[Any]], list[Any]]
"""Waits for a call to each keeper, in their order."""

_RemoteKeeper: Any = ray.remote(ProcessActor)


class Launch:
    """A keeper for each worker, by rank, and then one for the scheduler, beside rank 0."""

    def __init__(self, placement: Placement) -> None:
        group, self._share, bundles = placement
        self.keepers: list[Any] = []
        self.nodes = [node for _, node in (*bundles, bundles[0])]
        roles = [*(f"worker {rank}" for rank in range(len(bundles))), "scheduler"]
        self.names = [f"{r} on {node.host}" for r, node in zip(roles, self.nodes, strict=True)]
        reserved = {f"num_{self._share.resource.lower()}s": self._share.amount}
        for bundle, options in [*((index, reserved) for index, _ in bundles), (bundles[0][0], {})]:
            where = PlacementGroupSchedulingStrategy(group, bundle)
            actor = _RemoteKeeper.options(scheduling_strategy=where, **{"num_cpus": 0} | options)
            self.keepers.append(actor.remote())

    def check(self, cluster: Cluster, gather: Gather) -> None:
        own = version()
        try:
            versions = gather([k.version.remote() for k in self.keepers])
        except ReplicaLost as loss:
            # With another release, or none, a node may not even be able to make a keeper.
            if getattr(loss.__cause__, "actor_init_failed", False):
                raise OnwardError(f"every node needs {own}. {loss}") from loss
            raise
        for node, theirs in zip(self.nodes, versions, strict=True):
            if theirs != own:
                raise OnwardError(f"the node {node.host} has {theirs}, but the server has {own}")
        peers = list({node.id: node for node in self.nodes}.values())
        unreached = gather([k.out_of_reach.remote(peers) for k in self.keepers])
        # A node that is cut off reaches the fewest.
        node, others = max(zip(self.nodes, unreached, strict=True), key=lambda pair: len(pair[1]))
        if others:
            cluster.shun(node)
            raise ReplicaLost(f"the node {node.host} cannot reach {others[0].host}")

    def start(self, config: ReplicaConfig, host: str, gather: Gather) -> zmq.Socket[bytes]:
        """Returns the socket, at `host`, that the scheduler will connect to."""
        calls = [k.prepare.remote(node) for k, node in zip(self.keepers, self.nodes, strict=True)]
        sites: list[Site] = gather(calls)
        *workers, scheduler = sites
        at_home = [node.id == self.nodes[0].id for node in self.nodes]
        rendezvous = f"{sites[0].folder}/ranks" if all(at_home) else sites[0].rendezvous
        worker = replace(
            config.worker,
            model=_anchored(config.worker.model),
            draft_model=config.worker.draft_model and _anchored(config.worker.draft_model),
            catalogue=config.worker.catalogue and _anchored(config.worker.catalogue),
            pins=_pins(config.worker),
            device="cpu" if self._share.resource == "CPU" else config.worker.device,
        )
        rank, calls, peers = replace(worker.rank, rendezvous=rendezvous), [], {}
        for index, site in enumerate(workers):
            address = f"ipc://{site.folder}/worker" if at_home[index] else site.address
            own = replace(worker, address=address, rank=replace(rank, index=index))
            admitted, peers[address] = {address: scheduler.public_key}, site.public_key
            calls.append(self.keepers[index].start_worker.remote(own, admitted, self._share))

        secret = curve.new_secret()
        with network.reserve_port(host) as port:
            server = network.tcp_address(port)
            socket = bind(server, curve.CurveKeys(secret, scheduler.public_key))
        try:
            plan = SchedulerConfig(server, tuple(peers), config.transport, rank)
            peers[server] = curve.public_key(secret)
            gather([*calls, self.keepers[-1].start_scheduler.remote(plan, peers)])
        except BaseException:
            socket.close()
            raise
        return socket


def _anchored(name: str) -> str:
    """A path must be the same on every node, whatever their working directories."""
    return str(Path(name).absolute()) if Path(name).exists() else name


def _pins(worker: WorkerConfig) -> Pins:
    """Each node's cache may have another commit for a branch, so all take the server's."""
    if worker.pins.model or Path(worker.model).is_dir():
        return worker.pins
    return Pins(ModelFiles(worker.model, worker.revision).pin)
