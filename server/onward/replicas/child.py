"""One process of a replica, on this host, and the signs of its life."""

import os
import subprocess
from contextlib import suppress
from typing import NamedTuple

import psutil

from onward_protocol.runtime import logs, process

_HALTED = (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)


class ProcessStatus(NamedTuple):
    status: int | None = None
    """As `Popen.returncode`."""
    reason: str | None = None
    """Why it gave up, if it has said so."""
    halted: bool = False
    user_seconds: float = 0.0
    system_seconds: float = 0.0
    sleeps: int = 0
    """How often its main thread has waited for something."""
    preemptions: int = 0


class Child:
    """It ends, and removes `folder`, when this process does."""

    def __init__(
        self,
        role: str,
        config: object,
        folder: str,
        environment: dict[str, str] | None = None,
        log: int | None = None,
    ) -> None:
        self._folder = folder
        self.process = subprocess.Popen(
            process.command(f"onward_{role}", config, folder),
            stdin=subprocess.PIPE,
            stdout=logs.relayed(logs.STDOUT) if log is None else log,
            stderr=logs.relayed(logs.STDERR) if log is None else log,
            env=os.environ | (environment or {}),
            process_group=0,  # It then does not see Ctrl-C, even while it is still importing.
        )
        self._usage = psutil.Process(self.process.pid)

    def vitals(self) -> ProcessStatus:
        if (status := self.process.poll()) is not None:
            reason = process.reason_file(self._folder, self.process.pid)
            explained = status == process.EXPLAINED_EXIT and reason.exists()
            return ProcessStatus(status, reason.read_text("utf-8") if explained else None)
        with suppress(psutil.Error, OSError), self._usage.oneshot():
            halted, times = self._usage.status() in _HALTED, self._usage.cpu_times()
            return ProcessStatus(None, None, halted, *times[:2], *self._usage.num_ctx_switches())
        return ProcessStatus()  # It is just ending.

    def close(self) -> None:
        with self.process:
            self.process.kill()
