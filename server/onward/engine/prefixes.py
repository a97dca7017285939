"""A prompt as a few hashes, and a bounded memory of those that one cache has seen."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Container
from typing import NamedTuple

from onward_protocol.requests import Submit

_SHORTEST = 64
"""A chat template's opening is no reason to prefer a replica."""
_LEAST_GROWTH = 32
_MOST_PREFIXES = 1 << 15


class Prefix(NamedTuple):
    digest: int
    """Of its cache scope, tokens and images. A collision costs only a cache miss."""
    length: int
    growth: int
    """Over the one before."""


def prefixes_of(request: Submit) -> list[Prefix]:
    """Shortest first. Each is a sixteenth longer than the last, so a million tokens have 140."""
    prefixes, media = [], list(reversed(request.media))
    digest, start, end = hash(request.cache_scope), 0, _SHORTEST
    while end <= len(request.prompt):
        while media and media[-1].offset < end:
            digest = hash((digest, media.pop().digest))
        digest = hash((digest, request.prompt[start:end].tobytes()))
        prefixes.append(Prefix(digest, end, end - start))
        start, end = end, end + max(end // 16, _LEAST_GROWTH)
    return prefixes


def longest_among(prefixes: list[Prefix], known: Container[Prefix]) -> int:
    """In tokens. With any prefix, `known` must hold all the shorter ones."""
    count = bisect_left(prefixes, True, key=lambda prefix: prefix not in known)
    return prefixes[count - 1].length if count else 0


class SeenPrefixes:
    """Like the cache that it stands for, it forgets the least recently used first."""

    def __init__(self, most_tokens: int) -> None:
        self._prefixes = OrderedDict[Prefix, None]()
        self._room = most_tokens

    def longest(self, prefixes: list[Prefix]) -> int:
        return longest_among(prefixes, self._prefixes)

    def add(self, prefixes: list[Prefix]) -> None:
        for prefix in reversed(prefixes):  # So that none outlasts a shorter one.
            if prefix not in self._prefixes:
                self._prefixes[prefix] = None
                self._room -= prefix.growth
            self._prefixes.move_to_end(prefix)
        while self._room < 0 or len(self._prefixes) > _MOST_PREFIXES:
            self._room += self._prefixes.popitem(last=False)[0].growth
