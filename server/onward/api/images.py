"""`/v1/images/generations` and `/v1/images/edits`."""

from fastapi import Request, Response

from onward.api.reading import read_form, read_request
from onward.api.responses import start_events, while_connected
from onward.drawing import reply
from onward.drawing.painting import plan_painting
from onward.drawing.requests import EditRequest, ImageRequest
from onward.served_model import ServedModel


async def generate(request: Request) -> Response:
    return await _respond(request, *await read_request(request, ImageRequest))


async def edit(request: Request) -> Response:
    return await _respond(request, *await read_form(request, EditRequest))


async def _respond(request: Request, model: ServedModel, body: ImageRequest) -> Response:
    painting = await plan_painting(model, body, request.state.tenant)
    request.state.record.usage = painting.usage
    if body.stream:
        return await start_events(request, reply.events(painting))
    content = await while_connected(request.receive, reply.whole(painting))
    return Response(content, media_type="application/json")
