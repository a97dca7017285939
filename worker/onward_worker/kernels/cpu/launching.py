"""Launches kernels, at once or into a recording that replays them in one native call.

A kernel is a function `(task, rows, *arguments)` of integers and pointers. A recording is made on
tensors of the largest size, and each replay reads how many of their rows are live.
"""

import ctypes
import itertools
import math
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any, Generic, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from onward_worker.kernels.cpu import kernel_cache, memory, threads
from onward_worker.kernels.cpu.compiler import inline

Result = TypeVar("Result")

_ELEMENTS = {
    torch.float32: "float32",
    torch.bfloat16: "uint16",
    torch.int8: "int8",
    torch.int32: "int32",
    torch.int64: "int64",
}
_recording: "Recording[Any] | None" = None


class Constant(int):
    """An argument whose value is compiled into the kernel."""


class Recording(Generic[Result]):
    """`live_rows` pairs each input tensor with the int64 scalar that counts its live rows."""

    def __init__(
        self, step: Callable[[], Result], live_rows: Iterable[tuple[Tensor, Tensor]]
    ) -> None:
        global _recording
        self.counters = {tensor.data_ptr(): counter for tensor, counter in live_rows}
        self.rows: list[list[int]] = []
        self.labels: list[tuple[str, int]] = []
        """Each launch's kernel, and the bytes that it streams."""
        self.keep_alive: list[object] = []
        self.host_calls: list[tuple[int, Callable[[], object]]] = []
        """Each follows that many launches."""
        self._spare: defaultdict[int, list[memoryview]] = defaultdict(list)
        _recording = self
        try:
            with _OnlyDispatched():
                self.result = step()
        finally:
            _recording = None
        stream = slice(threads.STREAM, threads.STREAM_BYTES + 1)
        for later, row in itertools.pairwise(reversed(self.rows)):
            row[stream] = row[stream] if row[threads.STREAM] else later[stream]
        self._launches = np.array(self.rows, np.int64)

    def replay(self) -> Result:
        """The same tensors every time, overwritten."""
        done = 0
        for launches, call in self.host_calls:
            threads.run(self._launches[done:launches])
            call()
            done = launches
        threads.run(self._launches[done:])
        return self.result

    def seconds(self) -> list[float]:
        """How long each launch took in the last replay."""
        return [nanoseconds / 1e9 for nanoseconds in self._launches[:, threads.NANOSECONDS]]

    def borrow(self, size: int) -> memoryview:
        """Launches run in order, so memory may be lent again once its tensor has been dropped."""
        spare = self._spare[size]
        region = spare.pop() if spare else memory.reserve(size, huge_pages=size >= 1 << 20)
        loan = region[:]
        weakref.finalize(loan, spare.append, region)
        return loan


class _OnlyDispatched(TorchFunctionMode):
    """Any other torch operation would run once, now, and be missing from every replay."""

    _HARMLESS = ("__get__", "__len__", "data_ptr", "element_size", "empty", "stride", "view")

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ not in self._HARMLESS:
            raise RuntimeError(f"torch's {func.__name__} is not dispatched and cannot be recorded")
        return func(*args, **(kwargs or {}))


def output(like: Tensor, *row_shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
    """An uninitialised tensor with as many rows, and as many live ones, as `like`."""
    shape = (len(like), *row_shape)
    if _recording is None:
        return torch.empty(shape, dtype=dtype)
    tensor = memory.as_tensor(_recording.borrow(math.prod(shape) * dtype.itemsize), shape, dtype)
    _recording.counters[tensor.data_ptr()] = live_rows(like)
    return tensor


def live_rows(tensor: Tensor) -> Tensor:
    """The int64 scalar that counts them."""
    if _recording is None:
        return torch.tensor(len(tensor))
    return _recording.counters[tensor.data_ptr()]


def launch(
    kernel: Callable[..., None],
    over: Tensor,
    *arguments: Tensor | float | None,
    rows_per_task: int = 1,
    splits: int = 1,
    streams: Tensor | None = None,
) -> None:
    """Run `splits` tasks for every `rows_per_task` live rows of `over`.

    Tensors arrive as pointers, and a float as a pointer to one float32. `streams` is memory that
    the tasks read in order, which idle threads may fetch beforehand. If `over` is an int64 scalar,
    which an earlier launch may work out, that is the number of rows.
    """
    values = [np.array(a, np.float32) if isinstance(a, float) else a for a in arguments]
    kinds, words = zip(*map(_lower, values), strict=True)
    address = kernel_cache.load(kernel, (None, None, *kinds)).address
    counter = live_rows(over) if over.ndim else over
    stream = (0, 0) if streams is None else (streams.data_ptr(), streams.nbytes)
    row = [address, counter.data_ptr(), rows_per_task, splits, *stream, 0, *words]
    row += [0] * (threads.LAUNCH_WORDS - len(row))
    if _recording is None:
        threads.run(np.array([row], np.int64))
        return
    _recording.rows.append(row)
    _recording.labels.append((kernel.__name__.lstrip("_"), stream[1]))
    for value in values:
        if not isinstance(value, Tensor) or value.data_ptr() not in _recording.counters:
            _recording.keep_alive.append(value)


def call_on_host(function: Callable[..., object], *tensors: Tensor) -> None:
    """Between two launches, call Python with the live rows of these tensors."""
    if _recording is None:
        function(*tensors)
        return
    # The tensors themselves must be let go, so that their memory can be lent again.
    views = [(_alias(tensor), live_rows(tensor)) for tensor in tensors]
    _recording.host_calls.append(
        (len(_recording.rows), lambda: function(*(view[: int(rows)] for view, rows in views)))
    )


def _alias(tensor: Tensor) -> Tensor:
    region = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return memory.as_tensor(memoryview(region), tensor.shape, tensor.dtype)


@inline
def task_rows(task: int, rows: int, rows_per_task: int) -> range:
    return range(task * rows_per_task, min((task + 1) * rows_per_task, rows))


def _lower(value: Any) -> tuple[str | int | None, int]:
    """An argument's entry in the kernel's signature, and the word that is passed."""
    if isinstance(value, Tensor):
        return _ELEMENTS[value.dtype], value.data_ptr()
    if isinstance(value, np.ndarray):
        return "float32", value.ctypes.data
    return int(value) if isinstance(value, Constant) else None, int(value)
