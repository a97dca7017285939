"""Every request that the model answers, once. HTTP, batch files and `LLM` all go by these."""

from dataclasses import replace
from typing import Any

from onward.endpoints import reply_schemas
from onward.endpoints.base import EVENTS, Endpoint, Stream, json_stream
from onward.endpoints.completions import chat_reply, text_reply
from onward.endpoints.embeddings import EmbeddingReply, EmbeddingRequest, embedding_reply
from onward.endpoints.images.painting import plan_painting
from onward.endpoints.images.reply import stream_images
from onward.endpoints.images.requests import EditRequest, ImageRequest
from onward.endpoints.logits import BINARY, LogitsReply, LogitsRequest, logits_reply
from onward.endpoints.multipart import FORM
from onward.endpoints.recommendations import (
    RecommendationReply,
    RecommendationRequest,
    recommendation_reply,
)
from onward.endpoints.reply import Reply
from onward.endpoints.requests import ChatRequest, CompletionRequest
from onward.endpoints.rerank import RerankReply, RerankRequest, rerank_reply
from onward.engine.budget import Reservation


def _in_json(
    work: EmbeddingReply | RerankReply | RecommendationReply, reservation: Reservation
) -> Stream:
    return json_stream(work.nbytes, work.fields, reservation)


CHAT = Endpoint(
    "/v1/chat/completions",
    ChatRequest,
    chat_reply,
    Reply.stream,
    "The next assistant message",
    reply_schemas.ChatResponse,
    EVENTS,
)
TEXT = Endpoint(
    "/v1/completions",
    CompletionRequest,
    text_reply,
    Reply.stream,
    "A continuation of each prompt",
    reply_schemas.CompletionResponse,
    EVENTS,
)
LOGITS = Endpoint(
    "/v1/logits",
    LogitsRequest,
    logits_reply,
    LogitsReply.stream,
    "Logits at a range of positions",
    reply_schemas.LogitsResponse,
    BINARY,
)
EMBEDDINGS = Endpoint(
    "/v1/embeddings",
    EmbeddingRequest,
    embedding_reply,
    _in_json,
    "A vector for each input",
    reply_schemas.EmbeddingResponse,
)
RERANK = Endpoint(
    "/v1/rerank",
    RerankRequest,
    rerank_reply,
    _in_json,
    "Documents by relevance to a query",
    reply_schemas.RerankResponse,
)
RECOMMENDATIONS = Endpoint(
    "/v1/recommendations",
    RecommendationRequest,
    recommendation_reply,
    _in_json,
    "The catalogue's likeliest items",
    reply_schemas.RecommendationResponse,
)
IMAGES = Endpoint(
    "/v1/images/generations",
    ImageRequest,
    plan_painting,
    stream_images,
    "Images of a prompt",
    reply_schemas.ImageResponse,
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
