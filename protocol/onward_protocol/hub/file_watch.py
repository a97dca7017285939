"""Which files a process has read, what they held, and whether they have changed since."""

import threading
import time
from collections.abc import Iterable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import xxhash

from onward_protocol.errors import OnwardError
from onward_protocol.hub import disk_cache
from onward_protocol.hub.fingerprint import fingerprint
from onward_protocol.limits import FileDigest

_CHUNK_BYTES = 4 << 20
"""Each chunk waits for the GIL, so they are few."""
_THREADS = 4
_REMEMBERED_BYTES = 64 << 20
_CLOCK_TICK_SECONDS = 0.02

_Stamp = tuple[int, int, int, int]


@dataclass
class _Watched:
    path: Path
    stamp: _Stamp | None
    digest: Future[str]


class FileWatch:
    """Threads hash each file in full, while the caller goes on to load it."""

    def __init__(self) -> None:
        self._files: dict[str, _Watched] = {}
        self._turns = threading.Semaphore(_THREADS)

    def add(self, name: str, path: Path) -> None:
        """Call it before reading the file."""
        file = _Watched(path, _stamp(path), Future())
        if self._files.setdefault(name, file) is file:
            # A pool's threads would hold up the exit of a process that has failed.
            threading.Thread(target=self._hash, args=[file], daemon=True).start()

    def digests(self) -> tuple[FileDigest, ...]:
        """Raises unless every file is as it was when it was added."""
        files = sorted(self._files.items())
        digests = tuple(FileDigest(name, file.digest.result()) for name, file in files)
        self._check_stamps()
        return digests

    def digest_of(self, path: Path) -> str:
        """Raises unless the file is as it was when it was added."""
        name, file = next(item for item in list(self._files.items()) if item[1].path == path)
        digest = file.digest.result()
        _check_stamp(name, file)
        return digest

    @contextmanager
    def unchanged(self) -> Iterator[None]:
        """For reading the files again later. They may have been touched or copied since."""
        for name, file in self._files.items():
            if (stamp := _stamp(file.path)) != file.stamp:
                if _digest(file.path) != file.digest.result():
                    raise OnwardError(f"{name} has changed since it was loaded")
                file.stamp = stamp
        yield
        self._check_stamps()

    def _check_stamps(self) -> None:
        for name, file in self._files.items():
            _check_stamp(name, file)

    def _hash(self, file: _Watched) -> None:
        with self._turns:
            try:
                file.digest.set_result(_remembered_digest(file.path, file.stamp))
            except Exception as error:
                file.digest.set_exception(error)


def first_difference(ours: Iterable[FileDigest], theirs: Iterable[FileDigest]) -> str | None:
    """The name of a file that differs, or that only one side has."""
    return min((file.name for file in set(ours) ^ set(theirs)), default=None)


def _check_stamp(name: str, file: _Watched) -> None:
    if _stamp(file.path) != file.stamp:
        raise OnwardError(f"{name} changed while it was loading: start again")


def _remembered_digest(path: Path, stamp: _Stamp | None) -> str:
    """A large file is hashed once for each stamp, unless its file system makes the times up."""
    if stamp is None or stamp[1] < _REMEMBERED_BYTES or stamp[3] % 10**9 == 0:
        return _digest(path)
    try:
        key = disk_cache.key_of(path.resolve(), stamp, fingerprint([path]))
    except OSError:
        return _digest(path)
    if digest := disk_cache.recall(key):
        return str(digest)
    time.sleep(_CLOCK_TICK_SECONDS)  # From then on, any write changes the stamp.
    digest = _digest(path)
    if _stamp(path) == stamp:
        disk_cache.remember(key, digest)
    return digest


def _stamp(path: Path) -> _Stamp | None:
    """A writer can put back a file's modification time, but not its change time."""
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _digest(path: Path) -> str:
    digest = xxhash.xxh3_128()
    try:
        with path.open("rb", buffering=0) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
    except OSError as error:
        raise OnwardError(f"cannot read {path}: {error.strerror}") from None
    return digest.hexdigest()
