"""From Python's values and batch files to the server's own request classes."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic_core import to_json, to_jsonable_python

from onward.endpoints.base import Body
from onward.endpoints.schema import Json, validate
from onward.errors import RequestError

Params = Mapping[str, Any] | Iterable[Mapping[str, Any]] | None


class SamplingParams(dict[str, Any]):
    """Any fields of a request, such as `SamplingParams(temperature=0, max_tokens=100)`.

    Each is both an item and an attribute.
    """

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"{name} is not set")
        return self[name]

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value

    def __delattr__(self, name: str) -> None:
        del self[name]


def as_json(value: object, name: str) -> Any:
    """Tuples, iterators, arrays and tensors become lists, and models become dictionaries."""

    def convert(other: Any) -> Any:
        if isinstance(other, Mapping):
            return dict(other)
        if not hasattr(other, "tolist"):
            raise RequestError(f"{name} cannot hold a {type(other).__name__}", name)
        return other.tolist()

    try:
        plain = to_jsonable_python(value, fallback=convert)
        to_json(plain)  # It refuses lone surrogates, which no tokenizer can read.
    except ValueError as error:
        raise RequestError(f"{name} cannot be written as UTF-8 JSON: {error}", name) from error
    return plain


def fields_for_each(count: int, params: Params, keywords: Json) -> list[Json]:
    """`params` serves all the prompts, or has an entry for each. Keywords override it."""
    each = as_json(params, "sampling_params") or {}
    each = [each] * count if isinstance(each, dict) else each
    if not isinstance(each, list) or [type(entry) for entry in each] != [dict] * count:
        raise RequestError(f"sampling_params must be a mapping, or a list of {count} of them")
    shared = {name: as_json(value, name) for name, value in keywords.items()}
    return [entry | shared for entry in each]


def whole_request(kind: type[Body], fields: Json) -> Body:
    request = validate(kind, fields)
    if getattr(request, "stream", False):
        raise RequestError("stream is supported only over HTTP", "stream")
    return request
