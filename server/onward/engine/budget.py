"""One budget for the memory of all replies that are being made or wait for their readers.

A reply counts what it is sure to hold, never what its `max_tokens` might come to.
"""

import asyncio
import math
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from typing import NamedTuple, Self
from weakref import WeakValueDictionary

from onward.errors import OverloadedError, RequestError

MAX_PENDING_BYTES = 512 << 20
_SMALL_BYTES = 2 << 20
# How much of the room that other tenants leave a tenant may fill, by what it is for.
_SPARE_SHARE = 1 / 8
_LARGE_SHARE = 1 / 2
_LEADER_SHARE = 3 / 4
_SMALL_SHARE = 15 / 16
_MOST_RESERVED_SHARE = 2 / 3
"""A larger reply counts as this much, so that it does fit when few others are pending."""
_MOST_WAITING = 1024
_STALLED_SECONDS = 2.0
"""Nobody waits for the room of a client that has read nothing for this long."""
_EVICTION_SECONDS = 30.0
"""After this long, any reply may take that room."""
_POLL_SECONDS = 0.25


class _Account:
    """One tenant's. It lasts as long as a reservation has it."""

    def __init__(self) -> None:
        self.held = self.waiting = 0
        self.turn = asyncio.Lock()
        self.leader: Reservation | None = None
        """It has more room than the others, or half-made replies would all wait for each other."""


class _Stall(NamedTuple):
    since: float
    disconnect: Callable[[], None]


class ReplyBudget:
    def __init__(self, limit: float = MAX_PENDING_BYTES) -> None:
        self.limit, self.held = limit, 0
        self.accounts = WeakValueDictionary[str, _Account]()
        self.stalls: dict[Reservation, _Stall] = {}
        """Oldest first."""
        self.freed = asyncio.Event()

    def stalled_for(self, seconds: float) -> list["Reservation"]:
        now = time.monotonic()
        return [reply for reply, stall in self.stalls.items() if now - stall.since >= seconds]


class Reservation:
    """What one reply holds, until the block ends. With no budget it has no limit."""

    def __init__(self, budget: ReplyBudget | None = None, tenant: str = "") -> None:
        self._budget = budget = budget or ReplyBudget(math.inf)
        self._account = budget.accounts.get(tenant) or budget.accounts.setdefault(
            tenant, _Account()
        )
        self._held, self._has_ended = 0, False

    async def reserve(self, size: int) -> None:
        """Before the work, it waits its turn for a size that the endpoint's own limits bound.

        Raises OverloadedError if the room is held by clients that do not read.
        """
        account, size = self._account, int(min(size, self._budget.limit * _MOST_RESERVED_SHARE))
        is_small = size <= _SMALL_BYTES
        if (is_small or not account.waiting) and self._try(size):
            return
        if account.waiting >= _MOST_WAITING:
            raise self._refusal("too many requests are waiting for it")
        account.waiting += 1
        try:
            async with nullcontext() if is_small else account.turn:
                while not self._try(size):
                    if self._evict(_STALLED_SECONDS if is_small else _EVICTION_SECONDS):
                        continue
                    if self._is_barred_by_stalls(size):
                        raise self._refusal("clients have not read their replies")
                    await self._await_change()
        finally:
            account.waiting -= 1

    async def grow(self, size: int) -> None:
        """During the work. It waits for other replies to end, or raises if none could."""
        if self._held + size > (most := self._budget.limit * _LEADER_SHARE):
            limit = f"{most / 2**20:.0f} MiB"
            raise RequestError(f"the reply outgrew {limit}: stream it, or ask for less", "stream")
        while not self._try(size):
            self._account.leader = self._account.leader or self
            if self._account.leader is not self:
                if not self._evict(_EVICTION_SECONDS):
                    await self._await_change()
            elif not self._evict(_STALLED_SECONDS):
                raise self._refusal("other replies fill it")

    def take_spare(self, size: int) -> bool:
        """For what only gains speed. Returns whether there was plenty of room."""
        if is_spare := self._fits(size, _SPARE_SHARE):
            self._add(size)
        return is_spare

    def charge(self, size: int) -> bool:
        """For memory that is taken already. Returns whether the reply may take more."""
        self._add(size)
        return self._fits(0, self._share(0))

    def release(self, size: int) -> None:
        self._add(-size)

    @contextmanager
    def stalled(self, size: int, disconnect: Callable[[], None]) -> Iterator[None]:
        """While the reply waits for its client to take these further bytes."""
        self._budget.stalls[self] = _Stall(time.monotonic(), disconnect)
        self._add(size)
        try:
            yield
        finally:
            self._budget.stalls.pop(self, None)
            self._add(-size)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._add(-self._held)
        self._has_ended = True
        if self._account.leader is self:
            self._account.leader = None
        self._budget.freed.set()

    def _add(self, size: int) -> None:
        if self._has_ended:
            return  # It was evicted, and is still being wound up.
        self._held += size
        self._account.held += size
        self._budget.held += size

    def _share(self, size: int) -> float:
        return _SMALL_SHARE if self._held + size <= _SMALL_BYTES else _LARGE_SHARE

    def _fits(self, size: int, share: float) -> bool:
        own = self._account.held
        return own + size <= share * (self._budget.limit - (self._budget.held - own))

    def _try(self, size: int) -> bool:
        if not self._fits(size, self._share(size)):
            if self._account.leader not in (None, self) or not self._fits(size, _LEADER_SHARE):
                return False
            self._account.leader = self
        self._add(size)
        return True

    def _is_barred_by_stalls(self, size: int) -> bool:
        """Whether it would not fit even once every reply that is being read has ended."""
        stalled, account = self._budget.stalled_for(_STALLED_SECONDS), self._account
        own = sum(reply._held for reply in stalled if reply._account is account)
        others = sum(reply._held for reply in stalled) - own
        share = max(self._share(size), 0 if account.leader in stalled else _LEADER_SHARE)
        return own + size > share * (self._budget.limit - others)

    def _evict(self, seconds: float) -> bool:
        """Disconnects the longest stalled client of the tenant that holds the most."""
        if not (stalled := self._budget.stalled_for(seconds)):
            return False
        victim = max(stalled, key=lambda reply: reply._account.held)
        self._budget.stalls.pop(victim).disconnect()
        victim.__exit__()  # At once, or its neighbours would be evicted for the same room.
        return True

    async def _await_change(self) -> None:
        self._budget.freed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):  # Time alone makes a client stalled.
                await self._budget.freed.wait()

    def _refusal(self, cause: str) -> OverloadedError:
        oldest = next(iter(self._budget.stalls.values()), None)
        wait = oldest.since + _EVICTION_SECONDS - time.monotonic() if oldest else _STALLED_SECONDS
        message = f"the memory for pending replies is full: {cause}"
        return OverloadedError(message, max(math.ceil(wait), 1))
