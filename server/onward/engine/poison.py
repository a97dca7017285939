"""Poison-request detection: finds the sequence that crashes replicas, and spares its batch."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field

from onward.engine.request import SequenceState

_CRASHES_TO_ISOLATE = 2
"""At the same token. A freeze or a kill counts as a crash; a lost node does not."""
_CRASHES_TO_FAIL = 3
_CRASHES_ALONE_TO_FAIL = 2
"""Of those, so many must have struck while it ran alone, at the same prefill chunk."""


@dataclass(slots=True)
class _CrashRecord:
    rows: int
    crashes: int = 0
    alone: Counter[int | None] = field(default_factory=Counter)
    """By the prefill chunk that it had reached."""


class PoisonDetector:
    """Isolated sequences run alone, one after another, until they get one row further.

    They do so on the successor of the replica that they were on, so the others serve on.
    """

    def __init__(self) -> None:
        self.pinned: dict[SequenceState, int] = {}
        """The only replica on which each may run for now. The isolated are among them."""
        self.isolated = defaultdict[int, list[SequenceState]](list)
        """By replica."""
        self.records: dict[SequenceState, _CrashRecord] = {}

    def crashed(self, replica: int, running: list[SequenceState]) -> list[SequenceState]:
        """Returns those that are now known to be poison."""
        poison = []
        for sequence in running:
            record = self.records.get(sequence)
            if record is None or record.rows != sequence.rows:
                record = self.records[sequence] = _CrashRecord(sequence.rows)
            record.crashes += 1
            record.alone[sequence.chunk_start] += len(running) == 1
            alone = record.alone[sequence.chunk_start]
            if record.crashes >= _CRASHES_TO_FAIL and alone >= _CRASHES_ALONE_TO_FAIL:
                poison.append(sequence)
            if record.crashes >= _CRASHES_TO_ISOLATE and sequence not in self.isolated[replica]:
                self.isolated[replica].append(sequence)
                self.pinned[sequence] = replica
        return poison

    def allows(self, sequence: SequenceState, replica: int) -> bool:
        if isolated := self.isolated[replica]:
            return sequence is isolated[0]
        return self.pinned.get(sequence, replica) == replica

    def is_isolated(self, sequence: SequenceState) -> bool:
        return sequence in self.pinned and sequence in self.isolated[self.pinned[sequence]]

    def clear(self, sequence: SequenceState) -> bool:
        """Returns whether it was isolated."""
        self.records.pop(sequence, None)
        if was_isolated := self.is_isolated(sequence):
            self.isolated[self.pinned[sequence]].remove(sequence)
        self.pinned.pop(sequence, None)
        return was_isolated

    def release(self, replica: int) -> None:
        """Its sequences may run elsewhere, where their crashes so far still count."""
        self.isolated[replica].clear()
        self.pinned = {sequence: home for sequence, home in self.pinned.items() if home != replica}
