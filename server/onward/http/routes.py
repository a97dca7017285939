"""Every route, and the handlers of those that do not run the model."""

import time
from collections.abc import Awaitable, Callable
from functools import partial
from types import UnionType
from typing import Any, Literal, NamedTuple

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from onward.endpoints.base import Endpoint, json_chunks
from onward.endpoints.registry import ENDPOINTS
from onward.endpoints.reply_schemas import ResponseSchema
from onward.endpoints.schema import JSON, Json, ModelRequest, validate
from onward.endpoints.tokenize import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from onward.engine.budget import Reservation
from onward.engine.request import Caller
from onward.generation.served_model import ServedModel
from onward.http.request import read_body, read_request, run_endpoint, served_model
from onward.http.response import ReplyResponse, json_response
from onward.http.server import plain_path
from onward.offload import offload

_TOKEN_BYTES = 48
"""As a number in a list, and as text."""
_STARTED = int(time.time())


class HttpRoute(NamedTuple):
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    reply: type[ResponseSchema] | None
    body: type[ModelRequest] | UnionType | None = None
    """The handler reads it. With one, the method is POST."""
    body_type: str = JSON
    other_reply: str | None = None
    """A media type."""
    is_probe: bool = False
    """Whether it needs no API key, and is left out of the log."""

    @property
    def method(self) -> str:
        return "POST" if self.body else "GET"


class TokenizeResponse(ResponseSchema):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class DetokenizeResponse(ResponseSchema):
    prompt: str


class ModelCard(ResponseSchema):
    id: str
    object: Literal["model"]
    created: int
    owned_by: str
    max_model_len: int


class ModelList(ResponseSchema):
    object: Literal["list"]
    data: list[ModelCard]


class HealthResponse(ResponseSchema):
    status: Literal["ok"]


async def tokenize(request: Request) -> Response:
    """In vLLM's shape. The text need not fit the context."""
    model, body = served_model(request), await read_body(request, _validate_tokenize, JSON)
    model.check_name(body.model)
    tokenizer, context = model.tokenizer, model.engine.limits().max_model_len
    if isinstance(body, TokenizeChatRequest):
        prompt = await model.encode_chat(body.chat(), must_fit=False)
    else:
        special = body.add_special_tokens
        [prompt] = await model.encode([body.prompt], add_special_tokens=special, must_fit=False)
    tokens = prompt.token_ids

    async def describe() -> Json:
        pieces = map(tokenizer.piece, tokens) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": context}
        return sizes | {"tokens": tokens, "token_strs": pieces}

    return _respond(request, len(tokens), describe)


async def detokenize(request: Request) -> Response:
    model, body = await read_request(request, DetokenizeRequest)

    def describe() -> Json:
        model.check_token_ids(body.tokens, "tokens")
        return {"prompt": model.tokenizer.decode(body.tokens)}

    return _respond(request, len(body.tokens), partial(offload, len(body.tokens), describe))


def _respond(request: Request, tokens: int, describe: Callable[[], Awaitable[Json]]) -> Response:
    async def fields(reservation: Reservation) -> Json:
        await reservation.reserve(tokens * _TOKEN_BYTES)
        return await describe()

    caller = Caller(request.state.tenant)
    return ReplyResponse(lambda held: json_chunks(partial(fields, held)), JSON, caller)


def _validate_tokenize(fields: Json) -> TokenizeTextRequest | TokenizeChatRequest:
    if fields.get("messages") is None:
        return validate(TokenizeTextRequest, fields)
    return validate(TokenizeChatRequest, fields)


async def list_models(request: Request) -> Response:
    return json_response({"object": "list", "data": [_describe_model(served_model(request))]})


async def show_model(request: Request) -> Response:
    model, name = served_model(request), request.path_params["name"]
    if plain_path(name) != plain_path(model.name):  # A folder's name loses slashes in a path.
        model.check_name(name)
    return json_response(_describe_model(model))


def _describe_model(model: ServedModel) -> Json:
    return {
        "id": model.name,
        "object": "model",
        "created": _STARTED,
        "owned_by": "onward",
        "max_model_len": model.engine.limits().context,
    }


async def health(request: Request) -> Response:
    served_model(request).engine.check_health()
    return json_response({"status": "ok"})


async def liveness(_: Request) -> Response:
    """A server that cannot recover exits."""
    return json_response({"status": "ok"})


async def metrics(request: Request) -> Response:
    text = generate_latest(served_model(request).metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)


def _route(to: Endpoint[Any, Any]) -> HttpRoute:
    handler = partial(run_endpoint, to)
    return HttpRoute(to.path, handler, to.summary, to.reply, to.body, to.body_type, to.other_reply)


ROUTES = [
    *map(_route, ENDPOINTS),
    HttpRoute(
        "/tokenize",
        tokenize,
        "The tokens of a text or a chat",
        TokenizeResponse,
        TokenizeTextRequest | TokenizeChatRequest,
    ),
    HttpRoute(
        "/detokenize", detokenize, "The text of tokens", DetokenizeResponse, DetokenizeRequest
    ),
    HttpRoute("/v1/models", list_models, "The served model", ModelList),
    HttpRoute("/v1/models/{name:path}", show_model, "One model", ModelCard),
    HttpRoute("/health", health, "Whether the server is serving", HealthResponse, is_probe=True),
    HttpRoute("/health/live", liveness, "Whether it can recover", HealthResponse, is_probe=True),
    HttpRoute(
        "/metrics", metrics, "Prometheus metrics", None, other_reply="text/plain", is_probe=True
    ),
]
