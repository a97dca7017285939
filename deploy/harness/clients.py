"""The ways in which clients behave in a soak, well and badly. Each returns how its request went."""

import asyncio
import random
import socket
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Self

import aiohttp

from harness.target import Json, Target, chat
from harness.workloads import mixed_requests

EXPECTED = {"completed", "HTTP 429", "left early", "stopped reading", "bad, and refused"}
TOKENS = 48
_HEADERS = {"Content-Type": "application/json"}
_BAD_BODIES: tuple[Json | str, ...] = (
    '{"messages": [',
    "[" * 10_000,
    {"messages": []},
    {"messages": [{"role": "user", "content": 7}]},
    chat("Hello", -1),
    chat("Hello", 10**9, min_tokens=10**9),
    chat("Hello", 8, temperature="warm"),
    chat("Hello", 8, n=10**6),
    chat("Hello", 8, stop=["."] * 10_000),
    chat("Hello", 8, model="another"),
    chat("Hello", 8, response_format={"type": "json_schema", "json_schema": {"schema": 7}}),
)


class Clients:
    def __init__(self, target: Target, generator: random.Random, longest_wait: float) -> None:
        self._target, self._generator, self._longest_wait = target, generator, longest_wait
        self._requests = mixed_requests(TOKENS, generator)
        self._url = target.server.url("chat/completions")
        self._narrow = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, socket_factory=_narrow_socket),
            headers=target.session.headers,
            timeout=target.session.timeout,
            read_bufsize=1024,
        )
        self.shares: dict[Callable[[], Awaitable[str]], float] = {
            self.read_all: 0.7,
            self.give_up: 0.08,
            self.leave_midway: 0.05,
            self.stop_reading: 0.02,
            self.send_half: 0.02,
            self.send_nonsense: 0.11,
            self.use_wrong_key: 0.02,
        }

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._narrow.close()

    async def visit(self) -> str:
        [behave] = self._generator.choices(list(self.shares), list(self.shares.values()))
        try:
            return await behave()
        except (aiohttp.ClientError, OSError) as error:
            return f"{type(error).__name__}: {error}"

    async def read_all(self) -> str:
        result = await self._target.ask(next(self._requests))
        return "HTTP 429" if result.found_queue_full else result.failure or "completed"

    async def give_up(self) -> str:
        """Waits only so long for an unstreamed reply."""
        with suppress(TimeoutError):
            async with asyncio.timeout(self._wait()), self._post(next(self._requests)) as response:
                return "completed" if response.ok else f"HTTP {response.status}"
        return "left early"

    async def leave_midway(self) -> str:
        async with self._post(next(self._requests) | {"stream": True}) as response:
            for _ in range(self._generator.randrange(TOKENS)):
                await response.content.readline()
            response.close()
            return "left early" if response.ok else f"HTTP {response.status}"

    async def stop_reading(self) -> str:
        """Asks for more bytes than the buffers between the two ends can hold."""
        fields = {"stream": True, "ignore_eos": True, "logprobs": True, "top_logprobs": 20}
        request = chat("Tell a story.", 256, **fields)
        async with self._narrow.post(self._url, json=request) as response:
            if not response.ok:
                return f"HTTP {response.status}"
            await response.content.read(4096)
            await asyncio.sleep(self._wait())
            response.close()
            return "stopped reading"

    async def send_half(self) -> str:
        async def half() -> AsyncIterator[bytes]:
            yield b'{"messages": ['
            await asyncio.Event().wait()

        with suppress(TimeoutError):
            async with asyncio.timeout(self._wait()), self._post(half()) as response:
                return f"HTTP {response.status}"
        return "left early"

    async def send_nonsense(self) -> str:
        async with self._post(self._generator.choice(_BAD_BODIES)) as response:
            return await _refusal(response)

    async def use_wrong_key(self) -> str:
        async with self._post(next(self._requests), Authorization="Bearer wrong") as response:
            return await _refusal(response)

    def _post(
        self, body: object, **headers: str
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]:
        content: Json = {"json": body} if isinstance(body, dict) else {"data": body}
        return self._target.session.post(self._url, headers=_HEADERS | headers, **content)

    def _wait(self) -> float:
        return self._generator.uniform(0, self._longest_wait)


async def _refusal(response: aiohttp.ClientResponse) -> str:
    await response.read()
    return "bad, and refused" if 400 <= response.status < 500 else f"HTTP {response.status}"


def _narrow_socket(address: aiohttp.AddrInfoType) -> socket.socket:
    """Loopback's large segments would let the kernel buffer megabytes for a reader that stops."""
    narrow = socket.socket(*address[:3])
    narrow.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    narrow.setsockopt(socket.IPPROTO_TCP, socket.TCP_MAXSEG, 536)
    return narrow
