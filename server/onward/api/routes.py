"""Every endpoint, once: its handler, and what `/openapi.json` says of it."""

from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple

from fastapi import Request, Response
from pydantic import BaseModel

from onward.api import (
    completions,
    embeddings,
    images,
    logits,
    models,
    probes,
    recommendations,
    tokens,
)
from onward.bodies import requests
from onward.bodies.embeddings import EmbeddingRequest
from onward.bodies.form import FORM
from onward.bodies.logits import LogitsRequest
from onward.bodies.recommendations import RecommendationRequest
from onward.bodies.rerank import RerankRequest
from onward.drawing.requests import EditRequest, ImageRequest

JSON, _EVENTS = "application/json", "text/event-stream"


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


_COMPLETION = ["id", "object", "created", "model", "choices", "usage"]
_RERANK = Route(
    "/v1/rerank",
    embeddings.rerank,
    "Documents by relevance to a query",
    ["id", "model", "results", "usage"],
    [RerankRequest],
)

ROUTES = [
    Route(
        "/v1/chat/completions",
        completions.complete_chat,
        "The next assistant message",
        _COMPLETION,
        [requests.ChatRequest],
        _EVENTS,
    ),
    Route(
        "/v1/completions",
        completions.complete_text,
        "A continuation of each prompt",
        _COMPLETION,
        [requests.CompletionRequest],
        _EVENTS,
    ),
    Route(
        "/v1/logits",
        logits.compute_logits,
        "Logits at a range of positions",
        ["token_ids", "start"],
        [LogitsRequest],
        "application/octet-stream",
    ),
    Route(
        "/v1/embeddings",
        embeddings.embed,
        "A vector for each input",
        ["data", "model", "usage"],
        [EmbeddingRequest],
    ),
    _RERANK,
    _RERANK._replace(path="/v2/rerank"),  # Where Cohere's newer client looks.
    Route(
        "/v1/recommendations",
        recommendations.recommend,
        "The catalogue's likeliest items",
        ["data", "model", "usage"],
        [RecommendationRequest],
    ),
    Route(
        "/v1/images/generations",
        images.generate,
        "Images of a prompt",
        ["created", "data"],
        [ImageRequest],
        _EVENTS,
    ),
    Route(
        "/v1/images/edits",
        images.edit,
        "An image, repainted where a mask is transparent",
        ["created", "data"],
        [EditRequest],
        _EVENTS,
        FORM,
    ),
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
