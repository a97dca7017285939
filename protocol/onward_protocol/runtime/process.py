"""How the scheduler and the workers are started, and why they never outlive the server."""

import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from setproctitle import setproctitle

from onward_protocol.codec import Codec
from onward_protocol.errors import OnwardError

EXPLAINED_EXIT = 2
"""The status of a process that has said why it cannot go on."""

Config = TypeVar("Config")


def command(package: str, config: object, socket_folder: str | None = None) -> list[str]:
    """The command that runs a package's `__main__` with this configuration.

    Given a `socket_folder`, the process is supervised: its standard input must be a pipe that the
    parent holds open. When that closes, however the parent ended, it removes the folder and exits.
    """
    header, _ = Codec(type(config)).encode(config)
    folder = [] if socket_folder is None else [socket_folder]
    return [sys.executable, "-P", "-m", package, header.hex(), *folder]


def run(title: str, kind: type[Config], main: Callable[[Config], None]) -> None:
    """The body of a process started by `command`."""
    header, *folder = sys.argv[1:]
    setproctitle(title)
    if folder:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on.
        threading.Thread(target=_exit_with_parent, args=folder, daemon=True).start()
    else:
        signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main(Codec(kind).decode(bytes.fromhex(header), b""))
    except KeyboardInterrupt:
        pass
    except OnwardError as error:
        if folder:
            reason_file(folder[0], os.getpid()).write_text(str(error), "utf-8", "backslashreplace")
        else:
            report(error)
        sys.exit(EXPLAINED_EXIT)


def reason_file(socket_folder: str, pid: int) -> Path:
    """Where a supervised process tells its parent why it cannot go on."""
    return Path(socket_folder, f"reason-{pid}")


def report(error: OnwardError) -> None:
    print("onward: error:", *str(error).split(), file=sys.stderr)


def _exit_with_parent(socket_folder: str) -> None:
    os.read(sys.stdin.fileno(), 1)
    shutil.rmtree(socket_folder, ignore_errors=True)
    os._exit(0)
