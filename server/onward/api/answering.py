"""The handler of every request that the model answers."""

from fastapi import Request, Response

from onward.api.reading import read_request
from onward.api.responses import StreamResponse, while_connected
from onward.bodies.endpoints import Body, Endpoint, Work
from onward.bodies.schema import JSON


async def answer(endpoint: Endpoint[Body, Work], request: Request) -> Response:
    model, body = await read_request(request, endpoint.body, endpoint.body_type)
    work = await endpoint.prepare(model, body, request.state.tenant)
    request.state.record.usage = work.usage

    async def respond() -> Response:
        reply = await endpoint.write(work)
        if isinstance(reply, bytes):
            return Response(reply, media_type=JSON)
        return StreamResponse(await anext(reply.chunks), reply)

    return await while_connected(request.receive, respond())
