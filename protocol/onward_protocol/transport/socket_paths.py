"""Reaches Unix sockets whose paths are too long for an address, as under a long TMPDIR."""

import os
from contextlib import ExitStack
from pathlib import Path

_MAX_PATH_BYTES = 107


def short_path(path: str, held: ExitStack) -> str:
    """The same file, through a descriptor of its folder if need be, until `held` closes."""
    if len(os.fsencode(path)) <= _MAX_PATH_BYTES:
        return path
    folder = os.open(Path(path).parent, os.O_PATH)
    held.callback(os.close, folder)
    return f"/proc/{os.getpid()}/fd/{folder}/{Path(path).name}"


def short_address(address: str, held: ExitStack) -> str:
    """The same for one of ZeroMQ's addresses."""
    scheme, _, path = address.partition("://")
    return f"ipc://{short_path(path, held)}" if scheme == "ipc" else address
