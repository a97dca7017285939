"""Reads a request's body, and refuses whatever is not a valid request for the served model."""

from collections.abc import Callable
from typing import TypeVar

from fastapi import Request
from starlette.exceptions import HTTPException

from onward.bodies.schema import Json, ModelRequest, parse_json, validate
from onward.errors import RequestError
from onward.offload import offload
from onward.served_model import ServedModel

MAX_BODY_BYTES = 8 << 20
_JSON = "application/json"

Body = TypeVar("Body", bound=ModelRequest)


def served_model(request: Request, name: str | None = None) -> ServedModel:
    model: ServedModel = request.app.state.model
    model.check_name(name)
    return model


async def read_request(request: Request, schema: type[Body]) -> tuple[ServedModel, Body]:
    body = await read_body(request, lambda fields: validate(schema, fields))
    return served_model(request, body.model), body


async def read_body(request: Request, convert: Callable[[Json], Body]) -> Body:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise RequestError(f"the Content-Type header must be {_JSON}")
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    return await offload(len(content), lambda: convert(parse_json(content)))
