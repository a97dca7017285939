"""`/tokenize` and `/detokenize`, in vLLM's shapes. A text need not fit the context."""

from fastapi import Request, Response

from onward.api.reading import read_body, read_request, served_model
from onward.api.responses import json_response
from onward.bodies.requests import DetokenizeRequest, TokenizeChatRequest, TokenizeTextRequest
from onward.bodies.schema import JSON, Json, validate
from onward.offload import offload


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

    def write() -> Response:
        pieces = list(map(tokenizer.piece, tokens)) if body.return_token_strs else None
        sizes = {"count": len(tokens), "max_model_len": context}
        return json_response(sizes | {"tokens": tokens, "token_strs": pieces})

    return await offload(len(tokens), write)


async def detokenize(request: Request) -> Response:
    model, body = await read_request(request, DetokenizeRequest)

    def write() -> Response:
        model.check_token_ids(body.tokens, "tokens")
        return json_response({"prompt": model.tokenizer.decode(body.tokens)})

    return await offload(len(body.tokens), write)


def _validate_tokenize(fields: Json) -> TokenizeTextRequest | TokenizeChatRequest:
    if fields.get("messages") is None:
        return validate(TokenizeTextRequest, fields)
    return validate(TokenizeChatRequest, fields)
