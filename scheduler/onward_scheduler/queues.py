"""Who goes next: tenants take turns, and each serves its own requests by priority, then age."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from onward_scheduler.sequence import Sequence

_rank = attrgetter("rank")


@dataclass(slots=True)
class _Tenant:
    last_turn: float
    running: int = 0
    waiting: list[Sequence] = field(default_factory=list)


class Queues:
    def __init__(self) -> None:
        self.waiting = 0
        self._tenants: dict[str, _Tenant] = {}
        self._turns = 0

    def enqueue(self, sequence: Sequence) -> None:
        # A newcomer goes before the tenant just served, but cannot starve those that waited.
        tenant = self._tenants.setdefault(sequence.tenant, _Tenant(self._turns - 0.5))
        insort(tenant.waiting, sequence, key=_rank)
        self.waiting += 1

    def start(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.tenant]
        del tenant.waiting[bisect_left(tenant.waiting, sequence.rank, key=_rank)]
        tenant.running += 1
        self.waiting -= 1

    def stop(self, sequence: Sequence) -> None:
        tenant = self._tenants[sequence.tenant]
        tenant.running -= 1
        if not (tenant.running or tenant.waiting):
            del self._tenants[sequence.tenant]

    def heads(self) -> list[Sequence]:
        return [tenant.waiting[0] for tenant in self._tenants.values() if tenant.waiting]

    def next_up(self, candidates: list[Sequence]) -> Sequence:
        return min(candidates, key=lambda s: (self._tenants[s.tenant].last_turn, s.rank))

    def note_turn(self, sequence: Sequence) -> None:
        self._turns += 1
        self._tenants[sequence.tenant].last_turn = self._turns

    def first_to_yield(self, running: list[Sequence]) -> Sequence:
        return max(running, key=lambda s: (self._tenants[s.tenant].running, s.rank))
