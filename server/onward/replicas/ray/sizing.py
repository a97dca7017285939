"""What each worker reserves on a cluster."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onward.replicas.ray.network import Address

Resources = Mapping[str, float]


class WorkerResources(NamedTuple):
    resource: str
    amount: int


class RayNode(NamedTuple):
    id: str
    service: Address
    """Ray's own, on that node."""
    resources: Resources

    @property
    def host(self) -> str:
        return self.service[0]

    def holds(self, share: WorkerResources) -> int:
        return count_shares([self.resources], share)


def count_shares(nodes: Iterable[Resources], share: WorkerResources) -> int:
    return sum(int(resources.get(share.resource, 0) // share.amount) for resources in nodes)


def largest_share(nodes: list[Resources], resource: str, workers: int) -> WorkerResources | None:
    """One GPU each, or as many CPUs as there are for all alike. None if they do not fit."""
    largest = 1 if resource == "GPU" else int(max((n.get(resource, 0) for n in nodes), default=0))
    shares = (WorkerResources(resource, amount) for amount in range(largest, 0, -1))
    return next((share for share in shares if count_shares(nodes, share) >= workers), None)
