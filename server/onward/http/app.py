"""The ASGI application."""

import asyncio
import re
from collections import Counter
from functools import cache
from importlib.metadata import version
from typing import Annotated

from fastapi import Body, Depends, FastAPI, Request, Response
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp

from onward.endpoints.reply_schemas import ErrorResponse
from onward.endpoints.schema import Json
from onward.engine.budget import ReplyBudget
from onward.generation.served_model import ServedModel
from onward.http.middleware import Access, AuthMiddleware, LoggingMiddleware
from onward.http.request import served_model
from onward.http.response import error_response, json_response
from onward.http.routes import ROUTES, HttpRoute
from onward_protocol.errors import OnwardError

_PROBE_PATHS = frozenset(route.path for route in ROUTES if route.is_probe)


def create_app(model: ServedModel, access: Access) -> ASGIApp:
    # FastAPI's own documentation pages would load scripts from a CDN.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.model, app.state.upload_bytes = model, Counter[str]()
    app.state.reply_budget = budget = ReplyBudget()
    model.metrics.pending_replies.set_function(lambda: budget.held + budget.overdraft)
    # Plain routes: dependency injection would cost time on every request.
    for route in ROUTES:
        app.add_route(route.path, route.handler, [route.method])
    app.add_route("/openapi.json", _show_openapi)
    for kind in (OnwardError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_exception_handler(404, _handle_unknown_path)
    app.add_exception_handler(405, _handle_other_method)
    return LoggingMiddleware(AuthMiddleware(app, access, _PROBE_PATHS), model.metrics, _PROBE_PATHS)


async def _show_openapi(request: Request) -> Response:
    return json_response(await asyncio.to_thread(openapi_document, served_model(request).name))


@cache
def openapi_document(model_name: str) -> Json:
    """Made on first use, since declaring the routes would slow every start."""
    routes = list(map(_declare, ROUTES))
    document = get_openapi(title="onward", version=version("onward"), routes=routes)
    name = {"type": "string", "enum": [model_name]}
    document["paths"]["/v1/models/{name}"]["get"]["parameters"][0]["schema"] = name
    for schema in document["components"]["schemas"].values():
        if "model" in schema.get("properties", ()):
            schema["properties"]["model"] = name
    return document


def _declare(route: HttpRoute) -> APIRoute:
    """FastAPI learns what a route takes from a signature, which our handlers do not have."""

    def takes_body(body: Annotated[route.body, Body(media_type=route.body_type)]) -> None: ...  # type: ignore[name-defined]
    def takes_name(name: str) -> None: ...
    def takes_nothing() -> None: ...

    responses: dict[int | str, Json] = {
        "default": {"model": ErrorResponse, "description": "An error"}
    }
    if route.other_reply:
        responses[200] = {"content": {route.other_reply: {}}}
    return APIRoute(
        route.path,
        takes_body if route.body else takes_name if "{name" in route.path else takes_nothing,
        methods=[route.method],
        operation_id="_".join(re.findall(r"\w+", route.path.replace(":path", ""))),
        summary=route.summary,
        response_model=route.reply,
        response_class=JSONResponse if route.reply else Response,
        responses=responses,
        dependencies=None if route.is_probe else [Depends(HTTPBearer(scheme_name="apiKey"))],
        openapi_extra={"security": [{}]},  # A server may have no key.
    )


async def _handle_error(_: Request, error: Exception) -> Response:
    return error_response(error)


async def _handle_unknown_path(request: Request, _: Exception) -> Response:
    path = request.scope["path"]
    if (request.method, path) == ("OPTIONS", "/*"):
        return Response(status_code=204, headers={"allow": "GET, HEAD, OPTIONS, POST"})
    # The usual cause is a base URL that lacks /v1, or has too much.
    meant = [route.path for route in ROUTES if path.endswith(route.path.removeprefix("/v1"))]
    hint = f"did you mean {max(meant, key=len)}?" if meant else "/openapi.json lists the paths"
    return error_response(HTTPException(404, f"there is no {path:.100}; {hint}"))


async def _handle_other_method(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    methods = ", ".join(sorted([*(error.headers or {})["Allow"].split(", "), "OPTIONS"]))
    if request.method == "OPTIONS":
        return Response(status_code=204, headers={"allow": methods})
    message = f"this path takes {methods}, not {request.method}"
    return error_response(HTTPException(405, message, {"allow": methods}))
