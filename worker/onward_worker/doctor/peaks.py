"""Measures the two limits of a device: the bandwidth of its memory, and its arithmetic."""

import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from onward_worker.doctor.harness import Work
from onward_worker.kernels.platforms import Platform


class Peaks(NamedTuple):
    bytes_per_second: float
    operations_per_second: float

    def least_seconds(self, size: int, operations: int) -> float:
        return max(size / self.bytes_per_second, operations / self.operations_per_second)


def measure(platform: Platform, dtype: torch.dtype) -> Peaks:
    """With the matmul that the platform uses for this dtype."""
    if platform.uses_numba:
        from onward_worker.doctor import cpu_peaks

        stream, matmul = cpu_peaks.stream(), cpu_peaks.matmul(dtype)
    else:
        device = torch.device(platform.device_type)
        stream, matmul = _copy(device), _matmul(device, dtype)
    return Peaks(
        stream.bytes / seconds(stream.run, platform),
        matmul.operations / seconds(matmul.run, platform),
    )


def seconds(run: Callable[[], object], platform: Platform) -> float:
    """Of one call: the best of a few series, each long enough to hide the wait for the device."""

    def series(calls: int) -> float:
        platform.runtime.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            run()
        platform.runtime.synchronize()
        return (time.perf_counter() - start) / calls

    run()
    calls = int(0.02 / series(1)) + 1
    return min(series(calls) for _ in range(3))


def _copy(device: torch.device) -> Work:
    source, destination = torch.ones(2, 1 << (26 if device.type == "cpu" else 28), device=device)
    return Work(lambda: destination.copy_(source), 2 * source.nbytes)


def _matmul(device: torch.device, dtype: torch.dtype) -> Work:
    side = 1024 if device.type == "cpu" else 8192
    x, y = torch.randn(2, side, side, dtype=dtype, device=device)
    return Work(lambda: x @ y.T, 3 * x.nbytes, 2 * side**3)
