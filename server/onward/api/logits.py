"""`/v1/logits`: whole rows of logits, written out as they are computed."""

import asyncio
import base64
from collections.abc import AsyncGenerator
from contextlib import aclosing

from fastapi import Request, Response
from pydantic_core import to_json

from onward.api.reading import read_request
from onward.api.responses import start_stream
from onward.bodies.requests import LogitsRequest
from onward.errors import RequestError
from onward_protocol.arrays import F32

MAX_LOGIT_ROWS = 2048


async def compute_logits(request: Request) -> Response:
    model, body = await read_request(request, LogitsRequest)
    [(token_ids, _)] = await model.encode([body.prompt])
    if body.all_positions and len(token_ids) > MAX_LOGIT_ROWS:
        message = f"all_positions would return {len(token_ids)} rows; the limit is {MAX_LOGIT_ROWS}"
        raise RequestError(message, "all_positions")
    encode = _as_base64 if body.encoding_format == "base64" else _as_floats
    rows = model.logits(token_ids, 0 if body.all_positions else len(token_ids) - 1)
    fields = {"object": "logits", "model": model.name, "token_ids": token_ids, "logits": []}

    async def write() -> AsyncGenerator[bytes]:
        async with aclosing(rows):
            yield to_json(fields).removesuffix(b"]}") + encode(await anext(rows))
            async for row in rows:
                await asyncio.sleep(0)  # Other streams get a turn between rows.
                yield b"," + encode(row)
        yield b"]}"

    return await start_stream(request, write(), "application/json")


def _as_floats(row: F32) -> bytes:
    return to_json(row.tolist(), inf_nan_mode="null")


def _as_base64(row: F32) -> bytes:
    return b'"%b"' % base64.b64encode(row.astype("<f4").tobytes())
