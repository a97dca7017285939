"""What can be told of a JSON schema without compiling it. The schema may be malformed."""

import json
from typing import Any
from urllib.parse import unquote

ANNOTATIONS = {"title", "description", "default", "examples", "$schema", "$defs", "definitions"}

_TYPES = {str: "string", bool: "boolean", list: "array", dict: "object", type(None): "null"}


def json_type(text: str) -> str | None:
    """The type of the JSON value that this text is, if it is one. Integers count as numbers."""
    try:
        return _type_of(json.loads(text, parse_constant=int))  # That refuses NaN and Infinity.
    except (ValueError, RecursionError):
        return None


def types_of(schema: Any, root: Any) -> set[str]:
    """The types that a schema names, as `json_type` calls them."""
    types: set[str] = set()
    waiting, seen = [schema], set()
    while waiting:
        if isinstance(schema := waiting.pop(), dict) and id(schema) not in seen:
            seen.add(id(schema))
            types |= {str(name).replace("integer", "number") for name in _all(schema, "type")}
            types |= set(map(_type_of, _all(schema, "enum")))
            types |= {_type_of(schema["const"])} if "const" in schema else set()
            waiting += _all(schema, "anyOf") + _all(schema, "oneOf") + _all(schema, "allOf")
            waiting.append(_target(schema, root))
    return types


def property_schema(root: dict[str, Any], key: str) -> dict[str, Any]:
    """The schema of one property, able to stand alone."""
    schema = root.get("properties", {}).get(key, True)
    if '"$ref"' not in json.dumps(schema):
        return {"allOf": [schema]}
    place = "/$defs/root"
    return {"allOf": [moved(schema, place)], "$defs": {"root": moved(root, place)}}


def moved(schema: Any, place: str) -> Any:
    """The schema as it must read at this place in another, for its references to hold."""
    if isinstance(schema, list):
        return [moved(entry, place) for entry in schema]
    if not isinstance(schema, dict):
        return schema
    schema = {key: moved(entry, place) for key, entry in schema.items()}
    if isinstance(schema.get("$id"), str):
        del schema["$id"]
    if isinstance(reference := schema.get("$ref"), str) and reference.split("/")[0] == "#":
        schema["$ref"] = f"#{place}{reference[1:]}"
    return schema


def _target(schema: dict[str, Any], root: Any) -> Any:
    """What the schema's `$ref` points to, if that is a path of keys from the root."""
    start, *keys = unquote(str(schema.get("$ref"))).split("/")
    target = root if start == "#" else None
    for key in keys:
        key = key.replace("~1", "/").replace("~0", "~")
        target = target.get(key) if isinstance(target, dict) else None
    return target


def _all(schema: dict[str, Any], keyword: str) -> list[Any]:
    value = schema.get(keyword, [])
    return value if isinstance(value, list) else [value]


def _type_of(value: Any) -> str:
    return _TYPES.get(type(value), "number")
