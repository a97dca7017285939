"""The ASGI application."""

from collections import Counter

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from onward.engine.budget import ReplyBudget
from onward.generation.served_model import ServedModel
from onward.http.openapi import describe_api
from onward.http.reading import served_model
from onward.http.responses import error_response, json_response
from onward.http.routes import ROUTES
from onward_protocol.errors import OnwardError


def create_app(model: ServedModel) -> FastAPI:
    # Its documentation pages would load scripts from a CDN.
    app = FastAPI(openapi_url=None, redirect_slashes=False)
    app.state.model, app.state.upload_bytes = model, Counter[str]()
    app.state.reply_budget = budget = ReplyBudget()
    model.metrics.pending_replies.set_function(lambda: budget.held + budget.overdraft)
    # Plain routes: dependency injection would cost time on every request, and nothing uses it.
    for route in ROUTES:
        app.add_route(route.path, route.handler, [route.method])
    app.add_route("/openapi.json", _show_api)
    for kind in (OnwardError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    app.add_exception_handler(404, _handle_unknown_path)
    app.add_exception_handler(405, _handle_other_method)
    return app


async def _show_api(request: Request) -> Response:
    return json_response(describe_api(served_model(request).name))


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
