"""Sends streamed requests to an OpenAI-style server and records what comes back."""

import asyncio
import json
import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any

import aiohttp
from yarl import URL

from onward.cli.bench.prompts import Prompt
from onward.cli.bench.stream import (
    CompletedRequest,
    FailedRequest,
    Piece,
    error_message,
    parse_stream,
)
from onward.errors import printable
from onward_protocol.errors import OnwardError

STREAMED = {"stream": True, "stream_options": {"include_usage": True}}
_MAX_RESPONSE_BYTES = 256 << 20


@dataclass(frozen=True)
class Server:
    base_url: str
    api_key: str | None = field(default=None, repr=False)
    timeout: float = 600
    """Seconds allowed for one whole request."""

    def url(self, path: str, under: str = "/v1") -> URL:
        try:
            base = URL(self.base_url)
        except ValueError as error:
            raise OnwardError(f"{self.base_url} is not a URL: {error}") from None
        if base.scheme not in ("http", "https") or not base.host:
            raise OnwardError(f"{self.base_url} is not a URL like http://127.0.0.1:8000")
        prefix = base.path.rstrip("/").removesuffix("/v1")
        return base.with_path(f"{prefix}{under}/{path}").with_query(base.query)

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # Idle connections go before a server's usual five seconds, so none is reused stale.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=self.timeout),
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        )


@dataclass(frozen=True)
class LoadResult:
    seconds: float
    outcomes: list[CompletedRequest | FailedRequest]


async def first_model(server: Server) -> str:
    url = server.url("models")
    async with server.session() as session:
        response = await exchange(session, url, None)
    if isinstance(response, FailedRequest):
        raise OnwardError(f"cannot list the models at {url.with_user(None)}: {response.cause}")
    try:
        return str(json.loads(_joined(response))["data"][0]["id"])
    except (ValueError, LookupError, TypeError, RecursionError):
        raise OnwardError(f"{url.with_user(None)} lists no model; name one with --model") from None


async def run_load(
    server: Server,
    prompts: Sequence[Prompt],
    fields: Mapping[str, Any],
    *,
    chat: bool = True,
    concurrency: int | None = None,
    rate: float = math.inf,
    seed: int = 0,
    on_done: Callable[[], object] = lambda: None,
) -> LoadResult:
    """Sends each prompt with these request `fields`, at `rate` a second, `concurrency` at most.

    Responses are parsed only after the clock stops: the server may be on the same cores.
    """
    url = server.url("chat/completions" if chat else "completions")
    places = asyncio.Semaphore(concurrency or len(prompts))

    async def send(prompt: Prompt) -> list[Piece] | FailedRequest:
        if chat and isinstance(prompt, str):
            prompt = [{"role": "user", "content": prompt}]
        text = {"messages" if chat else "prompt": prompt}
        response = await exchange(session, url, {**fields, **STREAMED, **text})
        places.release()
        on_done()
        return response

    tasks = []
    async with server.session() as session, asyncio.TaskGroup() as group:
        start = perf_counter()
        for prompt, arrival in zip(prompts, arrival_times(rate, seed), strict=False):
            await asyncio.sleep(max(0, start + arrival - perf_counter()))
            await places.acquire()
            tasks.append(group.create_task(send(prompt)))
        responses = [await task for task in tasks]
        seconds = perf_counter() - start
    return LoadResult(
        seconds, [r if isinstance(r, FailedRequest) else parse_stream(r) for r in responses]
    )


def arrival_times(rate: float, seed: int) -> Iterator[float]:
    """A Poisson process that starts at zero. At an infinite rate, everything arrives then."""
    generator = random.Random(seed)
    time = 0.0
    while True:
        yield time
        time += generator.expovariate(rate)


async def exchange(
    session: aiohttp.ClientSession, url: URL, body: dict[str, Any] | None
) -> list[Piece] | FailedRequest:
    """POSTs the body, or GETs without one, and records each piece of a 200 response."""
    pieces = []
    method = "GET" if body is None else "POST"
    start = perf_counter()
    try:
        async with session.request(method, url, json=body, allow_redirects=False) as response:
            async for piece in response.content.iter_any():
                pieces.append((perf_counter() - start, piece))
                if response.content.total_bytes > _MAX_RESPONSE_BYTES:
                    return FailedRequest(f"the response is over {_MAX_RESPONSE_BYTES >> 20} MiB")
    except TimeoutError:
        return FailedRequest(f"timed out after {session.timeout.total:g} s")
    except (aiohttp.ClientError, ValueError) as error:
        return FailedRequest(printable(f"{type(error).__name__}: {error}"))
    if response.status != 200:
        return FailedRequest(f"HTTP {response.status}: {error_message(_joined(pieces))}")
    return pieces


def _joined(pieces: list[Piece]) -> bytes:
    return b"".join(piece for _, piece in pieces)
