"""Every path: its handler, and what `/openapi.json` says of it."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastapi import Request, Response
from pydantic import BaseModel

from onward.endpoints import requests
from onward.endpoints.base import Endpoint
from onward.endpoints.registry import ENDPOINTS
from onward.endpoints.schema import JSON
from onward.http import models, probes, tokens
from onward.http.answering import answer


class Route(NamedTuple):
    path: str
    handler: Callable[[Request], Awaitable[Response]]
    summary: str
    reply_fields: Sequence[str]
    """That a JSON reply always has."""
    bodies: Sequence[type[BaseModel]] = ()
    """Alternatives. With any, the method is POST."""
    other_reply: str | None = None
    """A media type."""
    body_type: str = JSON
    is_public: bool = False
    """Whether it needs no API key, and is left out of the log."""

    @property
    def method(self) -> str:
        return "POST" if self.bodies else "GET"


def _route(to: Endpoint[Any, Any]) -> Route:
    about = (
        to.summary,
        [n for n, f in to.reply.model_fields.items() if f.is_required()],
        [to.body],
        to.other_reply,
        to.body_type,
    )
    return Route(to.path, partial(answer, to), *about)


ROUTES = [
    *map(_route, ENDPOINTS),
    Route(
        "/tokenize",
        tokens.tokenize,
        "The tokens of a text or a chat",
        ["count", "tokens"],
        [requests.TokenizeTextRequest, requests.TokenizeChatRequest],
    ),
    Route(
        "/detokenize",
        tokens.detokenize,
        "The text of tokens",
        ["prompt"],
        [requests.DetokenizeRequest],
    ),
    Route("/v1/models", models.list_models, "The served model", ["object", "data"]),
    Route("/v1/models/{name:path}", models.show_model, "One model", ["id", "max_model_len"]),
    Route("/health", probes.health, "Whether the server is serving", ["status"], is_public=True),
    Route("/health/live", probes.liveness, "Whether it can recover", ["status"], is_public=True),
    Route("/metrics", probes.metrics, "Prometheus metrics", [], (), "text/plain", is_public=True),
]
PUBLIC_PATHS = frozenset(route.path for route in ROUTES if route.is_public)
