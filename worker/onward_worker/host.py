"""How many cores and how much memory this process may use, cgroup limits included."""

import ctypes
import gc
import math
import os
import weakref
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import psutil

_CGROUPS = Path("/sys/fs/cgroup")
_MEMBERSHIP = Path("/proc/self/cgroup")
_CPUS = Path("/sys/devices/system/cpu")
_sharers = 1
mapped_weights: weakref.WeakSet[Any] = weakref.WeakSet()
"""Linux counts their pages as available, though every step needs them."""


def sleep_when_idle() -> None:
    """Call before torch loads. OpenMP's idle threads would otherwise spin on the kernels' cores."""
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")


def take_share(index: int, count: int) -> None:
    """Keep to one of `count` equal shares of the cores and memory. Call before torch loads.

    Shares are runs of whole cores in the order of their NUMA nodes, and Linux takes a process's
    memory from the node that it runs on.
    """
    global _sharers
    if count > 1:
        _sharers, cores = count, _cores()
        first, end = (len(cores) * i // count for i in (index, index + 1))
        os.sched_setaffinity(
            0, [cpu for core in cores[first : max(end, first + 1)] for cpu in core]
        )


def thread_count() -> int:
    """One per physical core, unless OMP_NUM_THREADS says otherwise."""
    if (wanted := os.environ.get("OMP_NUM_THREADS", "")).isdigit() and int(wanted) > 0:
        return int(wanted)
    cores = len(_cores())
    for group in _control_groups("cpu"):
        quota, _, period = _read(group / "cpu.max").partition(" ")
        if not quota:
            quota, period = _read(group / "cpu.cfs_quota_us"), _read(group / "cpu.cfs_period_us")
        if quota.isdigit():
            cores = min(cores, math.ceil(int(quota) / int(period) / _sharers))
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


def memory_share() -> int:
    """What is available to this worker, if all those on the host are to have as much.

    What the others hold is out of their shares, or a successor would get less than the first had.
    """
    available, held = available_memory(), _held_by_workers() if _sharers > 1 else {}
    unused = (available + sum(held.values())) // _sharers - held.get(os.getpid(), 0)
    share = min(max(unused, available // _sharers), available)
    return max(share - sum(map(len, mapped_weights)), 0)


def return_freed_memory() -> None:
    """Loading and compiling free far more than serving will reuse, and glibc would keep it."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)


def _held_by_workers() -> dict[int, int]:
    """Anonymous bytes by process id, of this user's workers. Under Ray they share no parent."""
    held = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.name().startswith("onward-worker") and process.uids().real == os.getuid():
                memory = process.memory_info()
                held[process.pid] = memory.rss - memory.shared
    return held


def _cores() -> list[list[int]]:
    """The allowed processors of each physical core, by NUMA node."""
    cores: dict[tuple[str, object], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = _CPUS / f"cpu{cpu}"
        node = next((path.name for path in folder.glob("node*")), "")
        cores.setdefault((node, _read(folder / "topology/thread_siblings_list") or cpu), []).append(
            cpu
        )
    return [cores[key] for key in sorted(cores, key=lambda key: key[0])]


def _control_groups(controller: str) -> Iterator[Path]:
    """This process's group and its ancestors, in cgroup v2 or v1."""
    for line in _read(_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            group = Path(path.lstrip("/"))
            yield from (_CGROUPS / controllers / folder for folder in (group, *group.parents))


def _read(path: Path) -> str:
    return path.read_text().strip() if path.exists() else ""
