"""The ASGI application."""

from collections import Counter

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from onward.api.openapi import describe_api
from onward.api.reading import served_model
from onward.api.responses import error_response, json_response
from onward.api.routes import ROUTES
from onward.served_model import ServedModel
from onward_protocol.errors import OnwardError


def create_app(model: ServedModel) -> FastAPI:
    app = FastAPI(openapi_url=None)  # Its documentation pages would load scripts from a CDN.
    app.state.model, app.state.upload_bytes = model, Counter[str]()
    # Plain routes: dependency injection would cost time on every request, and nothing uses it.
    for route in ROUTES:
        app.add_route(route.path, route.handler, [route.method])
    app.add_route("/openapi.json", _show_api)
    for kind in (OnwardError, HTTPException, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _handle_error)
    return app


async def _show_api(request: Request) -> Response:
    return json_response(describe_api(served_model(request).name))


async def _handle_error(_: Request, error: Exception) -> Response:
    return error_response(error)
