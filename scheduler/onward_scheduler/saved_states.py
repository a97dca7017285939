"""Prefix caching for models with recurrent layers.

Cached blocks help only up to one whose end has a saved state. A prompt's state is saved at its last
block boundary, for the next turn of a chat, and where it leaves the cached blocks, for the next
prompt that shares them. The worker runs batches in order, so no saved state needs holding.
"""

from collections import OrderedDict

from onward_protocol.limits import WorkerInfo
from onward_scheduler.batch import Batch
from onward_scheduler.prefix_cache import CachedBlock
from onward_scheduler.sequence import Sequence


class SavedStates:
    def __init__(self, limits: WorkerInfo) -> None:
        self._block_size = limits.block_size
        ids = range(1 + limits.max_num_seqs, limits.num_states)
        self._owners = OrderedDict[int, CachedBlock | None].fromkeys(ids)
        """Least recently used first."""

    def usable(self, matched: list[CachedBlock]) -> list[CachedBlock]:
        ends = (index + 1 for index, block in enumerate(matched) if block.saved_state)
        return matched[: max(ends, default=0)]

    def is_coming(self, sequence: Sequence, span: range, prefilling: list[Sequence]) -> bool:
        """Whether one of these is on its way to saving the state that ends a block of `span`."""
        return any(
            other.root is sequence.root and other.contents(0, point) == sequence.contents(0, point)
            for other in prefilling
            for point in other.save_points
            if point - 1 in span
        )

    def resume(self, sequence: Sequence, matched: int, batch: Batch) -> None:
        """The sequence has just been admitted, and `matched` of its blocks were in the cache."""
        size = self._block_size
        if sequence.computed:
            saved = sequence.blocks[sequence.computed // size - 1].saved_state
            self._owners.move_to_end(saved)
            batch.restores.append((saved, sequence.state_id))
        wanted = {matched * size, (sequence.known - 1) // size * size}
        sequence.save_points = sorted(point for point in wanted if point > sequence.computed)

    def save(self, sequence: Sequence, batch: Batch) -> None:
        """The batch prefills some of the sequence's prompt, whose blocks have been published."""
        if sequence.save_points[:1] != [sequence.computed]:
            return
        block = sequence.blocks[sequence.save_points.pop(0) // self._block_size - 1]
        if not block.saved_state and len(batch.saves) < len(self._owners):
            state = self._least_useful()
            if (former := self._owners.pop(state)) and former.saved_state == state:
                former.saved_state = 0
            self._owners[state], block.saved_state = block, state
            batch.saves.append((sequence.state_id, state))

    def _least_useful(self) -> int:
        """First one whose block has left the cache: its memory is resident, and holds nothing."""
        lost = (
            state for state, block in self._owners.items() if block and block.saved_state != state
        )
        return next(lost, next(iter(self._owners)))
