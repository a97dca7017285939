"""How ranks find each other, check that they agree, and form their groups."""

import functools
import json
import mmap
import os
import socket
from datetime import timedelta
from pathlib import Path
from urllib.parse import urlsplit

from torch import distributed
from torch._C._distributed_c10d import FileStore, Store, TCPStore

from onward_protocol.control import TO_WORKER, WorkerConfig
from onward_protocol.errors import OnwardError
from onward_protocol.parallel import Rank
from onward_worker.distributed.groups import RankGroup, Ranks, TorchGroup
from onward_worker.kernels.platforms import Platform

_ARRIVAL_PATIENCE = timedelta(hours=6)
"""A rank may be downloading. Noticing that one is lost is the server's job."""
_PATIENCE = timedelta(minutes=30)
"""Once all have arrived. One may still be that much slower to read its weights and to compile."""


def join(config: WorkerConfig, platform: Platform, facts: dict[str, str]) -> Ranks:
    """Every rank must bring the same `facts` about its model."""
    rank, store = config.rank, _open_store(config.rank)
    own = {"protocol version": TO_WORKER.version, **facts, "platform": platform.name}
    for index, theirs in enumerate(_exchange(store, rank, "facts", json.dumps(own))):
        for what, value in json.loads(theirs).items():
            if value != own.get(what):
                raise OnwardError(f"ranks {index} and {rank.index} differ in their {what}")
    store.set_timeout(_PATIENCE)
    one_host = len(set(_exchange(store, rank, "host", _host_identity()))) == 1
    if one_host and platform.uses_numba:
        form = functools.partial(_mailbox_group, store)
    else:
        _start_torch(store, rank, platform, one_host)
        ordered = config.deterministic or not platform.is_accelerator
        form = functools.partial(_torch_group, platform, ordered)

    def divide(groups: list[range]) -> RankGroup:
        """Every rank forms every group, as torch requires, and keeps its own."""
        formed = [form(members, rank.index) for members in groups if len(members) > 1]
        return next(filter(None, formed), RankGroup())

    size, width = rank.size, rank.tensor_size
    tensor = divide([range(first, first + width) for first in range(0, size, width)])
    data = divide([range(first, size, width) for first in range(width)])
    whole = [group for group in (tensor, data) if group.size == size]
    return Ranks(tensor, data, whole[0] if whole else divide([range(size)]), rank)


def check_experts(config: WorkerConfig, architecture: str, experts: int) -> None:
    """Refuses ranks among which a model with so many experts in a layer cannot be divided."""
    if (rank := config.rank).data_size > 1 and (config.draft_length or config.draft_model):
        raise OnwardError(
            f"{'--draft-model' if config.draft_model else '--speculate'} cannot be honoured with "
            "both --data-parallel-size and --enable-expert-parallel"
        )
    if not rank.expert_parallel:
        return
    if not experts:
        raise OnwardError(
            f"--enable-expert-parallel: {architecture} has no experts that onward can spread"
        )
    if rank.redundant_experts > (most := experts * (rank.size - 1)):
        raise OnwardError(f"--num-redundant-experts: {most} already put every expert on every rank")
    if rank.size > (physical := experts + rank.redundant_experts):
        raise OnwardError(
            f"--enable-expert-parallel: {physical} experts cannot fill {rank.size} ranks"
        )


def _open_store(rank: Rank) -> Store:
    if (url := urlsplit(rank.rendezvous)).scheme == "tcp":
        host, port, listens = str(url.hostname), url.port or 0, rank.index == 0
        # The store's own socket would listen on every interface.
        listener = socket.create_server((host, port)).detach() if listens else None
        return TCPStore(
            host, port, rank.size, listens, _ARRIVAL_PATIENCE, master_listen_fd=listener
        )
    store = FileStore(rank.rendezvous, rank.size)
    store.set_timeout(_ARRIVAL_PATIENCE)
    return store


def _exchange(store: Store, rank: Rank, topic: str, value: str) -> list[bytes]:
    store.set(f"{topic} {rank.index}", value)
    return [store.get(f"{topic} {index}") for index in range(rank.size)]


def _host_identity() -> str:
    spaces = [Path("/proc/self/ns", kind).stat().st_ino for kind in ("pid", "net")]
    return f"{Path('/proc/sys/kernel/random/boot_id').read_text()} {spaces}"


def _mailbox_group(store: Store, members: range, index: int) -> RankGroup | None:
    """The memory has no name: the others open it through the first member's descriptor."""
    from onward_worker.distributed.cpu_groups import MailboxGroup
    from onward_worker.kernels.cpu.collectives import MAILBOX_BYTES

    if index not in members:
        return None
    size, key = len(members) * MAILBOX_BYTES, f"mailboxes {members}"
    if index == members[0]:
        descriptor = os.memfd_create("onward-mailboxes")
        os.posix_fallocate(descriptor, 0, size)
        store.set(key, f"/proc/{os.getpid()}/fd/{descriptor}")
    with Path(store.get(key).decode()).open("r+b") as file:
        return MailboxGroup(members.index(index), len(members), mmap.mmap(file.fileno(), size))


def _start_torch(store: Store, rank: Rank, platform: Platform, one_host: bool) -> None:
    if one_host:
        os.environ |= dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo")
    # Gloo's threads would otherwise keep preempting each other, at ten times the latency.
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
    backends = {"cpu": "gloo", platform.device_type: platform.collectives}
    backend = ",".join(f"{device}:{name}" for device, name in backends.items())
    distributed.init_process_group(
        backend, store=store, rank=rank.index, world_size=rank.size, timeout=_PATIENCE
    )


def _torch_group(platform: Platform, ordered: bool, members: range, index: int) -> RankGroup | None:
    group = distributed.new_group(list(members), timeout=_PATIENCE)
    if index not in members:
        return None
    if platform.uses_numba:
        from onward_worker.distributed.cpu_groups import GlooGroup

        return GlooGroup(group, ordered)
    return TorchGroup(group, ordered)
