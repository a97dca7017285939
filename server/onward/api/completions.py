"""`/v1/completions` and `/v1/chat/completions`."""

from fastapi import Request, Response

from onward.api.reading import read_request
from onward.api.responses import start_events, while_connected
from onward.bodies.completions import chat_reply, text_reply
from onward.bodies.reply import Reply
from onward.bodies.requests import ChatRequest, CompletionRequest, GenerationRequest

_SHORT_TIMEOUT_SECONDS = 10
"""With such a timeout, a stream's status waits for its first event, so that it can be a 408."""


async def complete_text(request: Request) -> Response:
    model, body = await read_request(request, CompletionRequest)
    return await _respond(request, body, await text_reply(model, body, request.state.tenant))


async def complete_chat(request: Request) -> Response:
    model, body = await read_request(request, ChatRequest)
    return await _respond(request, body, await chat_reply(model, body, request.state.tenant))


async def _respond(request: Request, body: GenerationRequest, reply: Reply) -> Response:
    request.state.record.usage = reply.answer.usage
    if not body.stream:
        content = await while_connected(request.receive, reply.whole())
        return Response(content, media_type="application/json")
    events = reply.events(body.stream_options)
    is_hurried = body.timeout is not None and body.timeout <= _SHORT_TIMEOUT_SECONDS
    return await start_events(request, events, skip_empty=is_hurried)
