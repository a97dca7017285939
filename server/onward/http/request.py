"""Reads a request, refuses it unless it is valid, and hands it to its endpoint."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Callable
from io import BytesIO
from typing import Any, TypeVar

from fastapi import Request, Response
from python_multipart.multipart import parse_options_header
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from urllib3 import HTTPResponse
from urllib3.exceptions import DecodeError

from onward.endpoints.base import Endpoint
from onward.endpoints.multipart import parse_form
from onward.endpoints.schema import JSON, Json, ModelRequest, parse_json, validate
from onward.errors import OverloadedError, RequestError
from onward.generation.served_model import ServedModel
from onward.http.response import ReplyResponse, while_connected
from onward.offload import offload

MAX_BODY_BYTES = 32 << 20
"""Room for a few photographs in base64."""
MAX_COMMAS = 4 << 20
"""Parsing holds the GIL, and values cost far more time than the bytes of one long string."""
MAX_UPLOAD_BYTES = 256 << 20
"""Of all the bodies that one tenant is sending."""

_CODINGS = ("gzip", "deflate", "br", "zstd")
_NO_CODINGS = ("", "identity", "chunked", "none", "utf-8", "utf8")
"""Programs often mistake the header for the place of the charset."""
_MAX_CODINGS = 2
_PIECE_BYTES = 64 << 10
_UNLABELLED = ("", "text/plain", "application/x-www-form-urlencoded", "application/octet-stream")
"""What clients call a body unless they are told otherwise."""
_JSON_TYPE = re.compile(r"application/([^/]+\+)?json")
_CHARSET = re.compile(
    r"utf-?(8|16|32)(-?[bl]e)?|(us-)?ascii|iso-8859-\d\d?|latin-?1|windows-125\d"
    r"|gbk|gb2312|gb18030|big5|shift_jis|euc-(jp|kr)"
)
"""Python's other codecs include some that are no charsets, and some that take quadratic time."""

Body = TypeVar("Body", bound=ModelRequest)


async def run_endpoint(endpoint: Endpoint[Any, Any], request: Request) -> Response:
    """The handler of every request that runs the model."""
    model, body = await read_request(request, endpoint.body, endpoint.body_type)
    tenant = request.state.tenant
    reply = await while_connected(request.receive, endpoint.prepare(model, body, tenant))
    request.state.context.usage = reply.usage
    return ReplyResponse(reply.chunks, reply.media_type, body.caller(tenant))


def served_model(request: Request, name: str | None = None) -> ServedModel:
    model: ServedModel = request.app.state.model
    model.check_name(name)
    return model


async def read_request(
    request: Request, schema: type[Body], media_type: str = JSON
) -> tuple[ServedModel, Body]:
    body = await read_body(request, lambda fields: validate(schema, fields), media_type)
    return served_model(request, body.model), body


async def read_body(request: Request, convert: Callable[[Json], Body], media_type: str) -> Body:
    _check_media_type(request.headers, media_type)
    codings, content_type = _codings_of(request.headers), request.headers.get("content-type", "")
    uploads: Counter[str] = request.app.state.upload_bytes
    tenant, counted = request.state.tenant, 0

    async def gather(chunks: AsyncIterator[bytes], what: str) -> bytearray:
        nonlocal counted
        content = bytearray()
        async for chunk in chunks:
            content += chunk
            counted += len(chunk)
            uploads[tenant] += len(chunk)
            if len(content) > MAX_BODY_BYTES:
                raise HTTPException(413, f"{what} is larger than {MAX_BODY_BYTES >> 20} MiB")
            if uploads[tenant] > MAX_UPLOAD_BYTES:
                raise OverloadedError(f"over {MAX_UPLOAD_BYTES >> 20} MiB of bodies are unread", 1)
        return content

    def parse() -> Json:
        if media_type == JSON:
            return _parse_json(_as_utf8(content, content_type))
        return parse_form(content_type, bytes(content))

    try:
        content = await gather(request.stream(), "the body")
        for coding in reversed(codings):
            content = await gather(_decompress(bytes(content), coding), "the decompressed body")
        request.state.context.body_bytes = len(content)
        return await offload(len(content), lambda: convert(parse()))
    finally:
        uploads[tenant] -= counted
        if not uploads[tenant]:
            del uploads[tenant]


def _parse_json(content: bytes | bytearray) -> Json:
    if (commas := content.count(b",")) > MAX_COMMAS:
        raise RequestError(f"the body has {commas} commas; the limit is {MAX_COMMAS}")
    return parse_json(content)


def _check_media_type(headers: Headers, wanted: str) -> None:
    given = headers.get("content-type", "").partition(";")[0].strip().lower()
    is_json = _JSON_TYPE.fullmatch(given) or (given in _UNLABELLED and not _is_browser(headers))
    if not (is_json if wanted == JSON else given == wanted):
        raise RequestError(f"the Content-Type header must be {wanted}")


def _is_browser(headers: Headers) -> bool:
    """A page may post unlabelled bodies to any site, and a proxy may have removed its Origin."""
    agent = headers.get("user-agent", "")
    return "sec-fetch-site" in headers or "referer" in headers or agent.startswith("Mozilla/")


def _codings_of(headers: Headers) -> list[str]:
    """In the order in which they were applied."""
    listed = ",".join(headers.getlist("content-encoding") + headers.getlist("transfer-encoding"))
    names = [name.strip().removeprefix("x-") for name in listed.lower().split(",")]
    codings = [name for name in names if name not in _NO_CODINGS]
    if len(codings) > _MAX_CODINGS or not set(codings) <= set(_CODINGS):
        known = ", ".join(_CODINGS)
        message = f"the Content-Encoding {', '.join(codings):.100} is not supported: use {known}"
        raise HTTPException(415, message, {"accept-encoding": known})
    return codings


async def _decompress(content: bytes, coding: str) -> AsyncIterator[bytes]:
    """Piece by piece, so that the reader can stop a body that expands without end."""
    reader = HTTPResponse(BytesIO(content), {"content-encoding": coding}, preload_content=False)
    try:
        while piece := await asyncio.to_thread(reader.read, _PIECE_BYTES):
            yield piece
    except DecodeError:
        raise RequestError(f"the body is not in its Content-Encoding, {coding}") from None


def _as_utf8(content: bytearray, content_type: str) -> bytes | bytearray:
    options = parse_options_header(content_type.lower())[1]
    if (charset := options.get(b"charset", b"").decode("latin-1")) in ("", "utf-8"):
        return content
    try:
        if not _CHARSET.fullmatch(charset):
            raise LookupError
        return content.decode(charset).encode()
    except LookupError:
        message = f"the Content-Type's charset {charset:.100} is not supported: use utf-8"
        raise HTTPException(415, message) from None
    except UnicodeError:
        raise RequestError(f"the body is not in its Content-Type's charset, {charset}") from None
