"""The prefix cache: a tree in which each block hangs under the one that precedes it.

Blocks are compared by their tokens and never by a hash, so a hit is always exact. An image or
an input embedding counts as tokens of its own.
"""

from array import array
from bisect import bisect_left, insort
from operator import attrgetter
from typing import NamedTuple, TypeAlias
from weakref import WeakValueDictionary

Tokens: TypeAlias = "array[int]"

_tokens_of = attrgetter("tokens")


class CachedBlock:
    """One page of the worker's KV cache. It is in the prefix cache while it has a parent."""

    __slots__ = ("__weakref__", "children", "id", "parent", "saved_state", "tokens", "users")

    def __init__(self, block_id: int) -> None:
        self.id = block_id
        self.users = 0
        self.parent: CachedBlock | None = None
        self.tokens: Tokens = array("i")
        self.children: list[CachedBlock] = []
        """Sorted by their tokens, and all different. Only a full block has any."""
        self.saved_state = 0
        """The id of a recurrent state saved at its end, if there is one."""

    def link(self, parent: "CachedBlock", tokens: Tokens) -> None:
        self.parent, self.tokens = parent, tokens
        insort(parent.children, self, key=_tokens_of)

    def unlink(self) -> None:
        if self.parent is not None:
            siblings = self.parent.children
            del siblings[bisect_left(siblings, self.tokens, key=_tokens_of)]
            self.parent, self.saved_state = None, 0

    def closest_child(self, tokens: Tokens) -> tuple["CachedBlock | None", int]:
        """The child that starts with the most of these tokens, and how many that is."""
        closest, longest = None, 0
        # In sorted order, nothing shares more with a key than one of its two neighbours.
        index = bisect_left(self.children, tokens, key=_tokens_of)
        for child in self.children[max(index - 1, 0) : index + 1]:
            if (shared := _shared_length(child.tokens, tokens)) > longest:
                closest, longest = child, shared
        return closest, longest


class Roots:
    """A tree for each cache scope, which lasts while a sequence or a cached block needs it."""

    def __init__(self) -> None:
        self.by_scope = WeakValueDictionary[str, CachedBlock]()

    def of(self, scope: str) -> CachedBlock:
        """A root is no page. Its id stands for the scope, even after the tree has gone."""
        return self.by_scope.setdefault(scope, CachedBlock(-abs(hash(scope))))


class Match(NamedTuple):
    blocks: list[CachedBlock]
    """Whole blocks to share."""
    source: CachedBlock | None
    """The block after those, to copy because only its first `copied` tokens match."""
    copied: int


def longest_match(root: CachedBlock, tokens: Tokens, block_size: int) -> Match:
    blocks: list[CachedBlock] = []
    parent = root
    while True:
        start = len(blocks) * block_size
        child, shared = parent.closest_child(tokens[start : start + block_size])
        if child is None or shared < block_size:
            return Match(blocks, child, shared)
        blocks.append(child)
        parent = child


def _shared_length(first: Tokens, second: Tokens) -> int:
    if first != second:
        for index, (one, other) in enumerate(zip(first, second, strict=False)):
            if one != other:
                return index
    return min(len(first), len(second))
