"""`/v1/models`."""

import time

from fastapi import Request, Response

from onward.endpoints.schema import Json
from onward.generation.served_model import ServedModel
from onward.http.connection import plain_path
from onward.http.reading import served_model
from onward.http.responses import json_response

_STARTED = int(time.time())


async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_describe(served_model(request))]})


async def show_model(request: Request) -> Response:
    model, name = served_model(request), request.path_params["name"]
    if plain_path(name) != plain_path(model.name):  # A folder's name loses slashes in a path.
        model.check_name(name)
    return json_response(_describe(model))


def _describe(model: ServedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "onward",
        "max_model_len": model.engine.limits().context,
    }
