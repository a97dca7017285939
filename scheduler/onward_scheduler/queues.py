"""Who goes next: tenants take turns, and each serves its own requests by priority, then age."""

from bisect import bisect_left, insort
from dataclasses import dataclass, field
from operator import attrgetter

from onward_scheduler.sequence import Sequence

_MAX_TURNS_MISSED = 64
"""Others may pass a prompt that does not fit for so many turns, once its tenant runs nothing."""
_order = attrgetter("order")


@dataclass(slots=True)
class _TenantQueue:
    last_turn: float
    running: int = 0
    waiting: list[Sequence] = field(default_factory=list)


class TenantQueues:
    def __init__(self) -> None:
        self.waiting = 0
        self._tenants: dict[str, _TenantQueue] = {}
        self._turns = 0

    def enqueue(self, sequence: Sequence) -> None:
        # A new tenant goes before the tenant just served, but cannot starve those that waited.
        tenant = self._tenants.setdefault(sequence.tenant, _TenantQueue(self._turns - 0.5))
        insort(tenant.waiting, sequence, key=_order)
        self.waiting += 1

    def remove(self, sequence: Sequence) -> None:
        """One that is waiting."""
        waiting = self._tenants[sequence.tenant].waiting
        del waiting[bisect_left(waiting, sequence.order, key=_order)]
        self.waiting -= 1
        self._forget_if_idle(sequence.tenant)

    def start(self, sequence: Sequence) -> None:
        self._tenants[sequence.tenant].running += 1
        self.remove(sequence)

    def stop(self, sequence: Sequence) -> None:
        self._tenants[sequence.tenant].running -= 1
        self._forget_if_idle(sequence.tenant)

    def heads(self) -> list[Sequence]:
        return [tenant.waiting[0] for tenant in self._tenants.values() if tenant.waiting]

    def behind(self, started: Sequence) -> list[Sequence]:
        """Its tenant's new head, if there is one."""
        return self._tenants[started.tenant].waiting[:1]

    def is_starving(self, sequence: Sequence) -> bool:
        """Whether others should stop passing it, so that room for it can come free."""
        tenant = self._tenants[sequence.tenant]
        return not tenant.running and self._turns - tenant.last_turn > _MAX_TURNS_MISSED

    def next_up(self, candidates: list[Sequence]) -> Sequence:
        return min(candidates, key=lambda s: (self._tenants[s.tenant].last_turn, s.order))

    def note_turn(self, sequence: Sequence) -> None:
        self._turns += 1
        self._tenants[sequence.tenant].last_turn = self._turns

    def preemption_victim(self, running: list[Sequence]) -> Sequence:
        """The least urgent and youngest sequence of the tenant that runs most."""
        return max(running, key=lambda s: (self._tenants[s.tenant].running, s.order))

    def running(self, tenant: str) -> int:
        return self._tenants[tenant].running

    def _forget_if_idle(self, name: str) -> None:
        if not (self._tenants[name].running or self._tenants[name].waiting):
            del self._tenants[name]
