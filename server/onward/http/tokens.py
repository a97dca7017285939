"""`/tokenize` and `/detokenize`, in vLLM's shapes. A text need not fit the context."""

from collections.abc import Awaitable, Callable
from functools import partial

from fastapi import Request, Response

from onward.endpoints.base import json_stream
from onward.endpoints.requests import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from onward.endpoints.schema import JSON, Json, validate
from onward.engine.ticket import Caller
from onward.http.reading import read_body, read_request, served_model
from onward.http.writing import ReplyResponse
from onward.offload import offload

_TOKEN_BYTES = 48
"""As a number in a list, and as text."""


async def tokenize(request: Request) -> Response:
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
    write = partial(json_stream, tokens * _TOKEN_BYTES, describe)
    return ReplyResponse(write, Caller(request.state.tenant))


def _validate_tokenize(fields: Json) -> TokenizeTextRequest | TokenizeChatRequest:
    if fields.get("messages") is None:
        return validate(TokenizeTextRequest, fields)
    return validate(TokenizeChatRequest, fields)
