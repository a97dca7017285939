"""The handler of every request that the model answers."""

from functools import partial

from fastapi import Request, Response

from onward.endpoints.base import Body, Endpoint, Work
from onward.http.reading import read_request
from onward.http.responses import while_connected
from onward.http.writing import ReplyResponse


async def answer(endpoint: Endpoint[Body, Work], request: Request) -> Response:
    model, body = await read_request(request, endpoint.body, endpoint.body_type)
    tenant = request.state.tenant
    work = await while_connected(request.receive, endpoint.prepare(model, body, tenant))
    request.state.record.usage = work.usage
    return ReplyResponse(partial(endpoint.stream, work), body.caller(tenant))
