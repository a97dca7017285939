"""Chooses where a sequence runs, by cached prefix and load."""

import itertools
from collections import Counter
from typing import NamedTuple

import numpy as np

from onward.engine.prefixes import Prefix, SeenPrefixes, longest_among, prefixes_of
from onward_protocol.arrays import I32
from onward_protocol.limits import WorkerInfo
from onward_protocol.requests import Submit

_SEQUENCE_LOAD = 32
"""One more neighbour counts like this many more prompt tokens to read."""
_PROMPT_TOKENS_PER_LOAD = 16
_HOT_USERS = 3
"""A prefix that this many open sequences share is worth reading on every replica."""


class Place:
    """A replica, or one data rank of it: slots and a prefix cache, as the server sees them."""

    def __init__(self, replica: int, data_rank: int, limits: WorkerInfo) -> None:
        self.replica, self.data_rank, self.limits = replica, data_rank, limits
        self.seen = SeenPrefixes(limits.num_blocks * limits.block_size)
        self.sequences = self.load = self.last_turn = 0

    @property
    def is_full(self) -> bool:
        return self.sequences >= self.limits.max_num_seqs


class Route(NamedTuple):
    place: Place
    load: int
    prefixes: list[Prefix]
    stem: I32
    """The prompt that it shares with the other choices or beams of its request."""


class Router:
    def __init__(self) -> None:
        self._users = Counter[Prefix]()
        self._turns = itertools.count(1)

    def open(self, request: Submit, places: list[Place], previous: Route | None = None) -> Route:
        """`previous` is the latest route of the same session."""
        caches = places[0].limits.batching.caches_prefixes
        prefixes = prefixes_of(request) if caches else []
        if previous and caches and _follows(request, previous, places):
            place, stem = previous.place, previous.stem
        else:
            place, stem = self.choose(prefixes, places), request.prompt
        unread = len(request.prompt) - place.seen.longest(prefixes)
        route = Route(place, _SEQUENCE_LOAD + unread // _PROMPT_TOKENS_PER_LOAD, prefixes, stem)
        place.seen.add(prefixes)
        place.sequences += 1
        place.load += route.load
        place.last_turn = next(self._turns)
        self._users.update(prefixes)
        return route

    def close(self, route: Route) -> None:
        route.place.sequences -= 1
        route.place.load -= route.load
        for prefix in route.prefixes:
            if others := self._users.pop(prefix) - 1:
                self._users[prefix] = others

    def choose(self, prefixes: list[Prefix], places: list[Place]) -> Place:
        hot = longest_among(prefixes, {p for p in prefixes if self._users[p] >= _HOT_USERS})

        def drawbacks(place: Place) -> tuple[int, ...]:
            cached = place.seen.longest(prefixes)
            return place.is_full, place.load - max(cached, hot), -cached, place.last_turn

        return min(places, key=drawbacks)


def _follows(request: Submit, previous: Route, places: list[Place]) -> bool:
    """Choices and beams stay together while there are slots, since they share cached blocks."""
    place, stem = previous.place, previous.stem
    return (
        place in places and not place.is_full and np.array_equal(request.prompt[: len(stem)], stem)
    )
