"""The handler of every request that the model answers."""

from functools import partial

from fastapi import Request, Response

from onward.api.reading import read_request
from onward.api.responses import while_connected
from onward.api.writing import ReplyResponse
from onward.bodies.endpoints import Body, Endpoint, Work


async def answer(endpoint: Endpoint[Body, Work], request: Request) -> Response:
    model, body = await read_request(request, endpoint.body, endpoint.body_type)
    tenant = request.state.tenant
    work = await while_connected(request.receive, endpoint.prepare(model, body, tenant))
    request.state.record.usage = work.usage
    return ReplyResponse(partial(endpoint.stream, work), body.caller(tenant))
