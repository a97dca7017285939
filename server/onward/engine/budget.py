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

MAX_PENDING_BYTES = 256 << 20
_SMALL_BYTES = 2 << 20
_SPARE_SHARE, _LARGE_SHARE, _SMALL_SHARE = 1 / 4, 1 / 2, 15 / 16
"""Of the room that other tenants leave, how much a tenant may fill for each kind of need."""
_MAX_RESERVED_SHARE = 1 / 5
"""A larger reply, which its endpoint bounds, counts as this much, to fit beside a busy tenant."""
_MAX_WAITING = 1024
_STALLED_SECONDS = 2.0
"""Nobody waits for the room of a client that has read nothing for this long."""
_EVICTION_SECONDS = 30.0
"""After this long, any reply may take that room."""
_MAX_WAIT_SECONDS = 300.0
"""For some large reply to end. A client may read just enough not to count as stalled."""
_POLL_SECONDS = 0.25


class _TenantReplies:
    """One tenant's. It lasts as long as a reservation has it."""

    def __init__(self) -> None:
        self.held = self.waiting = 0
        self.turn = asyncio.Lock()


class _Stall(NamedTuple):
    since: float
    disconnect: Callable[[], None]


class ReplyBudget:
    def __init__(self, limit: float = MAX_PENDING_BYTES) -> None:
        self.limit, self.held = limit, 0
        self.accounts = WeakValueDictionary[str, _TenantReplies]()
        self.stalls: dict[Reservation, _Stall] = {}
        """Oldest first."""
        self.overdrawer: Reservation | None = None
        """It grows outside the budget, or half-made replies could all wait for each other."""
        self.overdraft = 0
        self.freed, self.last_freed = asyncio.Event(), 0.0

    def stalled_for(self, seconds: float) -> list["Reservation"]:
        now = time.monotonic()
        return [reply for reply, stall in self.stalls.items() if now - stall.since >= seconds]


class Reservation:
    """What one reply holds, until the block ends. With no budget it has no limit."""

    def __init__(self, budget: ReplyBudget | None = None, tenant: str = "") -> None:
        self._budget = budget or ReplyBudget(math.inf)
        self._account = self._budget.accounts.setdefault(tenant, _TenantReplies())
        self._held, self._has_ended = 0, False

    async def reserve(self, size: int) -> None:
        """Before the work. It waits its turn, or raises OverloadedError if that is of no use."""
        account, size = self._account, int(min(size, self._budget.limit * _MAX_RESERVED_SHARE))
        is_small, started = self._stays_small(size), time.monotonic()
        if (is_small or not account.waiting) and self._take(size):
            return
        if account.waiting >= _MAX_WAITING:
            raise self._refusal("too many requests are waiting for it")
        account.waiting += 1
        try:
            async with nullcontext() if is_small else account.turn:
                while not self._take(size):
                    if self._evict_for(size):
                        continue
                    if self._is_barred_by_stalls(size):
                        raise self._refusal("clients have not read their replies")
                    await self._await_change(started)
        finally:
            account.waiting -= 1

    async def grow(self, size: int) -> None:
        """During the work. It may wait for other replies to end."""
        budget, started = self._budget, time.monotonic()
        while budget.overdrawer is not self:
            if self._take(size):
                return
            if budget.overdrawer is None:
                budget.overdrawer = self
            elif not self._evict_for(size):
                await self._await_change(started)
        budget.overdraft += size
        if self._held + budget.overdraft > budget.limit:
            limit = f"{budget.limit / 2**20:.0f} MiB"
            raise RequestError(f"the reply outgrew {limit}: stream it, or ask for less", "stream")

    def take_spare(self, size: int) -> bool:
        """For what only gains speed. Returns whether there was plenty of room."""
        return self._take(size, _SPARE_SHARE)

    def charge(self, size: int) -> bool:
        """For memory that is taken already. Returns whether the reply may take more."""
        self._add(size)
        return self._take(0)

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
        budget = self._budget
        if self._held > _SMALL_BYTES or budget.overdrawer is self:
            budget.last_freed = time.monotonic()
            budget.freed.set()
        if budget.overdrawer is self:
            budget.overdrawer, budget.overdraft = None, 0
        self._add(-self._held)
        self._has_ended = True

    def _add(self, size: int) -> None:
        if not self._has_ended:  # An evicted reply is wound up a moment later.
            self._held += size
            self._account.held += size
            self._budget.held += size

    def _take(self, size: int, share: float | None = None) -> bool:
        own = self._account.held
        if fits := self._fits(size, own, self._budget.held - own, share):
            self._add(size)
        return fits

    def _stays_small(self, size: int) -> bool:
        return self._held + size <= _SMALL_BYTES

    def _fits(self, size: int, own: int, others: int, share: float | None = None) -> bool:
        share = share or (_SMALL_SHARE if self._stays_small(size) else _LARGE_SHARE)
        return own + size <= share * (self._budget.limit - others)

    def _is_barred_by_stalls(self, size: int) -> bool:
        """Whether it would not fit even once every reply that is being read has ended."""
        stalled = self._budget.stalled_for(_STALLED_SECONDS)
        own = sum(reply._held for reply in stalled if reply._account is self._account)
        return not self._fits(size, own, sum(reply._held for reply in stalled) - own)

    def _evict_for(self, size: int) -> bool:
        """Disconnects the longest stalled client of the tenant that holds the most."""
        seconds = _STALLED_SECONDS if self._stays_small(size) else _EVICTION_SECONDS
        if not (stalled := self._budget.stalled_for(seconds)):
            return False
        victim = max(stalled, key=lambda reply: reply._account.held)
        self._budget.stalls.pop(victim).disconnect()
        victim.__exit__()  # At once, or its neighbours would be evicted for the same room.
        return True

    async def _await_change(self, started: float) -> None:
        if time.monotonic() - max(started, self._budget.last_freed) > _MAX_WAIT_SECONDS:
            raise self._refusal("other replies have long held it")
        self._budget.freed.clear()
        with suppress(TimeoutError):
            async with asyncio.timeout(_POLL_SECONDS):  # Time alone makes a client stalled.
                await self._budget.freed.wait()

    def _refusal(self, cause: str) -> OverloadedError:
        oldest = next(iter(self._budget.stalls.values()), None)
        wait = oldest.since + _EVICTION_SECONDS - time.monotonic() if oldest else _STALLED_SECONDS
        message = f"the memory for pending replies is full: {cause}"
        return OverloadedError(message, max(math.ceil(wait), 1))
