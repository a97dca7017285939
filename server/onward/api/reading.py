"""Reads a request's body, and refuses whatever is not a valid request for the served model."""

from collections import Counter
from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException

from onward.bodies.form import parse_form
from onward.bodies.schema import JSON, Json, ModelRequest, parse_json, validate
from onward.errors import OverloadedError, RequestError
from onward.offload import offload
from onward.served_model import ServedModel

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
    content_type = request.headers.get("content-type", "")
    if content_type.partition(";")[0].strip().lower() != media_type:
        raise RequestError(f"the Content-Type header must be {media_type}")
    parse = _parse_json if media_type == JSON else lambda raw: parse_form(content_type, bytes(raw))
    content, tenant = bytearray(), request.state.tenant
    uploads: Counter[str] = request.app.state.upload_bytes
    try:
        async for chunk in request.stream():
            content += chunk
            uploads[tenant] += len(chunk)
            if len(content) > MAX_BODY_BYTES:
                raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
            if uploads[tenant] > MAX_UPLOAD_BYTES:
                raise OverloadedError(f"over {MAX_UPLOAD_BYTES >> 20} MiB of bodies are unread", 1)
        return await offload(len(content), lambda: convert(parse(content)))
    finally:
        uploads[tenant] -= len(content)
        if not uploads[tenant]:
            del uploads[tenant]


def _parse_json(content: bytearray) -> Json:
    if (commas := content.count(b",")) > MAX_COMMAS:
        raise RequestError(f"the body has {commas} commas; the limit is {MAX_COMMAS}")
    return parse_json(content)
