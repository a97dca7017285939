"""Joins a Ray cluster, and finds room on it for each replica."""

import itertools
import logging
import re
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup

from onward.replicas.ray import network
from onward.replicas.ray.sizing import RayNode, WorkerResources, count_shares, largest_share
from onward_protocol.errors import OnwardError

_ROUND_SECONDS = 5
_GROWTH_SECONDS = 60
"""For a cluster that has never held the server's workers. One that has is waited for."""
_AVOIDED_SECONDS = 60
_POLL_SECONDS = 0.05

_log = logging.getLogger("onward")


class ReplicaPlacement(NamedTuple):
    group: PlacementGroup
    share: WorkerResources
    bundles: list[tuple[int, RayNode]]
    """By rank. Neighbouring ranks, which exchange the most, share a node."""


class RayCluster:
    """One for all of a server's replicas. Its methods block."""

    def __init__(self, address: str, device: str, size: int, replicas: int) -> None:
        """Each replica has `size` workers."""
        if not (parts := re.fullmatch(r"([\w.-]+):(\d{1,5})", address)) or int(parts[2]) >> 16:
            raise OnwardError(f"--ray-address takes the HOST:PORT of Ray's head, not {address}")
        self._head, self._size, self._workers = (parts[1], int(parts[2])), size, size * replicas
        self._resource = {"auto": None, "cpu": "CPU"}.get(device, "GPU")
        self._joining = threading.Lock()
        self._has_sufficed = False
        self._avoided_until: dict[str, float] = {}

    def join(self) -> str:
        """Returns this node's own address."""
        address = "{}:{}".format(*self._head)
        with self._joining:
            if not ray.is_initialized():
                if network.silent([self._head]):  # Ray would keep trying for minutes.
                    raise OnwardError(f"no Ray cluster answers at {address}")
                try:
                    ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
                except (ConnectionError, RuntimeError, ray.exceptions.RayError) as error:
                    advice = "the server must run on one of its nodes, with the same Ray"
                    raise OnwardError(f"cannot join Ray at {address}; {advice}: {error}") from error
        return str(ray.util.get_node_ip_address())

    def avoid(self, node: RayNode) -> None:
        """For a node that answers the server, but not its peers."""
        self._avoided_until[node.id] = time.monotonic() + _AVOIDED_SECONDS

    @contextmanager
    def place(self, pause: Callable[[float], None]) -> Iterator[ReplicaPlacement]:
        """Room for one replica. It waits by calling `pause`, which may raise."""
        started, said = time.monotonic(), ""
        for attempt in itertools.count():
            known = _nodes()
            usable = self._usable(known)
            # At first, Ray may still count what a predecessor held.
            share = self._choose_share(usable, from_free=attempt > 0)
            shortage = self._shortage(usable, share.resource)
            may_start = self._has_sufficed = self._has_sufficed or not shortage
            # Even a group that cannot fit tells an autoscaler what is wanted.
            with _reserve(share, self._size, avoided=known.keys() - usable.keys()) as group:
                deadline = time.monotonic() + _ROUND_SECONDS
                while not (may_start and _bundles(group)) and time.monotonic() < deadline:
                    pause(_POLL_SECONDS)
                if _nodes().keys() - known.keys():
                    continue  # The shares may now be larger.
                if may_start and (bundles := _bundles(group)):
                    self._resource = share.resource
                    yield ReplicaPlacement(
                        group, share, [(index, known[at]) for at, index in bundles]
                    )
                    return
            if not may_start and time.monotonic() - started > _GROWTH_SECONDS:
                raise OnwardError(f"{shortage}: add nodes, or lower the parallel sizes")
            if (news := shortage or f"the Ray cluster has too few free {share.resource}s") != said:
                _log.warning("%s; waiting", said := news)

    def _usable(self, nodes: dict[str, RayNode]) -> dict[str, RayNode]:
        """Ray goes on placing work on a lost node for half a minute or more."""
        silent, now = network.silent([node.service for node in nodes.values()]), time.monotonic()
        return {
            node.id: node
            for node in nodes.values()
            if node.service not in silent and self._avoided_until.get(node.id, 0) < now
        }

    def _choose_share(self, nodes: dict[str, RayNode], *, from_free: bool) -> WorkerResources:
        totals = [node.resources for node in nodes.values()]
        resource = self._resource or (
            "GPU" if count_shares(totals, WorkerResources("GPU", 1)) else "CPU"
        )
        share = largest_share(totals, resource, self._workers) or WorkerResources(resource, 1)
        if from_free:
            free = [left for id_, left in available_resources_per_node().items() if id_ in nodes]
            return min(share, largest_share(free, resource, self._size) or share)
        return share

    def _shortage(self, nodes: dict[str, RayNode], resource: str) -> str | None:
        present = count_shares(
            (node.resources for node in nodes.values()), WorkerResources(resource, 1)
        )
        if present >= self._workers:
            return None
        return f"{self._workers} workers need a {resource} each, and the Ray cluster has {present}"


def _nodes() -> dict[str, RayNode]:
    return {
        n["NodeID"]: RayNode(
            n["NodeID"], (n["NodeManagerAddress"], n["NodeManagerPort"]), n["Resources"]
        )
        for n in ray.nodes()
        if n["Alive"]
    }


@contextmanager
def _reserve(share: WorkerResources, size: int, avoided: set[str]) -> Iterator[PlacementGroup]:
    selector = {"ray.io/node-id": f"!in({','.join(avoided)})"} if avoided else {}
    group = ray.util.placement_group(
        [{share.resource: share.amount}] * size, "PACK", bundle_label_selector=[selector] * size
    )
    try:
        yield group
    finally:
        ray.util.remove_placement_group(group)


def _bundles(group: PlacementGroup) -> list[tuple[str, int]]:
    """Each one's node and index, by node. Empty until the group is placed."""
    table = ray.util.placement_group_table(group)
    if table["state"] != "CREATED":
        return []
    return sorted((node, index) for index, node in table["bundles_to_node_id"].items())
