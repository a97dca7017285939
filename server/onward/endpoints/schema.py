"""How every request body is read. An unknown field is ignored, unless it looks like a mistake."""

import codecs
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import from_json

from onward.endpoints.screening import Ignored, log_ignored, screen_of
from onward.endpoints.unsupported_fields import Unsupported
from onward.errors import RequestError

MAX_BRACKETS = 300_000
MAX_KEYS = 500_000
JSON = "application/json"

Json = dict[str, Any]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list of a million wrong items gets one error."""


def _publish_screening(schema: Json, kind: type["Schema"]) -> None:
    for name, neutral in screen_of(kind).unsupported.items():
        schema["properties"][name] = {"enum": [*neutral, None] if type(neutral) is list else [None]}
    schema["description"] = "Other fields are ignored, except misspellings of these."


class Schema(BaseModel):
    """`harmless` and `unsupported` add to those of the base classes."""

    model_config = ConfigDict(
        strict=True, allow_inf_nan=False, json_schema_extra=_publish_screening
    )

    harmless: ClassVar[set[str]] = set()
    """Fields that cannot affect the answer. They are neither logged nor taken for misspellings."""
    unsupported: ClassVar[Unsupported] = {}
    """Fields that we cannot honour, unless this class declares them."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any, info: ValidationInfo) -> Any:
        if not isinstance(fields, dict):
            return fields
        return screen_of(cls).apply(fields, {} if info.context is None else info.context)


class ModelRequest(Schema):
    harmless: ClassVar = {"user", "metadata", "safety_identifier", "prompt_cache_key"}
    harmless |= {"models", "mode"}  # For routers.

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
    ignored: Ignored = {}
    try:
        body = schema.model_validate(fields, context=ignored)
    except ValidationError as error:
        # Among a union's alternatives, the one that got furthest is the one that was meant.
        fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
        steps = [str(step) for step in fault["loc"]]
        path = ".".join(step for step in steps if step != "str" and "[" not in step)
        raise RequestError(f"{path:.100}: {fault['msg']}", steps[0] if steps else None) from error
    log_ignored(ignored)
    return body
