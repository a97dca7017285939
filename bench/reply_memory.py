"""The server process's memory under large replies, and under clients that do not read.

Run as `python bench/reply_memory.py`. Each case gets a new server.
"""

import asyncio
import re
import subprocess
import sys
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import aiohttp
from entry import run_command
from typer import Option

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SETTLING_SECONDS = 10
_LOGITS = {"prompt": list(range(1000, 1500)), "all_positions": True}
_CHAT = {"messages": [{"role": "user", "content": "Tell me a story."}], "ignore_eos": True}
_SCORED = _CHAT | {"n": 128, "max_tokens": 256, "logprobs": True, "top_logprobs": 20}
_POOLING = ("--runner", "pooling", "--max-queued-requests", "16384")


class Case(NamedTuple):
    path: str
    body: dict[str, Any]
    clients: int
    reads: bool
    flags: tuple[str, ...] = ()


CASES = {
    "unread-logits": Case("logits", _LOGITS, 40, False),
    "read-logits": Case("logits", _LOGITS | {"encoding_format": "safetensors"}, 40, True),
    "logprobs": Case("chat/completions", _SCORED, 1, True),
    "unread-stream": Case("chat/completions", _SCORED | {"stream": True}, 2, False),
    "unread-embeddings": Case("embeddings", {"input": ["a"] * 2048}, 8, False, _POOLING),
}


@contextmanager
def serving(model: str, flags: tuple[str, ...]) -> Iterator[tuple[str, Path]]:
    """Its URL, and its folder in /proc."""
    command = [Path(sys.executable).with_name("onward"), "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            urls = (re.search(r" at (\S+/v1) ", line) for line in server.stderr)
            if not (url := next(filter(None, urls), None)):
                sys.exit("the server did not start")
            threading.Thread(target=server.stderr.read, daemon=True).start()
            yield url[1], Path(f"/proc/{server.pid}")
        finally:
            server.terminate()


def megabytes(process: Path, name: str) -> float:
    return int(re.search(rf"{name}:\s*(\d+)", (process / "status").read_text())[1]) * 1024 / 1e6


async def measure(case: Case, url: str, process: Path) -> str:
    async def ask() -> int:
        reply = await replies.enter_async_context(http.post(f"{url}/{case.path}", json=case.body))
        while case.reads and await reply.content.readany():
            pass
        return reply.status

    (process / "clear_refs").write_text("5")  # Resets the peak.
    idle, timeout = megabytes(process, "VmRSS"), aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(timeout=timeout) as http, AsyncExitStack() as replies:
        statuses = Counter(await asyncio.gather(*(ask() for _ in range(case.clients))))
        peak = 0.0
        while peak < (peak := megabytes(process, "VmHWM")) - 1:
            await asyncio.sleep(_SETTLING_SECONDS)
    return f"{peak - idle:6,.0f} MB above idle; statuses {dict(statuses)}"


def main(
    model: str = MODEL,
    case: Annotated[list[str] | None, Option(help=f"Of {', '.join(CASES)}. Default: all.")] = None,
) -> None:
    for name in case or CASES:
        with serving(model, CASES[name].flags) as server:
            print(f"{name:18}", asyncio.run(measure(CASES[name], *server)), flush=True)


if __name__ == "__main__":
    run_command(main)
