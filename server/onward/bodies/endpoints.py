"""Every request that the model answers, once. HTTP, batch files and `LLM` all go by these."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, Protocol, TypeVar

from onward.answers.generation import Usage
from onward.bodies.completions import chat_reply, text_reply
from onward.bodies.embeddings import EmbeddingReply, EmbeddingRequest, embedding_reply
from onward.bodies.form import FORM
from onward.bodies.logits import BINARY, LogitsReply, LogitsRequest, logits_reply
from onward.bodies.recommendations import (
    RecommendationReply,
    RecommendationRequest,
    recommendation_reply,
)
from onward.bodies.reply import EVENTS, Reply, Stream
from onward.bodies.requests import ChatRequest, CompletionRequest
from onward.bodies.rerank import RerankReply, RerankRequest, rerank_reply
from onward.bodies.schema import JSON, ModelRequest
from onward.drawing.painting import plan_painting
from onward.drawing.reply import write_images
from onward.drawing.requests import EditRequest, ImageRequest
from onward.served_model import ServedModel


class Counted(Protocol):
    @property
    def usage(self) -> Usage:
        """It grows as the model runs."""


Body = TypeVar("Body", bound=ModelRequest)
Work = TypeVar("Work", bound=Counted)


@dataclass(frozen=True)
class Endpoint(Generic[Body, Work]):
    path: str
    body: type[Body]
    prepare: Callable[[ServedModel, Body, str], Awaitable[Work]]
    """For a tenant. It makes every check that needs the model, but does not run it."""
    write: Callable[[Work], Awaitable[bytes | Stream]]
    """Runs it. Bytes are JSON."""
    summary: str
    reply_fields: Sequence[str]
    """That a JSON reply always has."""
    other_reply: str | None = None
    """A media type."""
    body_type: str = JSON


CHAT = Endpoint(
    "/v1/chat/completions",
    ChatRequest,
    chat_reply,
    Reply.write,
    "The next assistant message",
    ["id", "object", "created", "model", "choices", "usage"],
    EVENTS,
)
TEXT = Endpoint(
    "/v1/completions",
    CompletionRequest,
    text_reply,
    Reply.write,
    "A continuation of each prompt",
    CHAT.reply_fields,
    EVENTS,
)
LOGITS = Endpoint(
    "/v1/logits",
    LogitsRequest,
    logits_reply,
    LogitsReply.write,
    "Logits at a range of positions",
    ["token_ids", "start"],
    BINARY,
)
EMBEDDINGS = Endpoint(
    "/v1/embeddings",
    EmbeddingRequest,
    embedding_reply,
    EmbeddingReply.whole,
    "A vector for each input",
    ["data", "model", "usage"],
)
RERANK = Endpoint(
    "/v1/rerank",
    RerankRequest,
    rerank_reply,
    RerankReply.whole,
    "Documents by relevance to a query",
    ["id", "model", "results", "usage"],
)
RECOMMENDATIONS = Endpoint(
    "/v1/recommendations",
    RecommendationRequest,
    recommendation_reply,
    RecommendationReply.whole,
    "The catalogue's likeliest items",
    ["data", "model", "usage"],
)
IMAGES = Endpoint(
    "/v1/images/generations",
    ImageRequest,
    plan_painting,
    write_images,
    "Images of a prompt",
    ["created", "data"],
    EVENTS,
)
EDITS = replace(
    IMAGES,
    path="/v1/images/edits",
    body=EditRequest,
    summary="An image, repainted where a mask is transparent",
    body_type=FORM,
)
_COHERE_RERANK = replace(RERANK, path="/v2/rerank")  # Where Cohere's newer client looks.

IN_BATCHES: list[Endpoint[Any, Any]] = [CHAT, TEXT, EMBEDDINGS, RERANK, RECOMMENDATIONS]
ENDPOINTS: list[Endpoint[Any, Any]] = [*IN_BATCHES, _COHERE_RERANK, LOGITS, IMAGES, EDITS]
