"""A multi-turn workload: each user sends the whole conversation so far, and a new passage."""

import asyncio
import json
import uuid
from statistics import mean
from time import perf_counter
from typing import NamedTuple

import aiohttp

from onward.cli.bench.client import STREAMED, Server, exchange, first_model
from onward.cli.bench.stream import CompletedRequest, FailedRequest, events, parse_stream
from onward_protocol.errors import OnwardError

_ANSWER_TOKENS = 32


class Figures(NamedTuple):
    first_token_ms: float
    tokens_per_second: float
    hit_rate: float


async def converse(server: Server, scripts: list[list[str]]) -> Figures:
    """All users talk at once. A script has one user's messages."""
    fields = {"model": await first_model(server), "cache_salt": uuid.uuid4().hex, **STREAMED}
    fields |= {"max_tokens": _ANSWER_TOKENS, "ignore_eos": True, "temperature": 0}
    replies: list[CompletedRequest] = []
    cached: list[int] = []

    async def talk(session: aiohttp.ClientSession, script: list[str]) -> None:
        messages = []
        for text in script:
            messages.append({"role": "user", "content": text})
            body = fields | {"messages": messages}
            pieces = await exchange(session, server.url("chat/completions"), body)
            if isinstance(pieces, FailedRequest):
                raise OnwardError(pieces.cause)
            if isinstance(reply := parse_stream(pieces), FailedRequest):
                raise OnwardError(reply.cause)
            *chunks, last = (json.loads(data) for _, data in events(pieces))
            answer = "".join(chunk["choices"][0]["delta"].get("content") or "" for chunk in chunks)
            messages.append({"role": "assistant", "content": answer})
            replies.append(reply)
            cached.append(last["usage"]["prompt_tokens_details"]["cached_tokens"])

    async with server.session() as session:
        start = perf_counter()
        await asyncio.gather(*(talk(session, script) for script in scripts))
        seconds = perf_counter() - start
    return Figures(
        1000 * mean(reply.chunk_times[0] for reply in replies),
        sum(reply.output_tokens for reply in replies) / seconds,
        sum(cached) / sum(reply.input_tokens for reply in replies),
    )
