"""Reads a request's body, and refuses whatever is not a valid request for the served model."""

from collections import Counter
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException

from onward.endpoints.multipart import parse_form
from onward.endpoints.schema import JSON, Json, ModelRequest, parse_json, validate
from onward.errors import OverloadedError, RequestError
from onward.generation.served_model import ServedModel
from onward.http.codings import as_utf8, check_media_type, codings_of, decompress
from onward.offload import offload

MAX_BODY_BYTES = 32 << 20
"""Room for a few photographs in base64."""
MAX_COMMAS = 4 << 20
"""Parsing holds the GIL, and values cost far more time than the bytes of one long string."""
MAX_UPLOAD_BYTES = 256 << 20
"""Of all the bodies that one tenant is sending."""

Body = TypeVar("Body", bound=ModelRequest)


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
    check_media_type(request.headers, media_type)
    codings, content_type = codings_of(request.headers), request.headers.get("content-type", "")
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
            return _parse_json(as_utf8(content, content_type))
        return parse_form(content_type, bytes(content))

    try:
        content = await gather(request.stream(), "the body")
        for coding in reversed(codings):
            content = await gather(decompress(bytes(content), coding), "the decompressed body")
        request.state.record.body_bytes = len(content)
        return await offload(len(content), lambda: convert(parse()))
    finally:
        uploads[tenant] -= counted
        if not uploads[tenant]:
            del uploads[tenant]


def _parse_json(content: bytes | bytearray) -> Json:
    if (commas := content.count(b",")) > MAX_COMMAS:
        raise RequestError(f"the body has {commas} commas; the limit is {MAX_COMMAS}")
    return parse_json(content)
