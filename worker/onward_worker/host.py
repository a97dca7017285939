"""How many cores and how much memory this process may use, cgroup limits included."""

import ctypes
import gc
import math
import os
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")


def thread_count() -> int:
    """One per physical core, unless OMP_NUM_THREADS says otherwise."""
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(wanted) > 0:
        return int(wanted)
    allowed = os.sched_getaffinity(0)
    siblings = {_read(_CPUS / f"cpu{cpu}/topology/thread_siblings_list") or cpu for cpu in allowed}
    cores = len(siblings)
    for group in _control_groups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period)))
    return cores


def available_memory() -> int:
    available: int = psutil.virtual_memory().available
    for group in _control_groups("memory"):
        limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
        if limit.isdigit():
            # Files cached in the group make way, so only anonymous memory counts as used.
            usage = dict(line.split() for line in _read(group / "memory.stat").splitlines())
            available = min(
                available, int(limit) - int(usage.get("anon", usage.get("total_rss", 0)))
            )
    return available


def return_freed_memory() -> None:
    """Loading and compiling free far more than serving will reuse, and glibc would keep it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in cgroup v2 or v1."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
