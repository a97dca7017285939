"""Keeps a stdout or stderr that is full, closed or unread from blocking or failing its writers.

They write to a pipe that a thread always drains, so this holds for native code and children too.
"""

import atexit
import faulthandler
import os
import select
import subprocess
import sys
import termios
import threading
import tty
from contextlib import suppress

STDOUT, STDERR = 1, 2
_MAX_PENDING_BYTES = 4 << 20
_CHUNK_BYTES = 64 << 10
_EXIT_SECONDS = 2

_inlets: dict[int, int] = {}


def protect(*descriptors: int) -> None:
    """Puts a relay in place of each of STDOUT and STDERR given, for the rest of the process."""
    discard_if_closed(*descriptors)
    for descriptor in descriptors:
        original = os.dup(descriptor)
        _inlets[descriptor] = _Relay(original).inlet
        os.dup2(_inlets[descriptor], descriptor)
        if descriptor == STDERR:
            faulthandler.enable(original)  # A fatal signal ends the relay's threads too.


def discard_if_closed(*descriptors: int) -> None:
    """Python has None for a closed STDOUT or STDERR, which libraries do not expect."""
    while (spare := os.open(os.devnull, os.O_RDWR)) <= STDERR:
        pass  # It was closed, and the next file to be opened would have received the log.
    os.close(spare)
    for descriptor in descriptors:
        if getattr(sys, name := "stdout" if descriptor == STDOUT else "stderr") is None:
            setattr(sys, name, os.fdopen(descriptor, "w", errors="replace", closefd=False))


def relayed(descriptor: int) -> int:
    """What to give a child in place of this process's STDOUT or STDERR."""
    if (sys.__stdout__ if descriptor == STDOUT else sys.__stderr__) is None:
        return subprocess.DEVNULL  # It was closed, and its number may now be another file's.
    if descriptor not in _inlets:
        _inlets[descriptor] = _Relay(descriptor).inlet
    return _inlets[descriptor]


class _Relay:
    """Copies from `inlet` to the target. If the target falls far behind, the oldest lines go."""

    def __init__(self, target: int) -> None:
        self._target = target
        self._outlet, self.inlet = _terminal_like(target) if os.isatty(target) else os.pipe()
        self._pending, self._dropped, self._is_writing = bytearray(), 0, False
        self._changed = threading.Condition()
        for work in (self._read, self._write):
            threading.Thread(target=work, name="onward-log", daemon=True).start()
        atexit.register(self._flush, os.getpid())

    def _read(self) -> None:
        while _is_ready(self._outlet, select.POLLIN):
            with self._changed:  # So that `_flush` never sees bytes in neither place.
                self._pending += os.read(self._outlet, _CHUNK_BYTES)
                if (excess := len(self._pending) - _MAX_PENDING_BYTES) > 0:
                    excess = self._pending.find(b"\n", excess) + 1 or excess
                    del self._pending[:excess]
                    self._dropped += excess
                self._changed.notify_all()

    def _write(self) -> None:
        while True:
            with self._changed:
                self._is_writing = False
                self._changed.notify_all()
                self._changed.wait_for(lambda: self._pending)
                size = self._pending.rfind(b"\n", 0, _CHUNK_BYTES) + 1 or _CHUNK_BYTES
                chunk, dropped = self._pending[:size], self._dropped
                del self._pending[:size]
                self._dropped, self._is_writing = 0, True
            if dropped:
                chunk[:0] = b"onward: %d bytes of the log were dropped unread\n" % dropped
            with suppress(OSError):
                while chunk and _is_ready(self._target, select.POLLOUT):
                    with suppress(BlockingIOError):
                        del chunk[: os.write(self._target, chunk)]

    def _flush(self, owner: int) -> None:
        def is_empty() -> bool:
            unread = _is_ready(self._outlet, select.POLLIN, 0)
            return not (unread or self._pending or self._is_writing)

        if os.getpid() == owner:  # A fork has none of the threads.
            for stream in filter(None, (sys.__stdout__, sys.__stderr__)):
                with suppress(OSError, ValueError):
                    stream.flush()
            with self._changed:
                self._changed.wait_for(is_empty, _EXIT_SECONDS)


def _terminal_like(target: int) -> tuple[int, int]:
    """A pseudo-terminal's two ends, so that progress bars look as they would on the target."""
    outlet, inlet = os.openpty()
    tty.setraw(inlet)
    termios.tcsetwinsize(inlet, termios.tcgetwinsize(target))
    return outlet, inlet


def _is_ready(descriptor: int, event: int, milliseconds: int | None = None) -> bool:
    poller = select.poll()
    poller.register(descriptor, event)
    return bool(poller.poll(milliseconds))
