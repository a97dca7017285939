"""Keeps packed weights on disk, and maps them, so that the workers of a host share their pages.

A file has a label, the tensors, an index in JSON, the index's offset, and a checksum of it all.
"""

import functools
import json
import mmap
import os
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import Any, BinaryIO

import psutil
import torch
import xxhash
from torch import Tensor

from onward_protocol.arrays import aligned
from onward_protocol.hub import disk_cache
from onward_worker import host
from onward_worker.kernels.cpu import memory
from onward_worker.kernels.cpu.isa import TARGET
from onward_worker.kernels.operands import Activation, ScaledWeight, Weight

MIN_BYTES = 16 << 20
"""Less than this is packed as quickly as it is found."""
_CHUNK_BYTES = 16 << 20
"""For checksums, and for writing: Linux backs a file with huge pages only if it comes in such."""
_OFFSET_BYTES, _CHECKSUM_BYTES = 8, 16
_PACKERS = ("torch", "numba", "transformers", "gguf")


class PackedCache:
    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._in_use: set[Path] = set()

    def key_of(self, *facts: object) -> str:
        """Of weights that these facts decide, as this code packs them for this processor."""
        return disk_cache.key_of(_code_version(), TARGET, *facts)

    def open(self, key: str) -> list[Weight] | None:
        path = disk_cache.folder("weights") / key
        try:
            region = _map_verified(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            print(f"onward: packing again, since {path} is unusable: {error}", file=sys.stderr)
            with suppress(OSError):
                path.unlink()
            return None
        return self._adopt(path, region)

    def save(self, key: str, label: str, weights: Sequence[Weight]) -> list[Weight] | None:
        """The same weights, mapped from their file. None if they have not been kept."""
        path = disk_cache.folder("weights") / key
        index, tensors, size = _lay_out(weights)
        if size < MIN_BYTES:
            return None
        try:
            with disk_cache.writing_weights():
                if path.exists():  # Another replica's, or a damaged one that could not be removed.
                    return self._adopt(path, _map_verified(path))
                if not self._make_room(size):
                    raise OSError("there is no room, on the disk or within --weight-cache-bytes")
                _write(path, _pieces(label, tensors, index))
                return self._adopt(path, _map(path))
        except (OSError, ValueError) as error:
            print(f"onward: the next start will pack the weights again: {error}", file=sys.stderr)
            return None

    def _make_room(self, size: int) -> bool:
        if not disk_cache.make_room(size, self._limit, self._in_use):
            return False
        # In a folder that is memory itself, the weights are held twice for a moment.
        return size < host.memory_share() or not _is_in_memory(disk_cache.folder("weights"))

    def _adopt(self, path: Path, region: memoryview) -> list[Weight]:
        self._in_use.add(path)
        host.mapped_weights.add(region.obj)
        with suppress(OSError):
            os.utime(path)
        end = len(region) - _CHECKSUM_BYTES - _OFFSET_BYTES
        start = int.from_bytes(region[end : end + _OFFSET_BYTES])
        return [_rebuild(record, region) for record in json.loads(bytes(region[start:end]))]


def _lay_out(weights: Sequence[Weight]) -> tuple[list[dict[str, Any]], list[Tensor], int]:
    """The index, the tensors that it places, and where they end."""
    index, tensors, end = [], [], disk_cache.LABEL_BYTES
    for weight in weights:
        index.append(record := vars(weight) | {"class": type(weight).__name__})
        for name, value in vars(weight).items():
            if isinstance(value, Tensor):
                record[name] = [end, str(value.dtype).removeprefix("torch."), value.shape]
                tensors.append(value)
                end += aligned(value.nbytes)
    return index, tensors, end


def _rebuild(record: dict[str, Any], region: memoryview) -> Weight:
    name = record.pop("class")
    [kind] = (kind for kind in ScaledWeight.__subclasses__() if kind.__name__ == name)
    for field, value in record.items():
        if isinstance(value, list):
            offset, dtype, shape = value
            record[field] = memory.as_tensor(region[offset:], tuple(shape), getattr(torch, dtype))
    record["activation"] = Activation(record["activation"])
    return kind(**record)


def _pieces(label: str, tensors: list[Tensor], index: object) -> Iterator[memoryview | bytes]:
    yield label.encode(errors="replace")[: disk_cache.LABEL_BYTES].ljust(
        disk_cache.LABEL_BYTES, b"\0"
    )
    for tensor in tensors:
        yield tensor.flatten().view(torch.uint8).numpy().data
        yield bytes(aligned(tensor.nbytes) - tensor.nbytes)
    yield json.dumps(index).encode()
    end = disk_cache.LABEL_BYTES + sum(aligned(tensor.nbytes) for tensor in tensors)
    yield end.to_bytes(_OFFSET_BYTES)


def _write(path: Path, pieces: Iterable[memoryview | bytes]) -> None:
    """The file takes its name only once it is whole."""
    descriptor, partial = tempfile.mkstemp(disk_cache.PARTIAL, dir=path.parent)
    try:
        with os.fdopen(descriptor, "wb") as file:
            file.write(_checksum(path.name, _write_chunks(file, pieces)))
            os.fchmod(descriptor, 0o400)  # A write would reach the workers that have it mapped.
        if not path.exists():
            Path(partial).rename(path)
    finally:
        Path(partial).unlink(missing_ok=True)


def _write_chunks(file: BinaryIO, pieces: Iterable[memoryview | bytes]) -> Iterator[bytes]:
    """Yields the digest of each."""
    chunk, filled = memoryview(bytearray(_CHUNK_BYTES)), 0
    for piece in pieces:
        while piece:
            taken = min(len(piece), _CHUNK_BYTES - filled)
            chunk[filled : filled + taken], piece = piece[:taken], piece[taken:]
            if (filled := filled + taken) == _CHUNK_BYTES:
                file.write(chunk)
                yield xxhash.xxh3_128_digest(chunk)
                filled = 0
    if filled:
        file.write(chunk[:filled])
        yield xxhash.xxh3_128_digest(chunk[:filled])


def _checksum(key: str, digests: Iterable[bytes]) -> bytes:
    return xxhash.xxh3_128_digest(b"".join([key.encode(), *digests]))


def _map(path: Path) -> memoryview:
    """Privately: experts that move are written in place."""
    with path.open("rb") as file:
        region = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
    with suppress(OSError):
        region.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(region)


def _map_verified(path: Path) -> memoryview:
    region = _map(path)
    body, checksum = region[:-_CHECKSUM_BYTES], region[-_CHECKSUM_BYTES:]
    chunks = (body[at : at + _CHUNK_BYTES] for at in range(0, len(body), _CHUNK_BYTES))
    with ThreadPoolExecutor(torch.get_num_threads()) as threads:
        if checksum != _checksum(path.name, threads.map(xxhash.xxh3_128_digest, chunks)):
            raise ValueError("its checksum differs")
    return region


def _is_in_memory(folder: Path) -> bool:
    mounts = [
        m for m in psutil.disk_partitions(all=True) if folder.resolve().is_relative_to(m.mountpoint)
    ]
    return any(
        m.fstype in ("tmpfs", "ramfs") for m in sorted(mounts, key=lambda m: len(m.mountpoint))[-1:]
    )


@functools.cache
def _code_version() -> str:
    """Any change to a reader, a family or a kernel could change what is packed."""
    packages = (sys.modules[name].__path__[0] for name in ("onward_worker", "onward_protocol"))
    digest = xxhash.xxh3_128(repr([metadata.version(name) for name in _PACKERS]).encode())
    for package in packages:
        for path in sorted(Path(package).rglob("*.py")):
            digest.update(path.read_bytes())
    return digest.hexdigest()
