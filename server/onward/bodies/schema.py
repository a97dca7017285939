"""How every request body is read. A field that is not declared is refused by name."""

import codecs
import json
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import from_json

from onward.errors import RequestError

MAX_BRACKETS = 300_000
MAX_KEYS = 500_000
JSON = "application/json"

Json = dict[str, Any]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list of a million wrong items gets one error."""


def _publish_screening(schema: Json, kind: type["Schema"]) -> None:
    screened: Json = {name: {} for name in sorted(kind.harmless)}
    screened |= {name: {"enum": values} for name, values in kind.neutral.items()}
    schema.update(properties=screened | schema["properties"], additionalProperties=False)


class Schema(BaseModel):
    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, json_schema_extra=_publish_screening
    )

    harmless: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot affect the answer."""
    neutral: ClassVar[dict[str, list[Any]]] = {}
    """Fields that we cannot honour, with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = _field_names(cls)
        given = {name: value for name, value in fields.items() if value is not None}
        for name, value in given.items():
            allowed = cls.neutral.get(name, [])
            if name not in known and name not in cls.harmless and value not in allowed:
                unless = f", except as {json.dumps(allowed[0])}" if allowed else ""
                raise RequestError(f"{name:.100} is not supported{unless}", name[:100])
        return given


@cache
def _field_names(schema: type[Schema]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in schema.model_fields.items())


class ModelRequest(Schema):
    harmless = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key"})

    model: str | None = None


Body = TypeVar("Body", bound=Schema)


def parse_json(content: bytes | bytearray, what: str = "the body") -> Json:
    """The parser refuses more than 200 levels of nesting."""
    check_structure(content, what)
    try:
        fields = from_json(content.removeprefix(codecs.BOM_UTF8), allow_inf_nan=False)
    except ValueError as error:
        cause = str(error).replace("line 1 column", "column")
        raise RequestError(f"{what} is not valid JSON: {cause}") from error
    if not isinstance(fields, dict):
        raise RequestError(f"{what} must be a JSON object")
    return fields


def check_structure(content: bytes | bytearray, what: str) -> None:
    """Each list, object or key costs far more time and memory than its few bytes."""
    if (brackets := content.count(b"[") + content.count(b"{")) > MAX_BRACKETS:
        raise RequestError(f"{what} has {brackets} opening brackets; the limit is {MAX_BRACKETS}")
    has_colons = content.count(b":") > MAX_KEYS
    if has_colons and content.translate(None, b" \t\r\n").count(b'":') > MAX_KEYS:
        raise RequestError(f"{what} has over {MAX_KEYS} keys")


def validate(schema: type[Body], fields: Json) -> Body:
    """Raises RequestError, naming the field at fault."""
    try:
        return schema.model_validate(fields)
    except ValidationError as error:
        # Among a union's alternatives, the one that got furthest is the one that was meant.
        fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
        steps = [str(step) for step in fault["loc"]]
        path = ".".join(step for step in steps if step != "str" and "[" not in step)
        raise RequestError(f"{path:.100}: {fault['msg']}", steps[0] if steps else None) from error
