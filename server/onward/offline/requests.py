"""From Python's values and batch files to the server's own request classes."""

import base64
from collections.abc import Iterable, Mapping
from io import BytesIO
from typing import Any

import numpy as np
from pydantic_core import to_json, to_jsonable_python

from onward.answers.logits import LogitRows
from onward.bodies.completions import chat_reply, text_reply
from onward.bodies.logits import LogitsRequest, logit_rows
from onward.bodies.reply import Reply
from onward.bodies.requests import REST_OF_CONTEXT, ChatRequest, CompletionRequest
from onward.bodies.schema import Json, validate
from onward.errors import RequestError
from onward.served_model import ServedModel

Request = ChatRequest | CompletionRequest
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


async def prepare_text(model: ServedModel, prompt: Any, fields: Json) -> Reply:
    if isinstance(prompt, dict) and prompt.keys() == {"prompt_embeds"}:  # vLLM's `EmbedsPrompt`.
        fields = _with("prompt_embeds", [_saved(prompt["prompt_embeds"])], fields)
        prompt = ""
    elif "prompt_embeds" in fields:
        raise RequestError('give embeddings as a prompt: {"prompt_embeds": ...}', "prompt_embeds")
    return await _prepare(model, CompletionRequest, _with("prompt", [_unwrap(prompt)], fields))


async def prepare_chat(model: ServedModel, messages: Any, fields: Json) -> Reply:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    return await _prepare(model, ChatRequest, _with("messages", messages, fields))


async def prepare_logits(model: ServedModel, prompt: Any, fields: Json) -> LogitRows:
    if "encoding_format" in fields:
        raise RequestError("encoding_format is supported only over HTTP", "encoding_format")
    request = validate(LogitsRequest, _with("prompt", _unwrap(prompt), fields))
    model.check_name(request.model)
    return await logit_rows(model, request)


def whole_request(kind: type[Request], fields: Json) -> Request:
    request = validate(kind, fields)
    if request.stream:
        raise RequestError("stream is supported only over HTTP", "stream")
    return request


async def reply_to(model: ServedModel, request: Request) -> Reply:
    model.check_name(request.model)
    if isinstance(request, ChatRequest):
        return await chat_reply(model, request)
    return await text_reply(model, request)


async def _prepare(model: ServedModel, kind: type[Request], fields: Json) -> Reply:
    if fields.get("max_tokens", 0) is None:  # As in vLLM. In JSON, null means absent.
        fields = {"n_predict": REST_OF_CONTEXT} | fields
    return await reply_to(model, whole_request(kind, fields))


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


def _with(name: str, value: Any, fields: Json) -> Json:
    if name in fields:
        raise RequestError(f"{name} is given twice", name)
    return fields | {name: value}
