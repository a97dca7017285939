"""`/openapi.json`. The request bodies come from the classes that check them."""

from collections.abc import Sequence
from functools import cache
from importlib.metadata import version

from pydantic.json_schema import models_json_schema

from onward.endpoints.schema import JSON, Json
from onward.http.routes import ROUTES, Route

_REFERENCE = "#/components/schemas/{model}"


@cache
def describe_api(model_name: str) -> Json:
    kinds = [(kind, "validation") for route in ROUTES for kind in route.bodies]
    schemas = models_json_schema(kinds, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
    name = {"type": "string", "enum": [model_name]}
    for kind, _ in kinds:
        schemas[kind.__name__]["properties"]["model"] = name
    schemas["Error"] = _object(["error"]) | {
        "properties": {"error": _object(["message", "type", "param", "code"])}
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "onward", "version": version("onward")},
        "paths": {
            route.path.replace(":path", ""): {route.method.lower(): _operation(route, name)}
            for route in ROUTES
        },
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"apiKey": []}, {}],
    }


def _operation(route: Route, name: Json) -> Json:
    content: Json = {JSON: {"schema": _object(route.reply_fields)}} if route.reply_fields else {}
    if route.other_reply:
        content[route.other_reply] = {}
    success = {"description": route.summary, "content": content}
    failure = {"description": "An error", "content": {JSON: {"schema": _refer("Error")}}}
    operation: Json = {"summary": route.summary, "responses": {"200": success, "default": failure}}
    if route.bodies:
        body = {"schema": {"anyOf": [_refer(kind.__name__) for kind in route.bodies]}}
        operation["requestBody"] = {"required": True, "content": {route.body_type: body}}
    if "{name" in route.path:
        operation["parameters"] = [{"name": "name", "in": "path", "required": True, "schema": name}]
    if route.is_public:
        operation["security"] = []
    return operation


def _object(fields: Sequence[str]) -> Json:
    return {"type": "object", "required": fields}


def _refer(name: str) -> Json:
    return {"$ref": _REFERENCE.format(model=name)}
