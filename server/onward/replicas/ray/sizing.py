"""What each worker reserves on a cluster."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from onward.replicas.ray.network import Address

Resources = Mapping[str, float]


class Share(NamedTuple):
    resource: str
    amount: int


class Node(NamedTuple):
    id: str
    service: Address
    """Ray's own, on that node."""
    resources: Resources

    @property
    def host(self) -> str:
        return self.service[0]

    def holds(self, share: Share) -> int:
        return places([self.resources], share)


def places(nodes: Iterable[Resources], share: Share) -> int:
    return sum(int(resources.get(share.resource, 0) // share.amount) for resources in nodes)


def largest_share(nodes: list[Resources], resource: str, workers: int) -> Share | None:
    """One GPU each, or as many CPUs as there are for all alike. None if they do not fit."""
    most = 1 if resource == "GPU" else int(max((n.get(resource, 0) for n in nodes), default=0))
    shares = (Share(resource, amount) for amount in range(most, 0, -1))
    return next((share for share in shares if places(nodes, share) >= workers), None)
