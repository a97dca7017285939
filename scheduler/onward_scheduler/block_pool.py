"""Who holds each block of the KV cache.

The worker runs batches in order, so a block can be handed out again as soon as it is released,
even while a batch in flight still uses it.
"""

from collections import OrderedDict

from onward_protocol.arrays import ceil_div
from onward_protocol.limits import WorkerInfo
from onward_scheduler.prefix_cache import CachedBlock
from onward_scheduler.sequence import Sequence

_MOST_REMEMBERED = 1 << 14


class BlockPool:
    """A block is in use, idle (unused but in the prefix cache), free, or not yet touched."""

    def __init__(self, limits: WorkerInfo) -> None:
        self.used = 0
        self._limits = limits
        self._touched, self._resident = 0, limits.resident_blocks
        self._given_way = OrderedDict[int, None]()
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
                self._given_way[hash((block.parent.id, block.tokens.tobytes()))] = None
                if len(self._given_way) > _MOST_REMEMBERED:
                    self._given_way.popitem(last=False)
            block.unlink()
        else:
            self._touched += 1
            block = CachedBlock(self._touched)
        return self.hold(block)

    def note_miss(self, parent: CachedBlock, tokens: bytes, blocks: int) -> None:
        """A prompt needs `blocks` anew, from this one on. If it was cached, more memory pays."""
        if (key := hash((parent.id, tokens))) in self._given_way:
            del self._given_way[key]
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
