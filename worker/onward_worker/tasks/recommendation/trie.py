"""The items' tokens as a tree, in two flat arrays for each level.

Items are sorted by their tokens, so a node is the range of places whose items share a prefix. Those
that end at the node come first in it, in the order of the file.
"""

from typing import NamedTuple

import numpy as np

from onward_protocol.arrays import I32, U8
from onward_protocol.beams import Indices

_ENDED = -1


class Nodes(NamedTuple):
    starts: I32
    stops: I32

    def take(self, indices: Indices) -> "Nodes":
        return Nodes(self.starts[indices], self.stops[indices])


class Trie:
    def __init__(self, tokens: I32, lengths: U8) -> None:
        """`tokens` has those of every item, one item after another."""
        size, self.depth = len(lengths), int(lengths.max())
        offsets = lengths.cumsum(dtype=np.int64) - lengths

        def column(level: int) -> I32:
            values: I32 = tokens.take(offsets + level, mode="clip")
            values[lengths <= level] = _ENDED
            return values[self.items]

        self.items: I32 = np.arange(size, dtype=np.int32)
        """The item at each place."""
        for level in reversed(range(self.depth)):
            self.items = self.items[column(level).argsort(kind="stable")]
        self._tokens: list[I32] = []
        self._starts: list[I32] = []
        """Each level's ends with `size`, and the last level has nothing else."""
        is_new = np.arange(size) == 0
        for level in range(self.depth + 1):
            values = column(level)
            is_new[1:] |= values[1:] != values[:-1]
            starts = np.flatnonzero(is_new & (values != _ENDED))
            self._tokens.append(values[starts])
            self._starts.append(np.append(starts, size).astype(np.int32))

    def root(self) -> Nodes:
        return Nodes(np.zeros(1, np.int32), np.full(1, len(self.items), np.int32))

    def children(self, nodes: Nodes, length: int) -> tuple[Indices, I32, Nodes]:
        """Of nodes whose prefixes have this length: each child's parent, token and range."""
        starts = self._starts[length]
        first = starts.searchsorted(nodes.starts)
        counts = starts.searchsorted(nodes.stops) - first
        parents = np.arange(len(counts)).repeat(counts)
        children = np.arange(len(parents)) + (first + counts - counts.cumsum())[parents]
        stops = np.minimum(starts[children + 1], nodes.stops[parents])
        return parents, self._tokens[length][children], Nodes(starts[children], stops)

    def split(self, nodes: Nodes, length: int) -> tuple[Nodes, Nodes]:
        """Into the items that have this length, and the longer ones."""
        starts = self._starts[length]
        middles = np.minimum(starts[starts.searchsorted(nodes.starts)], nodes.stops)
        return Nodes(nodes.starts, middles), Nodes(middles, nodes.stops)
