"""Slots of anonymous shared memory, which vanish with the last process that maps them."""

import fcntl
import mmap
import os

from onward_protocol.errors import OnwardError, ProtocolError

SLOTS = 4
SLOT_BYTES = 1 << 20
_RING_BYTES = SLOTS * SLOT_BYTES


def create_ring() -> int:
    """A descriptor for a new ring, with every page reserved so that no write can fault."""
    descriptor = os.memfd_create("onward-ring", os.MFD_CLOEXEC | os.MFD_ALLOW_SEALING)
    try:
        os.posix_fallocate(descriptor, 0, _RING_BYTES)
    except OSError as error:
        os.close(descriptor)
        raise OnwardError(f"cannot reserve {_RING_BYTES >> 20} MiB of shared memory") from error
    fcntl.fcntl(descriptor, fcntl.F_ADD_SEALS, fcntl.F_SEAL_SHRINK)
    return descriptor


def map_ring(descriptor: int) -> list[memoryview]:
    try:
        # Reading from a ring that its sender had shrunk would kill this process.
        if not fcntl.fcntl(descriptor, fcntl.F_GET_SEALS) & fcntl.F_SEAL_SHRINK:
            raise ValueError("it is not sealed")
        memory = memoryview(mmap.mmap(descriptor, _RING_BYTES))
    except (OSError, ValueError) as error:
        raise ProtocolError(f"cannot map the shared-memory ring: {error}") from error
    return [memory[slot * SLOT_BYTES : (slot + 1) * SLOT_BYTES] for slot in range(SLOTS)]


def handover_path(address: str) -> str:
    """The Unix socket, beside a worker's own, that brings it a ring and announces its slots."""
    if not address.startswith("ipc://"):
        raise OnwardError(f"shared memory needs an ipc:// address, not {address}")
    return address.removeprefix("ipc://") + ".ring"
