"""The folder that makes a second start quick: packed weights, and notes of what was measured.

Nothing in it is needed. Whatever is missing or damaged is worked out again.
"""

import fcntl
import json
import os
import shutil
import time
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import xxhash

LABEL_BYTES = 512
"""A file of weights starts with a label for people, padded with zeros."""
PARTIAL = ".partial"
_ABANDONED_SECONDS = 600
_TURN_SECONDS = 60
"""The longest wait for another writer, which may have been suspended."""
_SPARE_DISK_SHARE, _SPARE_DISK_BYTES = 0.1, 10**10
"""The smaller of these stays free."""
_MAX_NOTES = 2000


class CacheEntry(NamedTuple):
    last_used: float
    size: int
    path: Path

    @property
    def label(self) -> str:
        with suppress(OSError), self.path.open("rb") as file:
            text = file.read(LABEL_BYTES).partition(b"\0")[0].decode(errors="replace")
            return "".join(filter(str.isprintable, text))
        return "unreadable"


def folder(name: str) -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path("~/.cache").expanduser()
    return Path(base, "onward", name)


def key_of(*facts: object) -> str:
    return xxhash.xxh3_128_hexdigest(repr(facts).encode())


def entries(name: str = "weights") -> list[CacheEntry]:
    """The least recently used come first."""
    found = []
    for path in folder(name).glob("*"):
        with suppress(OSError):  # Another process has just removed it.
            status = path.stat()
            found.append(CacheEntry(status.st_mtime, status.st_size, path))
    return sorted(found)


def clear() -> None:
    """A server that is running keeps what it has mapped."""
    for entry in (*entries(), *entries("notes")):
        entry.path.unlink(missing_ok=True)


@contextmanager
def writing_weights() -> Iterator[None]:
    """Writers take turns, so that each sees what the others have written."""
    folder("weights").mkdir(0o700, parents=True, exist_ok=True)
    descriptor = os.open(folder("weights"), os.O_RDONLY)
    try:
        deadline = time.monotonic() + _TURN_SECONDS
        while _must_wait(descriptor) and time.monotonic() < deadline:
            time.sleep(0.05)
        yield
    finally:
        os.close(descriptor)


def _must_wait(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:  # Not every file system can lock a folder.
        return isinstance(error, BlockingIOError)
    return False


def make_room(size: int, limit: int, in_use: Collection[Path]) -> bool:
    """Evicts weights until `size` more bytes fit the limit and the disk, if that is possible."""
    for entry in entries():
        if entry.path.suffix == PARTIAL and time.time() - entry.last_used > _ABANDONED_SECONDS:
            entry.path.unlink(missing_ok=True)
    present, disk = entries(), shutil.disk_usage(folder("weights"))
    free = disk.free - min(disk.total * _SPARE_DISK_SHARE, _SPARE_DISK_BYTES)
    excess = size - min(limit - sum(entry.size for entry in present), free)
    unused = [entry for entry in present if entry.path not in in_use]
    if excess > sum(entry.size for entry in unused):
        return False
    for entry in unused:
        if excess > 0:
            entry.path.unlink(missing_ok=True)
            excess -= entry.size
    return True


def recall(key: str) -> Any:
    """What `remember` was given, or None."""
    with suppress(OSError, ValueError):
        checksum, _, text = (folder("notes") / key).read_text().partition(" ")
        if checksum == key_of(key, text):
            return json.loads(text)
    return None


def remember(key: str, value: object) -> None:
    text = json.dumps(value)
    with suppress(OSError):
        folder("notes").mkdir(0o700, parents=True, exist_ok=True)
        (folder("notes") / key).write_text(f"{key_of(key, text)} {text}")
        for entry in entries("notes")[:-_MAX_NOTES]:
            entry.path.unlink()
