"""`/openapi.json`. The request bodies come from the classes that check them."""

from functools import cache
from importlib.metadata import version

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from onward.bodies.embeddings import EmbeddingRequest
from onward.bodies.logits import LogitsRequest
from onward.bodies.requests import (
    ChatRequest,
    CompletionRequest,
    DetokenizeRequest,
    TokenizeChatRequest,
    TokenizeTextRequest,
)
from onward.bodies.rerank import RerankRequest
from onward.bodies.schema import Json

_REFERENCE = "#/components/schemas/{model}"
_JSON, _EVENTS, _BINARY = "application/json", "text/event-stream", "application/octet-stream"
_COMPLETION = ["id", "object", "created", "model", "choices", "usage"]
_RANKING = ["id", "model", "results", "usage"]
_BODIES: dict[str, list[type[BaseModel]]] = {
    "/v1/chat/completions": [ChatRequest],
    "/v1/completions": [CompletionRequest],
    "/v1/logits": [LogitsRequest],
    "/v1/embeddings": [EmbeddingRequest],
    "/v1/rerank": [RerankRequest],
    "/v2/rerank": [RerankRequest],
    "/tokenize": [TokenizeTextRequest, TokenizeChatRequest],
    "/detokenize": [DetokenizeRequest],
}


@cache
def describe_api(model_name: str) -> Json:
    kinds = [(kind, "validation") for kinds in _BODIES.values() for kind in kinds]
    schemas = models_json_schema(kinds, ref_template=_REFERENCE)[1]["$defs"]  # type: ignore[arg-type]
    name = {"type": "string", "enum": [model_name]}
    for kind, _ in kinds:
        schemas[kind.__name__]["properties"]["model"] = name
    schemas["Error"] = _object(["error"]) | {
        "properties": {"error": _object(["message", "type", "param", "code"])}
    }
    operations = {
        "/v1/chat/completions": _operation("The next assistant message", _COMPLETION, _EVENTS),
        "/v1/completions": _operation("A continuation of each prompt", _COMPLETION, _EVENTS),
        "/v1/logits": _operation("Logits at a range of positions", ["token_ids", "start"], _BINARY),
        "/v1/embeddings": _operation("A vector for each input", ["data", "model", "usage"]),
        "/v1/rerank": _operation("Documents by relevance to a query", _RANKING),
        "/v2/rerank": _operation("The same as /v1/rerank", _RANKING),
        "/tokenize": _operation("The tokens of a text or a chat", ["count", "tokens"]),
        "/detokenize": _operation("The text of tokens", ["prompt"]),
        "/v1/models": _operation("The served model", ["object", "data"]),
        "/v1/models/{name}": _operation("One model", ["id", "max_model_len"])
        | {"parameters": [{"name": "name", "in": "path", "required": True, "schema": name}]},
        "/health": _operation("Whether the server is serving", ["status"]) | {"security": []},
        "/health/live": _operation("Whether it can recover", ["status"]) | {"security": []},
        "/metrics": _operation("Prometheus metrics", [], "text/plain") | {"security": []},
    }
    for path, alternatives in _BODIES.items():
        schema = {"anyOf": [_refer(kind.__name__) for kind in alternatives]}
        operations[path]["requestBody"] = {"required": True, "content": {_JSON: {"schema": schema}}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "onward", "version": version("onward")},
        "paths": {p: {"post" if p in _BODIES else "get": about} for p, about in operations.items()},
        "components": {
            "schemas": schemas,
            "securitySchemes": {"apiKey": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"apiKey": []}, {}],
    }


def _operation(summary: str, json_fields: list[str], *other_types: str) -> Json:
    content: Json = {_JSON: {"schema": _object(json_fields)}} if json_fields else {}
    success = {"description": summary, "content": content | {kind: {} for kind in other_types}}
    failure = {"description": "An error", "content": {_JSON: {"schema": _refer("Error")}}}
    return {"summary": summary, "responses": {"200": success, "default": failure}}


def _object(fields: list[str]) -> Json:
    return {"type": "object", "required": fields}


def _refer(name: str) -> Json:
    return {"$ref": _REFERENCE.format(model=name)}
