"""Gives sequences their slots and KV blocks, reusing what the prefix cache holds.

The worker runs batches in order, so a block can be handed out again as soon as it is released,
even while a batch in flight still uses it.
"""

from collections import OrderedDict

from onward_protocol.arrays import ceil_div
from onward_protocol.limits import WorkerInfo
from onward_scheduler.batch import Batch
from onward_scheduler.prefix_cache import CachedBlock, Roots, longest_match
from onward_scheduler.saved_states import SavedStates
from onward_scheduler.sequence import Sequence, SequenceSlots

_MAX_EVICTED_HASHES = 1 << 14


class BlockPool:
    """A block is in use, idle (unused but in the prefix cache), free, or not yet touched."""

    def __init__(self, limits: WorkerInfo) -> None:
        self.used = 0
        self._limits = limits
        self._touched, self._resident = 0, limits.resident_blocks
        self._evicted = OrderedDict[int, None]()
        """Hashes of the latest blocks to have left the prefix cache while memory lay untouched."""
        self._free: list[CachedBlock] = []
        # Least recently used first. Whoever holds a block holds its ancestors too and releases
        # them after it, so the first entry is always a leaf of the prefix cache.
        self._idle: OrderedDict[CachedBlock, None] = OrderedDict()

    @property
    def available(self) -> int:
        return self._limits.num_blocks - 1 - self.used

    def allocate(self) -> CachedBlock:
        """Prefers memory that is already resident: an untouched block costs the worker nothing."""
        all_touched = self._touched == self._limits.num_blocks - 1
        if self._free:
            block = self._free.pop()
        elif all_touched or (self._idle and self._touched >= self._resident):
            block, _ = self._idle.popitem(last=False)
            if block.parent and not all_touched:
                self._evicted[hash((block.parent.id, block.tokens.tobytes()))] = None
                if len(self._evicted) > _MAX_EVICTED_HASHES:
                    self._evicted.popitem(last=False)
            block.unlink()
        else:
            self._touched += 1
            block = CachedBlock(self._touched)
        return self.hold(block)

    def note_miss(self, parent: CachedBlock, tokens: bytes, blocks: int) -> None:
        """A prompt needs `blocks` anew, from this one on. If it was cached, more memory pays."""
        if (key := hash((parent.id, tokens))) in self._evicted:
            del self._evicted[key]
            self._resident = max(self._resident, self._touched) + blocks

    def hold(self, block: CachedBlock) -> CachedBlock:
        if not block.users:
            self.used += 1
            self._idle.pop(block, None)
        block.users += 1
        return block

    def release(self, block: CachedBlock) -> None:
        block.users -= 1
        if not block.users:
            self.used -= 1
            if block.parent is None:
                self._free.append(block)
            else:
                self._idle[block] = None

    def publish(self, sequence: Sequence) -> None:
        """Put what earlier batches wrote for this sequence in the prefix cache.

        A full block that is there already takes the place of the sequence's own.
        """
        size, blocks = self._limits.block_size, sequence.blocks
        written = min(sequence.computed, len(sequence.tokens))
        if written <= sequence.published:
            return
        for index in range(sequence.published // size, ceil_div(written, size)):
            block, parent = blocks[index], blocks[index - 1] if index else sequence.root
            tokens = sequence.contents(index * size, min((index + 1) * size, written))
            block.unlink()  # It may be there with fewer tokens.
            twin, shared = parent.closest_child(tokens)
            if twin is not None and shared == size:
                blocks[index] = self.hold(twin)
                self.release(block)
            elif shared < len(tokens):
                block.link(parent, tokens)
        sequence.published = written


class KVCacheManager:
    """The scheduler's picture of the worker's KV cache and slot table."""

    def __init__(self, limits: WorkerInfo) -> None:
        self.pool, self.roots = BlockPool(limits), Roots()
        self.slots = SequenceSlots(limits)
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
            # One step from now that block is a hit too, so a burst prefills its prefix once.
            return False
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
            pool.hold(source)  # Until the batch is sealed, so that it is no copy's destination.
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

    def seal(self, batch: Batch) -> None:
        """The batch has its block tables, so later ones may share and copy what it writes."""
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
