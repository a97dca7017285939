"""What orchestrators and monitors ask. None of it needs an API key."""

from fastapi import Request, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest

from onward.http.reading import served_model
from onward.http.responses import json_response


async def health(request: Request) -> Response:
    served_model(request).engine.check_health()
    return json_response({"status": "ok"})


async def liveness(_: Request) -> Response:
    """A server that cannot recover exits."""
    return json_response({"status": "ok"})


async def metrics(request: Request) -> Response:
    text = generate_latest(served_model(request).metrics.registry)
    return Response(text, media_type=CONTENT_TYPE_LATEST)
