"""How every request body is read, and the fields that requests to every API share.

An object's fields are screened before pydantic checks those that its schema declares. An unknown
one is ignored, unless it looks like a mistake or would have changed the output.
"""

import codecs
import json
import logging
import re
import threading
import time
from collections.abc import Callable
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    PrivateAttr,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from onward.endpoints.unsupported_fields import ADAPTERS, SCORING, Unsupported
from onward.engine.request import Caller
from onward.errors import ContextError, RequestError

JSON = "application/json"
WHOLE_CONTEXT = -1
"""As `truncate_prompt_tokens`."""
MAX_BRACKETS = 300_000
MAX_KEYS = 500_000
MAX_CHARACTERS = 1 << 20
MAX_NESTING = 64
MAX_UNKNOWN = 1000
MAX_LOGGED = 1000
_MAX_NAME_CHARACTERS = 100
_LARGEST_WHOLE = 1e38
"""As an integer, 1e308 takes thirty times the bytes of its text."""
_SEPARATORS = re.compile(r"[\s_.-]")
_WRAPPERS = frozenset({"options", "parameters", "extra_body", "sampling_params"})
"""Objects in which other APIs keep a request's settings."""

_log = logging.getLogger("onward")
_logged: set[str] = set()
_lock = threading.Lock()

Json = dict[str, Any]
Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list of a million wrong items gets one error."""
Ignored = dict[tuple["Screen", str], None]
"""The unknown names in a request so far, in order, with the kind of object that had each."""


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
    """Fields that cannot affect the output. They are neither logged nor taken for misspellings."""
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


def one_or_many(field: str) -> Any:
    """The validator of a list of texts and lists of token ids, where one may also stand alone."""

    def listed(given: Any) -> Any:
        is_token_ids = isinstance(given, list) and given and isinstance(given[0], int | float)
        return [given] if isinstance(given, str) or is_token_ids else given

    accepted = str | list[int] | list[str | list[int]]
    return field_validator(field, mode="before", json_schema_input_type=accepted)(listed)


class QueuedRequest(ModelRequest):
    """One that waits its turn for the model."""

    unsupported = ADAPTERS

    priority: int = Field(0, ge=-(2**31), lt=2**31)
    timeout: float | None = Field(None, gt=0, le=1e6)
    cache_salt: str = Field("", max_length=1024)
    _received: float = PrivateAttr(default_factory=time.monotonic)

    def caller(self, tenant: str) -> Caller:
        spent = time.monotonic() - self._received
        return Caller(tenant, self.priority, self.timeout, self.cache_salt, spent)


class ScoringRequest(QueuedRequest):
    """One whose output is the model's own distribution after a prompt."""

    unsupported = SCORING


class TruncatingRequest(QueuedRequest):
    truncate_prompt_tokens: int | None = Field(None, ge=WHOLE_CONTEXT)

    def max_prompt_tokens(self, context: int, reserved: int = 0) -> int | None:
        """None for no truncation. -1 leaves `reserved` tokens of the context free."""
        limit, param = self.truncate_prompt_tokens, "truncate_prompt_tokens"
        if limit == 0:
            raise RequestError(f"a {param} of 0 would leave the prompt empty", param)
        if limit and limit > context:
            raise ContextError(context, f"{param} is {limit!s:.20}", param)
        return context - reserved if limit == WHOLE_CONTEXT else limit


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


def check_size(value: Any, param: str) -> None:
    """Raises RequestError if this JSON value is past a limit, without going through all of it."""
    level, size = [value], 0
    for _ in range(MAX_NESTING + 1):
        containers = [entry for entry in level if isinstance(entry, dict | list)]
        size += sum(map(len, containers))
        if not containers or size > MAX_CHARACTERS // 2:
            break
        level = [e for c in containers for e in (c.values() if isinstance(c, dict) else c)]
    else:
        raise RequestError(f"{param} is nested more than {MAX_NESTING} levels deep", param)
    if containers or len(json.dumps(value, ensure_ascii=False)) > MAX_CHARACTERS:
        raise RequestError(f"{param} is longer than {MAX_CHARACTERS} characters as JSON", param)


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
    _log_ignored(ignored)
    return body


class Screen:
    def __init__(self, schema: type[BaseModel]) -> None:
        declared = {field.alias or name: field for name, field in schema.model_fields.items()}
        self._takes_integers = {name: _has_int(f.annotation) for name, f in declared.items()}
        self._is_request = "model" in declared
        self._harmless: set[str] = set()
        inherited: Unsupported = {}
        for base in reversed(schema.__mro__):
            self._harmless |= vars(base).get("harmless", set())
            inherited |= vars(base).get("unsupported", {})
        self.unsupported = {name: how for name, how in inherited.items() if name not in declared}
        self._by_letters = {_letters(name): name for name in declared}
        self._unsupported_by_letters = {_letters(n): how for n, how in self.unsupported.items()}

    def apply(self, fields: dict[str, Any], ignored: Ignored) -> dict[str, Any]:
        """The declared fields that are not null. Raises RequestError."""
        given = {}
        for name, value in fields.items():
            if value is None:
                continue
            if name in self._takes_integers:
                given[name] = _with_integers(value) if self._takes_integers[name] else value
            elif self._repeats(name, fields):
                continue
            elif (neutral := self._unsupported_by_letters.get(_letters(name))) is not None:
                _require_neutral(name, value, neutral)
            elif name not in self._harmless and (self, name) not in ignored:
                if len(ignored) == MAX_UNKNOWN:
                    raise RequestError(f"the request has over {MAX_UNKNOWN} unknown fields")
                self._check_unknown(name, fields)
                ignored[self, name] = None
        return given

    def refuse_unknown(self, fields: dict[str, Any]) -> None:
        self.apply(fields, unknown := Ignored())
        if name := next((name[:_MAX_NAME_CHARACTERS] for _, name in unknown), None):
            raise RequestError(f"{name} is not supported", name)

    def _repeats(self, name: str, fields: dict[str, Any]) -> bool:
        """A client of several APIs may send one value under our name and under theirs."""
        letters = _letters(name)
        ours = self._by_letters.get(letters) or self._unsupported_by_letters.get(letters)
        return isinstance(ours, str) and fields.get(ours) == fields[name]

    def _check_unknown(self, name: str, fields: dict[str, Any]) -> None:
        if self._is_request and name in _WRAPPERS and isinstance(inner := fields[name], dict):
            for field in (*self._takes_integers, *self.unsupported):
                if inner.get(field) not in (None, fields.get(field)):
                    raise RequestError(f"{field} is not supported inside {name}", name)
        if name.startswith(("_", "$", "@")):  # Such as `_id` and `$type`, from serializers.
            return
        given = _letters(name)
        near = (field for key, field in self._by_letters.items() if _is_misspelling(given, key))
        if meant := self._by_letters.get(given) or next(near, None):
            raise RequestError(f"{name} is not supported; did you mean {meant}?", name)


screen_of: Callable[[type[BaseModel]], Screen] = cache(Screen)


def _log_ignored(ignored: Ignored) -> None:
    """Each name once, and never its value."""
    for _, name in ignored:
        shown = name[:_MAX_NAME_CHARACTERS]
        with _lock:
            if shown in _logged or len(_logged) == MAX_LOGGED:
                continue
            _logged.add(shown)
            last = "; no more such fields will be logged" * (len(_logged) == MAX_LOGGED)
        _log.warning("ignoring the unknown field %s%s", json.dumps(shown), last)


def _require_neutral(name: str, value: Any, neutral: list[Any] | str) -> None:
    if isinstance(neutral, str):
        raise RequestError(f"{name} is not supported; use {neutral}", name)
    if value not in neutral:
        unless = f", except as {json.dumps(neutral[0])}" if neutral else ""
        raise RequestError(f"{name} is not supported{unless}", name)


def _has_int(annotation: Any) -> bool:
    return annotation is int or any(map(_has_int, get_args(annotation)))


def _with_integers(value: Any) -> Any:
    """3.0 becomes 3, also in lists. To JSON they are one number."""
    if isinstance(value, float) and value.is_integer() and abs(value) < _LARGEST_WHOLE:
        return int(value)
    if isinstance(value, list) and not {float, list}.isdisjoint(map(type, value)):
        return list(map(_with_integers, value))
    return value


def _letters(name: str) -> str:
    """What `max_tokens`, `maxTokens` and `Max-Tokens` have in common."""
    if len(name) > _MAX_NAME_CHARACTERS or name.startswith("_"):
        return name
    return _SEPARATORS.sub("", name).lower()


def _is_misspelling(given: str, field: str) -> bool:
    """Both are `_letters`. A longer field may have more typing errors."""
    return _is_within(given, field, 0 if len(field) < 4 else 1 if len(field) < 11 else 2)


def _is_within(first: str, second: str, edits: int) -> bool:
    """An edit adds, drops or changes a letter, or swaps two neighbours."""
    if not edits or first == second:
        return first == second
    if abs(len(first) - len(second)) > edits:
        return False
    while first[:1] == second[:1]:
        first, second = first[1:], second[1:]
    return (
        _is_within(first[1:], second[1:], edits - 1)
        or _is_within(first[1:], second, edits - 1)
        or _is_within(first, second[1:], edits - 1)
        or (first[:2] == second[1::-1] and _is_within(first[2:], second[2:], edits - 1))
    )
