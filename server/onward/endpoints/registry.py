"""Every request that the model answers, once. HTTP, batch files and `LLM` all go by these."""

from typing import Any

from onward.endpoints import reply_schemas
from onward.endpoints.base import EVENTS, Endpoint
from onward.endpoints.completions import chat_reply, text_reply
from onward.endpoints.embeddings import EMBEDDINGS
from onward.endpoints.images import EDITS, IMAGES
from onward.endpoints.logits import LOGITS
from onward.endpoints.recommendations import RECOMMENDATIONS
from onward.endpoints.reply import Reply
from onward.endpoints.requests import ChatRequest, CompletionRequest
from onward.endpoints.rerank import COHERE_RERANK, RERANK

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

IN_BATCHES: list[Endpoint[Any, Any]] = [CHAT, TEXT, EMBEDDINGS, RERANK, RECOMMENDATIONS]
ENDPOINTS: list[Endpoint[Any, Any]] = [*IN_BATCHES, COHERE_RERANK, LOGITS, IMAGES, EDITS]
