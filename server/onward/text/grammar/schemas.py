"""What can be told of a JSON schema without compiling it. The schema may be malformed."""

import json
from collections.abc import Iterator
from copy import deepcopy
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


def has_finite_value(schema: Any, root: Any, path: tuple[int, ...] = ()) -> bool:
    """False if every value must contain another like itself, which llguidance does not notice."""
    if not isinstance(schema, dict):
        return True
    if id(schema) in path:
        return False
    path = (*path, id(schema))
    needed = [_target(schema, root), *_all(schema, "allOf")]
    if schema.get("type") == "object":
        needed += map(schema.get("properties", {}).get, _all(schema, "required"))
    if schema.get("type") == "array" and schema.get("minItems") and "prefixItems" not in schema:
        needed.append(schema.get("items"))
    options = _all(schema, "anyOf") + _all(schema, "oneOf") or [True]
    return all(has_finite_value(part, root, path) for part in needed) and any(
        has_finite_value(option, root, path) for option in options
    )


def closed(schema: dict[str, Any]) -> dict[str, Any]:
    """Objects that list their properties get no others, which a small model invents for ever.

    Every value of the result is also one of `schema`. A schema that merges objects is left open,
    since one of them would shut out the other's properties.
    """
    schema = deepcopy(schema)
    parts = list(subschemas(schema))
    if not any(map(_merges, parts)):
        for part in parts:
            listed = set(part.get("properties", ()))
            if listed and listed >= set(part.get("required", ())) and "minProperties" not in part:
                part.setdefault("additionalProperties", False)
    return schema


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


def subschemas(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, dict):
        yield schema
        for keyword in ("properties", "$defs", "definitions"):
            for part in schema.get(keyword, {}).values():
                yield from subschemas(part)
        for keyword in ("items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"):
            for part in _all(schema, keyword):
                yield from subschemas(part)


def _merges(schema: dict[str, Any]) -> bool:
    sources = len(schema.keys() & {"$ref", "anyOf", "oneOf"}) + len(_all(schema, "allOf"))
    sources += not schema.keys().isdisjoint({"properties", "required", "minProperties", "items"})
    return sources > 1 or ("oneOf" in schema and "discriminator" not in schema)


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
