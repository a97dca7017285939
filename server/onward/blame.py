"""Finds the sequence that crashes replicas, without failing those that ran beside it."""

from collections import Counter
from dataclasses import dataclass, field

from onward.ticket import Ticket

_SUSPICIOUS_CRASHES = 2
_GUILTY_CRASHES = 3
_GUILTY_CRASHES_ALONE = 2


@dataclass(slots=True)
class _Record:
    rows: int
    crashes: int = 0
    alone: Counter[int | None] = field(default_factory=Counter)
    """By the piece of its prompt that it had reached."""


class Blame:
    """Suspects run one at a time, with nothing beside them, until they get one row further."""

    def __init__(self) -> None:
        self.suspects: list[Ticket] = []
        self._records: dict[Ticket, _Record] = {}

    def crashed(self, running: list[Ticket]) -> list[Ticket]:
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
            elif record.crashes >= _SUSPICIOUS_CRASHES and ticket not in self.suspects:
                self.suspects.append(ticket)
        return guilty

    def clear(self, ticket: Ticket) -> bool:
        """Returns whether it was a suspect."""
        self._records.pop(ticket, None)
        if suspected := ticket in self.suspects:
            self.suspects.remove(ticket)
        return suspected
