"""`/v1/recommendations`."""

from fastapi import Request, Response

from onward.api.reading import read_request
from onward.api.responses import while_connected
from onward.bodies.recommendations import RecommendationRequest, recommendation_reply


async def recommend(request: Request) -> Response:
    model, body = await read_request(request, RecommendationRequest)
    reply = await recommendation_reply(model, body, request.state.tenant)
    request.state.record.usage = reply.usage
    content = await while_connected(request.receive, reply.whole())
    return Response(content, media_type="application/json")
