"""Chooses where a sequence runs, by cached prefix and load."""

import itertools
from bisect import bisect_left
from collections import Counter, OrderedDict
from collections.abc import Container
from typing import NamedTuple

import numpy as np

from onward_protocol.arrays import I32
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import Submit

_SEQUENCE_LOAD = 32
"""One more neighbour counts like this many more prompt tokens to prefill."""
_PROMPT_TOKENS_PER_LOAD = 16
_HOT_USERS = 3
"""A prefix that this many open sequences share is worth prefilling on every replica."""
_MIN_PREFIX_TOKENS = 64
"""A chat template's opening is no reason to prefer a replica."""
_MIN_GROWTH = 32
_MAX_PREFIXES = 1 << 15


class Prefix(NamedTuple):
    """The start of a prompt, as a hash."""

    digest: int
    """Of its cache scope, tokens and images. A collision costs only a cache miss."""
    length: int
    growth: int
    """Over the one before."""


def prefixes_of(submit: Submit) -> list[Prefix]:
    """Shortest first. Each is a sixteenth longer than the last, so a million tokens have 140."""
    prefixes, media = [], list(reversed(submit.media))
    digest, start, end = hash(submit.cache_scope), 0, _MIN_PREFIX_TOKENS
    while end <= len(submit.prompt):
        while media and media[-1].offset < end:
            digest = hash((digest, media.pop().digest))
        digest = hash((digest, submit.prompt[start:end].tobytes()))
        prefixes.append(Prefix(digest, end, end - start))
        start, end = end, end + max(end // 16, _MIN_GROWTH)
    return prefixes


def longest_among(prefixes: list[Prefix], known: Container[Prefix]) -> int:
    """In tokens. With any prefix, `known` must hold all the shorter ones."""
    count = bisect_left(prefixes, True, key=lambda prefix: prefix not in known)
    return prefixes[count - 1].length if count else 0


class SeenPrefixes:
    """Like the cache that it stands for, it forgets the least recently used first."""

    def __init__(self, max_tokens: int) -> None:
        self._prefixes = OrderedDict[Prefix, None]()
        self._room = max_tokens

    def longest(self, prefixes: list[Prefix]) -> int:
        return longest_among(prefixes, self._prefixes)

    def add(self, prefixes: list[Prefix]) -> None:
        for prefix in reversed(prefixes):  # So that none outlasts a shorter one.
            if prefix not in self._prefixes:
                self._prefixes[prefix] = None
                self._room -= prefix.growth
            self._prefixes.move_to_end(prefix)
        while self._room < 0 or len(self._prefixes) > _MAX_PREFIXES:
            self._room += self._prefixes.popitem(last=False)[0].growth


class Target:
    """A replica, or one data rank of it: slots and a prefix cache, as the server sees them."""

    def __init__(self, replica: int, data_rank: int, limits: WorkerInfo) -> None:
        self.replica, self.data_rank, self.limits = replica, data_rank, limits
        self.seen = SeenPrefixes(limits.num_blocks * limits.block_size)
        self.sequences = self.load = self.last_turn = 0

    @property
    def is_full(self) -> bool:
        return self.sequences >= self.limits.max_num_seqs


class Route(NamedTuple):
    target: Target
    load: int
    prefixes: list[Prefix]
    shared_prompt: I32
    """With the other choices or beams of its request."""


class ReplicaRouter:
    def __init__(self) -> None:
        self._users = Counter[Prefix]()
        self._turns = itertools.count(1)

    def open(self, submit: Submit, targets: list[Target], previous: Route | None = None) -> Route:
        """`previous` is the latest route of the same request."""
        caches = targets[0].limits.batching.caches_prefixes
        prefixes = prefixes_of(submit) if caches else []
        if previous and caches and _follows(submit, previous, targets):
            target, shared = previous.target, previous.shared_prompt
        else:
            target, shared = self.choose(prefixes, targets), submit.prompt
        uncached = len(submit.prompt) - target.seen.longest(prefixes)
        route = Route(
            target, _SEQUENCE_LOAD + uncached // _PROMPT_TOKENS_PER_LOAD, prefixes, shared
        )
        target.seen.add(prefixes)
        target.sequences += 1
        target.load += route.load
        target.last_turn = next(self._turns)
        self._users.update(prefixes)
        return route

    def close(self, route: Route) -> None:
        route.target.sequences -= 1
        route.target.load -= route.load
        for prefix in route.prefixes:
            if others := self._users.pop(prefix) - 1:
                self._users[prefix] = others

    def choose(self, prefixes: list[Prefix], targets: list[Target]) -> Target:
        hot = longest_among(prefixes, {p for p in prefixes if self._users[p] >= _HOT_USERS})

        def cost(target: Target) -> tuple[int, ...]:
            cached = target.seen.longest(prefixes)
            return target.is_full, target.load - max(cached, hot), -cached, target.last_turn

        return min(targets, key=cost)


def _follows(submit: Submit, previous: Route, targets: list[Target]) -> bool:
    """Choices and beams stay together while there are slots, since they share cached blocks."""
    target, shared = previous.target, previous.shared_prompt
    return (
        target in targets
        and not target.is_full
        and np.array_equal(submit.prompt[: len(shared)], shared)
    )
