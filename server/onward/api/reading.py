"""Reads a request's body, and refuses whatever is not a valid request for the served model."""

import codecs
from typing import TypeVar

from fastapi import Request
from pydantic import ValidationError
from pydantic_core import from_json
from starlette.exceptions import HTTPException

from onward.api.schemas import ModelRequest
from onward.errors import RequestError, UnknownModelError
from onward.offload import offload
from onward.served_model import ServedModel

MAX_BODY_BYTES = 8 << 20
_JSON = "application/json"

Body = TypeVar("Body", bound=ModelRequest)


def served_model(request: Request, name: str | None = None) -> ServedModel:
    model: ServedModel = request.app.state.model
    if name is not None and name != model.name:
        message = f"the model {name!r:.100} does not exist; this server has {model.name!r}"
        raise UnknownModelError(message, "model")
    return model


async def read_request(request: Request, schema: type[Body]) -> tuple[ServedModel, Body]:
    if request.headers.get("content-type", "").partition(";")[0].strip().lower() != _JSON:
        raise RequestError(f"the Content-Type header must be {_JSON}")
    content = await _read_bytes(request)
    body = await offload(len(content), lambda: _parse(content, schema))
    return served_model(request, body.model), body


async def _read_bytes(request: Request) -> bytearray:
    content = bytearray()
    async for chunk in request.stream():
        content += chunk
        if len(content) > MAX_BODY_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_BODY_BYTES >> 20} MiB")
    return content


def _parse(content: bytearray, schema: type[Body]) -> Body:
    try:
        fields = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"the body is not valid JSON: {error}") from error
    if not isinstance(fields, dict):
        raise RequestError("the body must be a JSON object")
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        # Among a union's alternatives, the one that got furthest is the one that was meant.
        fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
        path = ".".join(str(step) for step in fault["loc"] if step not in ("str", "list[int]"))
        raise RequestError(f"{path}: {fault['msg']}", str(fault["loc"][0])) from error
