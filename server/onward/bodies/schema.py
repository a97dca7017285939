"""How every request body is read. An unknown field is ignored, unless it looks like a mistake."""

import codecs
import json
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import from_json

from onward.bodies.unknown_fields import is_misspelling, letters, log_ignored
from onward.bodies.unsupported_fields import Unsupported
from onward.errors import RequestError

MAX_BRACKETS = 300_000
MAX_KEYS = 500_000
MAX_UNKNOWN = 1000
JSON = "application/json"

Json = dict[str, Any]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list of a million wrong items gets one error."""


_WRAPPERS = frozenset({"options", "parameters", "extra_body", "sampling_params"})
"""Objects in which other APIs keep a request's settings."""
_MOST_NAME_CHARACTERS = 64


def _publish_screening(schema: Json, kind: type["Schema"]) -> None:
    for name, neutral in _screen_of(kind).unsupported.items():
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
        return _screen_of(cls).apply(fields, {} if info.context is None else info.context)


_Ignored = dict[tuple["_Screen", str], None]
"""The unknown names in a request so far, in order, with the kind of object that had each."""


class _Screen:
    """Sorts out an object's fields, before pydantic checks those that are declared."""

    def __init__(self, schema: type[Schema]) -> None:
        declared = {field.alias or name: field for name, field in schema.model_fields.items()}
        self._takes_integers = {name: _has_int(f.annotation) for name, f in declared.items()}
        self._is_request = "model" in declared
        self._harmless: set[str] = set()
        inherited: Unsupported = {}
        for base in reversed(schema.__mro__):
            self._harmless |= vars(base).get("harmless", set())
            inherited |= vars(base).get("unsupported", {})
        self.unsupported = {name: how for name, how in inherited.items() if name not in declared}
        self._spellings = {letters(name): name for name in declared}
        self._unsupported_spellings = {letters(name): name for name in self.unsupported}

    def apply(self, fields: Json, ignored: _Ignored) -> Json:
        given = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in self._takes_integers:
                given[name] = _with_integers(value) if self._takes_integers[name] else value
            elif name in self.unsupported:
                self._check_neutral(name, name, value)
            elif name not in self._harmless and (self, name) not in ignored:
                if len(ignored) == MAX_UNKNOWN:
                    raise RequestError(f"the request has over {MAX_UNKNOWN} unknown fields")
                self._check_unknown(name, value)
                ignored[self, name] = None
        return given

    def _check_neutral(self, name: str, field: str, value: Any) -> None:
        if isinstance(neutral := self.unsupported[field], str):
            raise RequestError(f"{name} is not supported; use {neutral}", name)
        if value not in neutral:
            unless = f", except as {json.dumps(neutral[0])}" if neutral else ""
            raise RequestError(f"{name} is not supported{unless}", name)

    def _check_unknown(self, name: str, value: Any) -> None:
        if self._is_request and name in _WRAPPERS and isinstance(value, dict):
            for field in (*self._takes_integers, *self.unsupported):
                if value.get(field) is not None:
                    raise RequestError(f"{field} is not supported inside {name}", name)
        # Such as `_id` and `$type`, which databases and serializers add.
        if len(name) > _MOST_NAME_CHARACTERS or name.startswith(("_", "$", "@")):
            return
        if (given := letters(name)) in self._unsupported_spellings:
            self._check_neutral(name, self._unsupported_spellings[given], value)
            return
        near = (f for spelling, f in self._spellings.items() if is_misspelling(given, spelling))
        if meant := self._spellings.get(given) or next(near, None):
            raise RequestError(f"{name} is not supported; did you mean {meant}?", name)


_screen_of = cache(_Screen)


def _has_int(annotation: Any) -> bool:
    return annotation is int or any(map(_has_int, get_args(annotation)))


def _with_integers(value: Any) -> Any:
    """3.0 becomes 3, also in lists. To JSON they are one number."""
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, list) and not {float, list}.isdisjoint(map(type, value)):
        return list(map(_with_integers, value))
    return value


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
    ignored: _Ignored = {}
    try:
        body = schema.model_validate(fields, context=ignored)
    except ValidationError as error:
        # Among a union's alternatives, the one that got furthest is the one that was meant.
        fault = max(error.errors(include_input=False), key=lambda fault: len(fault["loc"]))
        steps = [str(step) for step in fault["loc"]]
        path = ".".join(step for step in steps if step != "str" and "[" not in step)
        raise RequestError(f"{path:.100}: {fault['msg']}", steps[0] if steps else None) from error
    log_ignored(name for _, name in ignored)
    return body
