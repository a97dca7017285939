"""How soon a model serves at its first start, at later ones, and after its worker is killed."""

import os
import shlex
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Annotated, NamedTuple

import psutil
import urllib3
from engines.base import free_port, spawn
from entry import run_command
from typer import Argument, Option

from onward_protocol.errors import OnwardError
from onward_protocol.hub import disk_cache

ONWARD = str(Path(sys.executable).with_name("onward"))


class Start(NamedTuple):
    ready: float
    recovered: float
    all_gigabytes: float
    """The PSS of all processes, after one reply."""
    worker_gigabytes: float
    worker_peak_gigabytes: float


def startup(
    model: Annotated[str, Argument()] = "HuggingFaceTB/SmolLM2-1.7B-Instruct",
    repeats: Annotated[int, Option(min=1, help="Later starts; the figure is their median.")] = 5,
    onward_args: Annotated[str, Option(help="More arguments for onward.")] = "",
) -> None:
    """Time a model's starts. Run it once before, to download it and compile its kernels."""
    arguments, kernels = [model, *shlex.split(onward_args)], disk_cache.folder("kernels")
    with TemporaryDirectory(dir=kernels.parent) as folder:  # On the disk that a user's cache is on.
        os.environ.setdefault("HF_HOME", str(kernels.parents[1] / "huggingface"))
        os.environ["XDG_CACHE_HOME"] = folder
        Path(folder, "onward").mkdir()
        disk_cache.folder("kernels").symlink_to(kernels)
        first, *later = (_serve(arguments, Path(folder, "log")) for _ in range(1 + repeats))
        first_token = median(_generate(arguments) for _ in range(repeats))
    print(
        "|Start|Ready, s|Recovered, s|All, GB|Worker, GB|Worker's peak, GB|", "|---" * 6, sep="\n"
    )
    for name, figures in (("First", first), ("Later", map(median, zip(*later, strict=True)))):
        print(f"|{name}|{'|'.join(f'{figure:.2f}' for figure in figures)}|")
    print(f"\n`onward generate` prints its first token after {first_token:.2f} s.")


def _serve(arguments: list[str], log: Path) -> Start:
    url, began = f"http://127.0.0.1:{(port := free_port())}", time.perf_counter()

    def is_healthy() -> bool:
        if server.poll() is not None:
            raise OnwardError(f"the server ended: {log.read_text()}")
        with suppress(urllib3.exceptions.HTTPError):
            return urllib3.request("GET", f"{url}/health", retries=False).status == 200
        return False

    with spawn([ONWARD, "serve", *arguments, "--port", str(port)], {}, log) as server:
        ready = _wait(is_healthy) - began
        request = {"model": arguments[0], "prompt": "Once upon a time", "max_tokens": 32}
        urllib3.request("POST", f"{url}/v1/completions", json=request, timeout=None)
        processes = [root := psutil.Process(server.pid), *root.children(recursive=True)]
        worker = next(own for own in processes if own.name().startswith("onward-worker"))
        status = Path(f"/proc/{worker.pid}/status").read_text()
        peak = 1024 * int(status.partition("VmHWM:")[2].split()[0])
        sizes = sum(own.memory_full_info().pss for own in processes), worker.memory_info().rss, peak
        began = time.perf_counter()
        worker.kill()
        _wait(lambda: not is_healthy())
        return Start(ready, _wait(is_healthy) - began, *(size / 1e9 for size in sizes))


def _generate(arguments: list[str]) -> float:
    command, began = [ONWARD, "generate", *arguments, "Name a colour."], time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        if not (process.stdout and process.stdout.read(1)):
            raise OnwardError("onward generate printed nothing")
        seconds = time.perf_counter() - began
        process.terminate()
    return seconds


def _wait(condition: Callable[[], bool]) -> float:
    while not condition():
        time.sleep(0.03)
    return time.perf_counter()


if __name__ == "__main__":
    run_command(startup)
