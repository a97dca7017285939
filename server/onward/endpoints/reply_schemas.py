"""The JSON replies, as `/openapi.json` declares them.

No reply is built from these, since a large one is written piece by piece.
"""

from typing import Literal

from pydantic import BaseModel

from onward.endpoints.schema import Json


class ResponseSchema(BaseModel, defer_build=True):
    """A request's options may add fields."""


class PromptUsage(ResponseSchema):
    prompt_tokens: int
    total_tokens: int


class CompletionUsage(PromptUsage):
    completion_tokens: int
    prompt_tokens_details: dict[str, int]


class ResponseChoice(ResponseSchema):
    index: int
    logprobs: Json | None
    finish_reason: str


class CompletionResponseChoice(ResponseChoice):
    text: str


class ResponseMessage(ResponseSchema):
    role: Literal["assistant"]
    content: str | None
    reasoning: str | None = None
    tool_calls: list[Json] | None = None


class ChatResponseChoice(ResponseChoice):
    message: ResponseMessage


class GenerationResponse(ResponseSchema):
    id: str
    created: int
    model: str
    usage: CompletionUsage


class CompletionResponse(GenerationResponse):
    object: Literal["text_completion"]
    choices: list[CompletionResponseChoice]


class ChatResponse(GenerationResponse):
    object: Literal["chat.completion"]
    choices: list[ChatResponseChoice]


class LogitsResponse(ResponseSchema):
    """It also has a field for each tensor that was asked for, with a row for each position."""

    object: Literal["logits"]
    model: str
    token_ids: list[int]
    start: int


class EmbeddingData(ResponseSchema):
    index: int
    embedding: list[float] | str


class EmbeddingResponse(ResponseSchema):
    object: Literal["list"]
    model: str
    data: list[EmbeddingData]
    usage: PromptUsage


class RerankResult(ResponseSchema):
    index: int
    relevance_score: float
    document: dict[str, str] | None = None


class RerankResponse(ResponseSchema):
    id: str
    model: str
    results: list[RerankResult]
    usage: PromptUsage


class RecommendationData(ResponseSchema):
    id: str | int
    score: float


class RecommendationResponse(ResponseSchema):
    object: Literal["list"]
    model: str
    data: list[RecommendationData]
    usage: PromptUsage


class ImageData(ResponseSchema):
    b64_json: str
    seed: int


class ImageResponse(ResponseSchema):
    created: int
    model: str
    data: list[ImageData]


class ErrorInfo(ResponseSchema):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorResponse(ResponseSchema):
    error: ErrorInfo
