"""The items that may be recommended, in flat arrays: a million objects would take a gigabyte."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np

from onward_protocol.arrays import I32, U8
from onward_protocol.beams import Indices
from onward_protocol.errors import OnwardError
from onward_worker.tasks.recommendation.catalogue_file import (
    CatalogueLineError,
    Id,
    Item,
    read_items,
)

_ENDED = -1

_FAULTS_SHOWN = 10


class Nodes(NamedTuple):
    starts: I32
    stops: I32

    def take(self, indices: Indices) -> "Nodes":
        return Nodes(self.starts[indices], self.stops[indices])


class Trie:
    """The items' tokens as a tree, in two flat arrays for each level.

    Items are sorted by their tokens, so a node is the range of places whose items share a prefix.
    Those that end at the node come first in it, in the order of the file.
    """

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


class Catalogue:
    """The ids 12 and "12" name the same item, since CSV cannot tell them apart."""

    def __init__(self, items: Iterable[Item | CatalogueLineError]) -> None:
        self._texts, self._bounds, self._is_number = bytearray(), array("q", [0]), bytearray()
        lines, tokens, lengths = array("i"), array("i"), bytearray()
        faults: list[CatalogueLineError] = []
        for item in items:
            if isinstance(item, CatalogueLineError):
                faults.append(item)
                if len(faults) > _FAULTS_SHOWN:
                    break
                continue
            line, item_id, own_tokens = item
            self._texts += str(item_id).encode()
            self._bounds.append(len(self._texts))
            self._is_number.append(isinstance(item_id, int))
            lines.append(line)
            tokens.fromlist(own_tokens)
            lengths.append(len(own_tokens))
        if not lines:
            raise OnwardError(_list_first(faults) or "it has no items")
        self.trie = Trie(np.frombuffer(tokens, np.int32), np.frombuffer(lengths, np.uint8))
        del tokens  # It need not add to the peak of memory.
        self.depth = self.trie.depth
        """The tokens in the longest item."""
        self._index()
        faults += islice(self._duplicates(lines), _FAULTS_SHOWN + 1)
        if faults:
            raise OnwardError(_list_first(faults))

    def __len__(self) -> int:
        return len(self._is_number)

    def id_at(self, place: int) -> Id:
        item = self.trie.items[place]
        return int(self._text(item)) if self._is_number[item] else self._text(item)

    def places_of(self, ids: Iterable[Id]) -> I32:
        """In the trie, sorted and distinct. Unknown ids have none."""
        return np.unique(self._places[list(self._find(list(map(str, ids))))])

    def _index(self) -> None:
        items = np.arange(len(self), dtype=np.int32)
        self._places = np.empty_like(items)
        self._places[self.trie.items] = items
        self._hashes = np.fromiter(map(hash, map(self._text, range(len(self)))), np.int64)
        self._hashed = self._hashes.argsort(kind="stable").astype(np.int32)
        self._hashes.sort()

    def _duplicates(self, lines: Sequence[int]) -> Iterator[CatalogueLineError]:
        for item in np.sort(self._hashed[1:][self._hashes[1:] == self._hashes[:-1]]):
            if (first := next(self._find([text := self._text(item)]))) != item:
                yield CatalogueLineError(
                    lines[item], f"the id {text!r:.100} is also on line {lines[first]}"
                )

    def _text(self, item: int) -> str:
        return self._texts[self._bounds[item] : self._bounds[item + 1]].decode()

    def _find(self, texts: list[str]) -> Iterator[int]:
        """The items that have these ids."""
        hashes = np.array(list(map(hash, texts)), np.int64)
        starts, stops = (
            self._hashes.searchsorted(hashes),
            self._hashes.searchsorted(hashes, "right"),
        )
        return (
            item
            for text, start, stop in zip(texts, starts.tolist(), stops.tolist(), strict=True)
            for item in self._hashed[start:stop].tolist()
            if self._text(item) == text
        )


def _list_first(faults: list[CatalogueLineError]) -> str:
    first = sorted(faults, key=lambda fault: fault.line)[:_FAULTS_SHOWN]
    more = ". Later lines have faults too" if len(faults) > len(first) else ""
    return ". ".join(map(str, first)) + more


def load_catalogue(path: str, vocab_size: int, copy: str | None = None) -> Catalogue:
    try:
        return Catalogue(read_items(Path(copy or path), vocab_size))
    except OSError as error:
        raise OnwardError(f"cannot read the catalogue {path}: {error.strerror}") from None
    except OnwardError as error:
        raise OnwardError(f"cannot use the catalogue {path}: {error}") from None
