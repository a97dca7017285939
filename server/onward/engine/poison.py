"""Finds the sequence that crashes replicas, without failing those that ran beside it."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from onward.engine.ticket import SequenceState

_SUSPICIOUS_CRASHES = 2
_GUILTY_CRASHES = 3
_GUILTY_CRASHES_ALONE = 2


@dataclass(slots=True)
class _Record:
    rows: int
    crashes: int = 0
    alone: Counter[int | None] = field(default_factory=Counter)
    """By the piece of its prompt that it had reached."""


class PoisonDetector:
    """Suspects run one at a time, with nothing beside them, until they get one row further.

    They do so on the successor of the replica that they were on, so the others serve on.
    """

    def __init__(self) -> None:
        self.held: dict[SequenceState, int] = {}
        """The only replica on which each may run for now. Suspects are among them."""
        self.suspects = defaultdict[int, list[SequenceState]](list)
        """By replica."""
        self._records: dict[SequenceState, _Record] = {}

    def crashed(self, replica: int, running: list[SequenceState]) -> list[SequenceState]:
        """Returns the guilty."""
        guilty = []
        for ticket in running:
            record = self._records.get(ticket)
            if record is None or record.rows != ticket.rows:
                record = self._records[ticket] = _Record(ticket.rows)
            record.crashes += 1
            record.alone[ticket.chunk_start] += len(running) == 1
            alone = record.alone[ticket.chunk_start]
            if record.crashes >= _GUILTY_CRASHES and alone >= _GUILTY_CRASHES_ALONE:
                guilty.append(ticket)
            if record.crashes >= _SUSPICIOUS_CRASHES and ticket not in self.suspects[replica]:
                self.suspects[replica].append(ticket)
                self.held[ticket] = replica
        return guilty

    def allows(self, ticket: SequenceState, replica: int) -> bool:
        if suspects := self.suspects[replica]:
            return ticket is suspects[0]
        return self.held.get(ticket, replica) == replica

    def is_suspect(self, ticket: SequenceState) -> bool:
        return ticket in self.held and ticket in self.suspects[self.held[ticket]]

    def clear(self, ticket: SequenceState) -> bool:
        """Returns whether it was a suspect."""
        self._records.pop(ticket, None)
        if suspected := self.is_suspect(ticket):
            self.suspects[self.held[ticket]].remove(ticket)
        self.held.pop(ticket, None)
        return suspected

    def release(self, replica: int) -> None:
        """Its tickets may run elsewhere, where their crashes so far still count."""
        self.suspects[replica].clear()
        self.held = {ticket: home for ticket, home in self.held.items() if home != replica}
