"""A request for logits, and its reply as JSON or safetensors, written as the rows are computed."""

import asyncio
import base64
import math
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field
from pydantic_core import to_json

from onward.endpoints import reply_schemas
from onward.endpoints.base import Endpoint
from onward.endpoints.schema import JSON, Items, Json, ScoringRequest
from onward.engine.budget import Reservation
from onward.engine.request import Usage
from onward.errors import RequestError
from onward.generation.logits import LogitRows, TensorLayout
from onward.generation.served_model import ServedModel
from onward.offload import offload
from onward_protocol.arrays import I32Matrix
from onward_protocol.selection import MAX_SELECTED, LogitQuery

BINARY = "application/octet-stream"
MAX_SELECTED_IN_ALL = 1 << 24
_VALUES_PER_TURN = 1 << 16

_Pieces = AsyncGenerator[tuple[str, NDArray[Any]]]
"""Consecutive rows of the tensors, each with its name."""


class LogitsRequest(ScoringRequest):
    prompt: str | Items[int]
    add_special_tokens: bool = True
    all_positions: bool = False
    start: int | None = None
    end: int | None = None
    top_k: int = Field(0, ge=0, le=MAX_SELECTED)
    picks: Items[Items[int]] | None = Field(None, min_length=1)
    encoding_format: Literal["float", "base64", "safetensors"] = "float"


@dataclass(frozen=True)
class LogitsReply:
    body: LogitsRequest
    rows: LogitRows
    usage: Usage

    @property
    def media_type(self) -> str:
        return BINARY if self.body.encoding_format == "safetensors" else JSON

    def chunks(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        pieces = _tensor_by_tensor(self.rows, reservation)
        if self.media_type == BINARY:
            return _write_safetensors(self.rows, pieces)
        return _write_json(self.rows, pieces, as_base64=self.body.encoding_format == "base64")


async def logits_reply(model: ServedModel, body: LogitsRequest, tenant: str = "") -> LogitsReply:
    model.engine.check_room(tenant)
    [prompt] = await model.encode([body.prompt], add_special_tokens=body.add_special_tokens)
    positions, query = _positions(body, len(prompt.token_ids)), None
    if body.top_k > (vocab_size := model.engine.limits().vocab_size):
        raise RequestError(f"top_k is more than the vocabulary's {vocab_size} tokens", "top_k")
    if body.top_k or body.picks:
        lists = body.picks or [[]]
        if (values := len(positions) * (body.top_k + len(lists[0]))) > MAX_SELECTED_IN_ALL:
            message = f"the reply would hold {values} logits; the limit is {MAX_SELECTED_IN_ALL}"
            raise RequestError(message, "top_k" if body.top_k else "picks")
        picks = await offload(len(lists) * len(lists[0]), lambda: _picks(model, body, positions))
        query = LogitQuery(body.top_k, picks)
    usage = Usage(prompt_tokens=positions.stop)
    rows = LogitRows(model, prompt.token_ids, positions, query, body.caller(tenant), usage)
    return LogitsReply(body, rows, usage)


async def _write_json(
    rows: LogitRows, pieces: _Pieces, *, as_base64: bool
) -> AsyncGenerator[bytes]:
    fields = {"object": "logits", "model": rows.model.name, "token_ids": rows.token_ids}
    prefix, current = to_json(fields | {"start": rows.positions.start})[:-1], None
    async with aclosing(pieces):
        async for name, values in pieces:
            if name != current:
                prefix = b'%b,"%b":[' % (b"]" if current else prefix, name.encode())
            if as_base64 and values.ndim == 2:
                yield prefix + b",".join(b'"%b"' % base64.b64encode(_raw(row)) for row in values)
            else:
                yield prefix + to_json(values.tolist())[1:-1]
            prefix, current = b",", name
    yield b"]}"


async def _write_safetensors(rows: LogitRows, pieces: _Pieces) -> AsyncGenerator[bytes]:
    """By hand, because the library needs every tensor at once."""
    token_ids = np.array(rows.token_ids, np.int32)
    layouts = {"token_ids": TensorLayout(np.int32, token_ids.shape), **rows.layouts()}
    header: Json = {"__metadata__": {"model": rows.model.name, "start": str(rows.positions.start)}}
    end = 0
    for name, (dtype, shape) in layouts.items():
        start, end = end, end + 4 * math.prod(shape)
        kind = "I32" if dtype is np.int32 else "F32"
        header[name] = {"dtype": kind, "shape": shape, "data_offsets": [start, end]}
    text = to_json(header)
    text += b" " * (-len(text) % 8)
    prefix = len(text).to_bytes(8, "little") + text + _raw(token_ids)
    async with aclosing(pieces):
        async for _, values in pieces:
            yield prefix + _raw(values)
            prefix = b""


async def _tensor_by_tensor(rows: LogitRows, reservation: Reservation) -> _Pieces:
    """In small pieces. The first tensor goes out as it comes, and the others wait for it."""
    first, *others = rows.layouts()
    held: dict[str, list[NDArray[Any]]] = {name: [] for name in others}

    async def blocks() -> _Pieces:
        async with aclosing(rows.blocks(reservation)) as arriving:
            async for block in arriving:
                for name in others:
                    held[name].append(block[name])
                yield first, block[first]
        for name in others:
            for values in held.pop(name):
                yield name, values

    async with aclosing(blocks()) as ordered:
        async for name, values in ordered:
            step = max(_VALUES_PER_TURN // values[0].size, 1)
            for row in range(0, len(values), step):
                yield name, values[row : row + step]
                await asyncio.sleep(0)  # Other streams get a turn.


def _positions(body: LogitsRequest, length: int) -> range:
    if body.start is None and body.end is None:
        return range(0 if body.all_positions else length - 1, length)
    if body.all_positions:
        raise RequestError("all_positions excludes start and end", "all_positions")
    for name, bound in (("start", body.start), ("end", body.end)):
        if bound is not None and abs(bound) > length:
            raise RequestError(f"{name} is outside the prompt's {length} tokens", name)
    if not (positions := range(length)[body.start : body.end]):
        raise RequestError("start and end enclose no position", "start")
    return positions


def _picks(model: ServedModel, body: LogitsRequest, positions: range) -> I32Matrix:
    if body.picks is None:
        return np.empty((len(positions), 0), np.int32)
    lists, width = body.picks, len(body.picks[0])
    if len(lists) not in (1, len(positions)):
        message = f"picks needs one list for each of {len(positions)} positions, or one for all"
        raise RequestError(message, "picks")
    if not 1 <= width <= MAX_SELECTED or any(len(tokens) != width for tokens in lists):
        raise RequestError(f"picks needs equally long lists of 1 to {MAX_SELECTED} ids", "picks")
    model.check_token_ids([token for tokens in lists for token in tokens], "picks")
    return np.broadcast_to(np.array(lists, np.int32), (len(positions), width))


def _raw(values: NDArray[Any]) -> bytes:
    return values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes()


LOGITS = Endpoint(
    "/v1/logits",
    LogitsRequest,
    logits_reply,
    "Logits at a range of positions",
    reply_schemas.LogitsResponse,
    BINARY,
)
