"""What each running sequence repeats in every batch, kept as arrays so that a step only gathers."""

import numpy as np

from onward_protocol.arrays import I32, ceil_div
from onward_protocol.forward import PADDING_BLOCK
from onward_protocol.limits import WorkerInfo
from onward_protocol.sampling import SETTINGS, Sampling
from onward_scheduler.sequence import Sequence


class SlotTable:
    """A sequence's slot is its row here, and in the worker's table of sampled tokens."""

    def __init__(self, limits: WorkerInfo) -> None:
        rows, width = limits.max_num_seqs, ceil_div(limits.max_model_len, limits.block_size)
        self.free = list(reversed(range(rows)))
        self.block_tables = np.full((rows, width), PADDING_BLOCK, np.int32)
        self.reach = np.zeros(rows, np.int32)
        self.has_rules = np.zeros(rows, bool)
        self.vacated: list[int] = []
        """Slots whose grammars the worker has yet to be told to free."""
        self._block_size = limits.block_size
        self._settings = {name: np.zeros(rows, dtype) for name, (dtype, *_) in SETTINGS.items()}

    def assign(self, sequence: Sequence) -> None:
        sequence.slot = self.free.pop()
        self.write_blocks(sequence)
        self.has_rules[sequence.slot] = sequence.request.logits_processors is not None
        if (sampling := sequence.request.sampling) is not None:
            for name, column in self._settings.items():
                column[sequence.slot] = getattr(sampling, name)

    def write_blocks(self, sequence: Sequence, first: int = 0) -> None:
        ids = [block.id for block in sequence.blocks[first:]]
        self.block_tables[sequence.slot, first : first + len(ids)] = ids
        self.reach[sequence.slot] = min(len(sequence.blocks) * self._block_size, sequence.end)

    def vacate(self, sequence: Sequence) -> None:
        self.block_tables[sequence.slot, : len(sequence.blocks)] = PADDING_BLOCK
        self.free.append(sequence.slot)
        if (rules := sequence.request.logits_processors) and rules.grammar is not None:
            self.vacated.append(sequence.slot)

    def sampling(self, slots: I32, targets: I32) -> Sampling:
        settings = {name: column.take(slots) for name, column in self._settings.items()}
        return Sampling(targets=targets, slots=slots, **settings)
