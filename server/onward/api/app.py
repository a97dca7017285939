"""The routes, and the few endpoints that only report."""

import time
from collections import Counter

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from onward.api.completions import complete_chat, complete_text
from onward.api.embeddings import embed, rerank
from onward.api.logits import compute_logits
from onward.api.openapi import describe_api
from onward.api.probes import PROBES
from onward.api.reading import served_model
from onward.api.responses import error_response, json_response
from onward.api.tokens import detokenize, tokenize
from onward.bodies.schema import Json
from onward.served_model import ServedModel
from onward_protocol.errors import OnwardError

_STARTED = int(time.time())


def create_app(model: ServedModel) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its documentation pages would load scripts from a CDN.
    app.state.model, app.state.upload_bytes = model, Counter[str]()
    # Plain routes: dependency injection would cost time on every request, and nothing uses it.
    app.add_route("/v1/completions", complete_text, ["POST"])
    app.add_route("/v1/chat/completions", complete_chat, ["POST"])
    app.add_route("/v1/logits", compute_logits, ["POST"])
    app.add_route("/v1/embeddings", embed, ["POST"])
    app.add_route("/v1/rerank", rerank, ["POST"])
    app.add_route("/v2/rerank", rerank, ["POST"])  # Where Cohere's newer client looks.
    app.add_route("/tokenize", tokenize, ["POST"])
    app.add_route("/detokenize", detokenize, ["POST"])
    app.add_route("/v1/models", _list_models)
    app.add_route("/v1/models/{name:path}", _show_model)
    app.add_route("/openapi.json", _show_api)
    for path, probe in PROBES.items():
        app.add_route(path, probe)
    for kind in (OnwardError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


async def _list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_describe(served_model(request))]})


async def _show_model(request: Request) -> Response:
    return json_response(_describe(served_model(request, request.path_params["name"])))


async def _show_api(request: Request) -> Response:
    return json_response(describe_api(served_model(request).name))


async def _handle_error(_: Request, error: Exception) -> Response:
    return error_response(error)


def _describe(model: ServedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "onward",
        "max_model_len": model.engine.limits().max_model_len,
    }
