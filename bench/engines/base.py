"""What every engine has in common."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import uvloop

from onward.cli.bench.client import LoadResult, Server, first_model, run_load
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import ModelFiles, read_json

MAX_CONTEXT = 4352
"""Tokens of the longest request, with room for another model's chat template."""
CORES = sorted(os.sched_getaffinity(0))
HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1", "THP_MEM_ALLOC_ENABLE": "1"}
"""Asks malloc and torch for huge pages, from which a peer streams its weights faster."""

_NO_REPORTING = {"DO_NOT_TRACK": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
_START_SECONDS = 900


@dataclass(frozen=True)
class Setup:
    folder: Path
    """Holds the peers' environments, converted models and logs."""
    model: ModelFiles

    def checkpoint(self) -> Path:
        """The model's folder, with the files that converters and peers read downloaded."""
        for name in ("tokenizer.json", "tokenizer_config.json", "generation_config.json"):
            self.model.find(name)
        weights = self.model.require("model.safetensors", "model.safetensors.index.json")
        if weights.suffix == ".json":
            for shard in set(read_json(weights)["weight_map"].values()):
                self.model.require(shard)
        return self.model.folder.resolve()

    def converted(self, name: str, convert: Callable[[Path], None]) -> Path:
        """The model in a peer's format. An interrupted conversion is never reused."""
        path = self.folder / "models" / "--".join(self.checkpoint().parts[-3:]) / name
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            print(f"Converting the model to {name}", file=sys.stderr)
            convert(partial := path.with_name(f"partial-{name}"))
            partial.rename(path)
        return path

    def installed(self, name: str, install: Callable[[Path], None]) -> Path:
        path = self.folder / name
        if not (path / "installed").exists():
            print(f"Installing a peer in {path}, which takes minutes", file=sys.stderr)
            install(path)
            (path / "installed").touch()
        return path

    def run(self, *command: str | Path, environment: Mapping[str, str] = {}) -> None:
        log = self.folder / "setup.log"
        with spawn(list(map(str, command)), environment, log) as process:
            if process.wait():
                raise OnwardError(f"{Path(command[0]).name} failed; see {log}")


@dataclass(frozen=True)
class Running:
    pid: int
    load: Callable[[list[str], dict[str, Any], int], LoadResult]
    """Runs prompts with these request fields at this concurrency."""


@dataclass(frozen=True)
class Engine(ABC):
    setup: Setup
    format: str

    @abstractmethod
    def install(self) -> str:
        """Does whatever `start` needs and is not yet done, and returns the version."""

    def arguments(self, workload: str) -> list[str]:
        """The best settings for this workload."""
        return []

    @abstractmethod
    def start(self, arguments: list[str], log: Path) -> AbstractContextManager[Running]:
        """Returns once the engine is ready."""


class HttpEngine(Engine):
    @abstractmethod
    def command(self) -> list[str]:
        """Starts a server, given `--host`, `--port` and the arguments."""

    def environment(self) -> dict[str, str]:
        return {}

    @contextmanager
    def serve(self, arguments: list[str], log: Path) -> Iterator[tuple[int, Server, str]]:
        """The process's id, its address and its model's name, once it is ready."""
        port = free_port()
        command = [*self.command(), *arguments, "--host", "127.0.0.1", "--port", str(port)]
        server = Server(f"http://127.0.0.1:{port}")
        with spawn(command, self.environment(), log) as process:
            yield process.pid, server, _wait_for_model(server, process, log)

    @contextmanager
    def start(self, arguments: list[str], log: Path) -> Iterator[Running]:
        with self.serve(arguments, log) as (pid, server, model):

            def load(prompts: list[str], fields: dict[str, Any], concurrency: int) -> LoadResult:
                fields = fields | {"model": model}
                return uvloop.run(run_load(server, prompts, fields, concurrency=concurrency))

            yield Running(pid, load)


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return int(probe.getsockname()[1])


@contextmanager
def spawn(
    command: list[str], environment: Mapping[str, str], log: Path, *, piped: bool = False
) -> Iterator[subprocess.Popen[str]]:
    """A process that ends with the block, together with every process that it started."""
    with log.open("w") as output:
        try:
            process = subprocess.Popen(
                command,
                env={**os.environ, **_NO_REPORTING, **environment},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE if piped else output,
                stderr=output,
                text=True,
                start_new_session=True,
            )
        except OSError as error:
            raise OnwardError(f"cannot run {command[0]}: {error.strerror}") from None
    with process:
        try:
            yield process
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


@contextmanager
def drive(command: list[Any], log: Path) -> Iterator[tuple[int, Callable[..., Any]]]:
    """A driver's process id, and a function that sends it a line of JSON and reads its answer."""
    with spawn(list(map(str, command)), HUGE_PAGES, log, piped=True) as process:

        def ask(*work: Any) -> Any:
            print(json.dumps(work), file=process.stdin, flush=True)
            if not (line := process.stdout and process.stdout.readline()):
                raise OnwardError(f"the peer ended; see {log}")
            return json.loads(line)

        yield process.pid, ask


def _wait_for_model(server: Server, process: subprocess.Popen[str], log: Path) -> str:
    deadline = time.monotonic() + _START_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        with suppress(OnwardError):
            return uvloop.run(first_model(server))
        time.sleep(0.05)
    raise OnwardError(f"the server did not start; see {log}")
