"""Memory on huge pages, which the system provides only once it is touched."""

import contextlib
import math
import mmap
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from onward_protocol.arrays import aligned

_MAP_NORESERVE = 0x4000
_CHUNK_BYTES = 256 << 20
_chunk: Callable[[], Any] = lambda: None  # noqa: E731
"""A weak reference, so that a chunk goes when the last of its tensors does."""
_used = 0


def reserve(size: int, huge_pages: bool = True) -> memoryview:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_NORESERVE
    region = mmap.mmap(-1, max(size, mmap.PAGESIZE), flags)
    with contextlib.suppress(OSError):  # The kernel may be built without them.
        region.madvise(mmap.MADV_HUGEPAGE if huge_pages else mmap.MADV_NOHUGEPAGE)
    return memoryview(region)


def as_tensor(region: memoryview, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """The tensor keeps `region` alive."""
    count = math.prod(shape)
    if count == 0:
        return torch.empty(shape, dtype=dtype)
    return torch.frombuffer(region, dtype=dtype, count=count).view(shape)


def permanent(shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Zeros, for weights: most are smaller than a huge page, so they are laid end to end."""
    global _chunk, _used
    size, chunk = aligned(math.prod(shape) * dtype.itemsize), _chunk()
    if chunk is None or _used + size > len(chunk):
        chunk, _used = reserve(max(size, _CHUNK_BYTES)).obj, 0
        _chunk = weakref.ref(chunk)
    _used += size
    return as_tensor(memoryview(chunk)[_used - size : _used], shape, dtype)
