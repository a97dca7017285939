"""From Python's values to the endpoints' own requests."""

import base64
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from io import BytesIO
from pathlib import Path
from types import UnionType
from typing import Any, Generic

import numpy as np
from PIL import Image
from pydantic_core import to_json, to_jsonable_python

from onward.endpoints import chat, completions, embeddings, images, logits, recommendations, rerank
from onward.endpoints.base import Body, Endpoint, Prepared
from onward.endpoints.schema import Json, screen_of, validate
from onward.errors import RequestError
from onward.generation.planning import REST_OF_CONTEXT
from onward.generation.served_model import ServedModel

_ONLY_OVER_HTTP = {"encoding_format", "top_n", "return_documents"}
_ONLY_OVER_HTTP |= {"output_format", "output_compression"}
"""They shape the body of a reply."""

ImageFile = Image.Image | bytes | str | os.PathLike[str]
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


@dataclass(frozen=True)
class Method(Generic[Prepared]):
    """How the prompts that a method of `LLM` takes become requests to an endpoint."""

    endpoint: Endpoint[Any, Prepared]
    prompt_fields: Callable[[Any], Json]
    argument: str = "prompts"
    part: type | UnionType = int | float
    """A list of these is a single prompt."""

    def prompts(self, one_or_many: object) -> list[Any]:
        value = as_json(one_or_many, self.argument)
        is_many = isinstance(value, list) and not (value and isinstance(value[0], self.part))
        return value if is_many else [value]

    async def prepare(self, model: ServedModel, prompt: Any, fields: Json) -> Prepared:
        own, known = self.prompt_fields(prompt), self.endpoint.body.model_fields
        if refused := min(fields.keys() & _ONLY_OVER_HTTP & known.keys(), default=None):
            raise RequestError(f"{refused} is supported only over HTTP", refused)
        if refused := min(fields.keys() & own.keys(), default=None):
            raise RequestError(f"{refused} must be given as an argument, or in a prompt", refused)
        # As in vLLM. In JSON, null means absent.
        if "max_tokens" in known and fields.get("max_tokens", 0) is None:
            fields = {"n_predict": REST_OF_CONTEXT} | fields
        # Unlike a client's further fields, an unknown keyword is the caller's own mistake.
        screen_of(self.endpoint.body).refuse_unknown(fields | own)
        body = whole_request(self.endpoint.body, fields | own)
        model.check_name(body.model)
        return await self.endpoint.prepare(model, body, "")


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


def _text_fields(prompt: Any) -> Json:
    if isinstance(prompt, dict) and prompt.keys() == {"prompt_embeds"}:  # vLLM's `EmbedsPrompt`.
        return {"prompt": None, "prompt_embeds": [_saved(prompt["prompt_embeds"])]}
    return {"prompt": [_unwrap(prompt)], "prompt_embeds": None}


def _chat_fields(given: Any) -> Json:
    return {"messages": [{"role": "user", "content": given}] if isinstance(given, str) else given}


def _unwrap(prompt: Any) -> Any:
    """vLLM's `TextPrompt` and `TokensPrompt`. With both keys, the ids count."""
    if not isinstance(prompt, dict):
        return prompt
    if others := prompt.keys() - {"prompt", "prompt_token_ids"}:
        raise RequestError(f"{min(others):.100} is not supported in a prompt", "prompt")
    return prompt.get("prompt_token_ids", prompt.get("prompt"))


def _saved(rows: Any) -> str:
    """As a request over HTTP has them."""
    try:
        np.save(file := BytesIO(), np.array(rows, np.float32))
    except (TypeError, ValueError) as error:
        raise RequestError(
            f"prompt_embeds is no matrix: {error!s:.100}", "prompt_embeds"
        ) from error
    return base64.b64encode(file.getbuffer()).decode()


def _image_bytes(name: str, file: ImageFile) -> bytes:
    try:
        if isinstance(file, Image.Image):
            file = file.convert("RGB") if file.mode in ("CMYK", "YCbCr") else file  # Not in PNG.
            file.save(content := BytesIO(), "png", compress_level=0)
            return content.getvalue()
        return file if isinstance(file, bytes) else Path(file).read_bytes()
    except (OSError, TypeError) as error:
        raise RequestError(f"cannot read the {name}: {error}", name) from error


def image_method(**given: ImageFile | None) -> Method[images.ImagesReply]:
    files = {
        name: None if file is None else _image_bytes(name, file) for name, file in given.items()
    }
    edits = any(content is not None for content in files.values())
    return Method(
        images.EDITS if edits else images.IMAGES, lambda prompt: files | {"prompt": prompt}
    )


GENERATE = Method(completions.COMPLETIONS, _text_fields)
CHAT = Method(chat.CHAT, _chat_fields, "messages", part=dict)
LOGITS = Method(logits.LOGITS, lambda prompt: {"prompt": _unwrap(prompt)})
EMBED = Method(embeddings.EMBEDDINGS, lambda prompt: {"input": [_unwrap(prompt)]})
RECOMMEND = Method(recommendations.RECOMMENDATIONS, lambda prompt: {"prompt": _unwrap(prompt)})
SCORE = Method(rerank.RERANK, dict, "documents")
"""Its one prompt has a query and documents."""
