"""Gives sequences their slots and blocks, reusing what the prefix cache holds."""

from onward_protocol.arrays import ceil_div
from onward_protocol.limits import WorkerInfo
from onward_scheduler.batch import Batch
from onward_scheduler.block_pool import BlockPool
from onward_scheduler.prefix_cache import CachedBlock, Roots, longest_match
from onward_scheduler.saved_states import SavedStates
from onward_scheduler.sequence import Sequence
from onward_scheduler.slots import SlotTable


class KVCacheManager:
    """The scheduler's picture of the worker's KV cache and slot table."""

    def __init__(self, limits: WorkerInfo) -> None:
        self.pool, self.roots = BlockPool(limits), Roots()
        self.slots = SlotTable(limits)
        self._block_size = limits.block_size
        self._caches_prefixes = limits.batching.caches_prefixes
        self._saved = SavedStates(limits) if limits.num_states and self._caches_prefixes else None
        self._prefilling: list[Sequence] = []
        self._upcoming: set[tuple[CachedBlock, bytes]] = set()

    def admit(self, sequence: Sequence, batch: Batch, spare_blocks: int) -> bool:
        """Find room for every known token, if that leaves `spare_blocks` for others to grow."""
        if not self.slots.free:
            return False
        pool, size = self.pool, self._block_size
        # A cached position yields no logits, so the match ends before the first wanted row.
        reusable = sequence.contents(0, sequence.next_row if self._caches_prefixes else 0)
        shared, source, copied = longest_match(sequence.root, reusable, size)
        missing = self._next(sequence, shared)
        if len(reusable) // size > len(shared) and missing in self._upcoming:
            return False  # One step from now, that block is a hit too.
        matched = len(shared)
        if self._saved:
            shared, source = self._saved.usable(shared), None
            stateless = range(len(shared) * size, matched * size)
            if self._saved.is_coming(sequence, stateless, self._prefilling):
                return False
        fresh = ceil_div(sequence.known, size) - len(shared)
        left = pool.available - fresh - sum(not block.users for block in shared) - spare_blocks
        if left < 0:
            return False
        pool.note_miss(*missing, fresh)
        sequence.blocks = [pool.hold(block) for block in shared]
        sequence.computed = sequence.published = len(shared) * size
        if source is not None and (left or source.users):
            pool.hold(source)  # Until the batch is closed, so that it is no copy's destination.
            sequence.blocks.append(pool.allocate())
            batch.copies.append((source, sequence.blocks[-1]))
            sequence.computed += copied
            fresh -= 1
        sequence.blocks += [pool.allocate() for _ in range(fresh)]
        self.slots.assign(sequence)
        if self._saved:
            self._saved.resume(sequence, matched, batch)
        return True

    def note_prefill(self, sequence: Sequence) -> None:
        """The batch being built is about to compute some of this sequence's prompt."""
        self._prefilling.append(sequence)
        full = sequence.blocks[: sequence.computed // self._block_size]
        self._upcoming.add(self._next(sequence, full))

    def close(self, batch: Batch) -> None:
        """The batch is built, so later ones may share and copy what it writes."""
        for source, _ in batch.copies:
            self.pool.release(source)
        for sequence in self._prefilling:
            self._publish(sequence)
            if self._saved:
                self._saved.save(sequence, batch)
        self._prefilling.clear()
        self._upcoming.clear()

    def grow(self, sequence: Sequence) -> None:
        self._publish(sequence)
        sequence.blocks.append(self.pool.allocate())
        self.slots.write_blocks(sequence, len(sequence.blocks) - 1)

    def release(self, sequence: Sequence) -> None:
        self._publish(sequence)
        self.slots.vacate(sequence)
        while sequence.blocks:
            self.pool.release(sequence.blocks.pop())

    def _publish(self, sequence: Sequence) -> None:
        if not self._caches_prefixes:
            return
        first = sequence.published // self._block_size
        self.pool.publish(sequence)
        self.slots.write_blocks(sequence, first)

    def _next(self, sequence: Sequence, blocks: list[CachedBlock]) -> tuple[CachedBlock, bytes]:
        """Names the contents of the block that follows `blocks` in this sequence."""
        start = len(blocks) * self._block_size
        tokens = sequence.contents(start, start + self._block_size)
        return blocks[-1] if blocks else sequence.root, tokens.tobytes()
