"""A server under test, as its clients and its monitoring see it."""

import asyncio
import json
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter
from typing import Any, Self

from prometheus_client.parser import text_string_to_metric_families

from onward.cli.bench.client import STREAMED, Server, exchange
from onward.cli.bench.stream import FailedRequest, events, parse_stream
from onward_protocol.errors import OnwardError

Json = dict[str, Any]
RUNNING, WAITING = "vllm:num_requests_running", "vllm:num_requests_waiting"
GENERATED = "vllm:generation_tokens_total"
_POLL_SECONDS = 0.05


def chat(prompt: str, max_tokens: int, **fields: Any) -> Json:
    messages = [{"role": "user", "content": prompt}]
    return {"messages": messages, "max_tokens": max_tokens, **fields}


@dataclass(frozen=True)
class RequestResult:
    request: Json
    sent: float
    failure: str | None = None
    times: list[float] = field(default_factory=list)
    """When each chunk of output arrived, by `perf_counter`, like `sent`."""
    choices: dict[int, list[str]] = field(default_factory=dict)
    """Each choice's text and finish reason."""

    @property
    def found_queue_full(self) -> bool:
        return (self.failure or "").startswith("HTTP 429")

    @property
    def first_token_seconds(self) -> float:
        return self.times[0] - self.sent

    def longest_pause(self, start: float, end: float) -> float:
        """The longest gap between two chunks that overlaps this period."""
        return max((b - a for a, b in pairwise(self.times) if b > start and a < end), default=0.0)


class Target:
    def __init__(self, server: Server) -> None:
        self.server, self.session = server, server.session()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.session.close()

    async def probe(self, path: str) -> str | None:
        """Why a health endpoint fails, or None if it returns 200."""
        response = await exchange(self.session, self.server.url(path, under=""), None)
        return response.cause if isinstance(response, FailedRequest) else None

    async def metric(self, *names: str, **label_prefixes: str) -> float:
        """The sum of these metrics' samples, of those whose labels start as given."""
        response = await exchange(self.session, self.server.url("metrics", under=""), None)
        if isinstance(response, FailedRequest):
            raise OnwardError(f"cannot read /metrics: {response.cause}")
        lines = b"".join(piece for _, piece in response).decode().splitlines()
        # Parsing every histogram at each poll would take the cores from the server.
        text = "\n".join(line for line in lines if line.startswith(names))
        if missing := [name for name in names if name not in text]:
            raise OnwardError(f"/metrics lacks {missing[0]}")
        return sum(
            sample.value
            for family in text_string_to_metric_families(text)
            for sample in family.samples
            if all(sample.labels[name].startswith(start) for name, start in label_prefixes.items())
        )

    async def wait_for_tokens(self, count: int) -> None:
        """Until the server has generated this many more."""
        goal = await self.metric(GENERATED) + count

        async def reached() -> bool:
            return await self.metric(GENERATED) >= goal

        await until(reached, self.server.timeout, "tokens to flow")

    async def ask(self, request: Json) -> RequestResult:
        """Streams a chat."""
        sent = perf_counter()
        url = self.server.url("chat/completions")
        pieces = await exchange(self.session, url, request | STREAMED)
        if isinstance(pieces, FailedRequest):
            return RequestResult(request, sent, pieces.cause)
        if isinstance(reply := parse_stream(pieces), FailedRequest):
            return RequestResult(request, sent, reply.cause)
        choices: dict[int, list[str]] = defaultdict(lambda: ["", ""])
        for _, data in events(pieces):
            for choice in json.loads(data)["choices"]:
                choices[choice["index"]][0] += choice["delta"].get("content") or ""
                choices[choice["index"]][1] += choice.get("finish_reason") or ""
        return RequestResult(
            request, sent, None, [sent + t for t in reply.chunk_times], dict(choices)
        )

    @asynccontextmanager
    async def kept_busy(
        self, requests: Iterator[Json], streams: int
    ) -> AsyncIterator[list[RequestResult]]:
        """Keeps this many requests open. Leaving the block waits for the last results."""
        results: list[RequestResult] = []
        wanted = True

        async def stream() -> None:
            while wanted:
                results.append(result := await self.ask(next(requests)))
                if result.failure:
                    await asyncio.sleep(0.5)

        tasks = [asyncio.create_task(stream()) for _ in range(streams)]
        try:
            yield results
            wanted = False
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()


async def until(condition: Callable[[], Awaitable[bool]], seconds: float, awaited: str) -> None:
    try:
        async with asyncio.timeout(seconds):
            while not await condition():
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise OnwardError(f"waited {seconds:g} s in vain for {awaited}") from None


def failures(results: list[RequestResult]) -> list[str]:
    return [f"a request failed: {result.failure}" for result in results if result.failure]
