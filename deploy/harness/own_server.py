"""A server that a script starts for itself, and may therefore measure and harm."""

import asyncio
import os
import re
import resource
import secrets
import sys
import tempfile
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import psutil

from harness.target import RUNNING, WAITING, Target, until
from onward.cli.bench.client import Server
from onward_protocol.errors import OnwardError

CHILDREN = ("onward-scheduler", "onward-worker-0")
START_SECONDS = 1800
"""The first start downloads and compiles."""


class OwnServer:
    def __init__(self, process: psutil.Popen, log: Path, keys: list[str]) -> None:
        self.process, self._log, self._keys = process, log, keys

    def child(self, title: str) -> psutil.Process | None:
        self._require_running()
        for child in self.process.children():
            with suppress(psutil.NoSuchProcess):
                if " ".join(child.cmdline()).strip() == title:
                    return child
        return None

    def target(self, tenant: int = 0) -> Target:
        """There are two tenants, each with a key of its own."""
        url = self._url()
        assert url is not None
        return Target(Server(url, self._keys[tenant]))

    async def is_ready(self) -> bool:
        self._require_running()
        return self._url() is not None

    async def leftovers(self) -> list[str]:
        """What the server still holds, some time after its last client left."""
        async with self.target() as target:

            async def idle() -> bool:
                return not await target.metric(RUNNING, WAITING, "vllm:kv_cache_usage_perc")

            try:
                await until(idle, 60, "every request to end and every block to be returned")
            except OnwardError as error:
                return [str(error)]
        return ["the log has a traceback"] if "Traceback" in self._log.read_text() else []

    def _url(self) -> str | None:
        found = re.search(r"serving .+ at (\S+)/v1 ", self._log.read_text())
        return found[1] if found else None

    def _require_running(self) -> None:
        if (status := self.process.poll()) is not None:
            last_words = self._log.read_text().strip().rpartition("\n")[2]
            raise OnwardError(f"the server exited with status {status}: {last_words}")


@asynccontextmanager
async def serve(model: str, flags: Sequence[str]) -> AsyncIterator[OwnServer]:
    keys = [secrets.token_hex(16) for _ in range(2)]
    onward = Path(sys.executable).with_name("onward")
    with tempfile.NamedTemporaryFile("a", prefix="onward-", suffix=".log", delete=False) as log:
        print(f"Starting {model}, with its log in {log.name}", flush=True)
        process = psutil.Popen(
            [onward, "serve", model, "--port", "0", "--drain-seconds", "0", *flags],
            env=os.environ | {"ONWARD_API_KEY": " ".join(keys)},
            stdout=log,
            stderr=log,
        )
    # Only now, so that the server starts with the limit that a user's would have.
    max_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_files, max_files))
    try:
        server = OwnServer(process, Path(log.name), keys)
        await until(server.is_ready, START_SECONDS, "the server to start")
        yield server
    finally:
        await asyncio.to_thread(_stop, process)


def _stop(process: psutil.Popen) -> None:
    with suppress(psutil.NoSuchProcess):
        family = [process, *process.children(recursive=True)]
        process.terminate()
        with suppress(psutil.TimeoutExpired):
            process.wait(15)
        for member in family:  # A frozen child cannot notice that its server is gone.
            with suppress(psutil.NoSuchProcess):
                member.kill()
