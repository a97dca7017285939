"""What each method of `LLM` makes of its prompts."""

import base64
from collections.abc import Callable
from dataclasses import dataclass
from io import BytesIO
from types import UnionType
from typing import Any, Generic

import numpy as np

from onward.endpoints import embeddings, logits, recommendations, registry, rerank
from onward.endpoints.base import Endpoint, Work
from onward.endpoints.requests import REST_OF_CONTEXT
from onward.endpoints.schema import Json, screen_of
from onward.errors import RequestError
from onward.generation.served_model import ServedModel
from onward.offline.requests import as_json, whole_request

_ONLY_OVER_HTTP = {"encoding_format", "top_n", "return_documents"}
_ONLY_OVER_HTTP |= {"output_format", "output_compression"}
"""They shape the body of a reply."""


@dataclass(frozen=True)
class Method(Generic[Work]):
    """How the prompts that a method of `LLM` takes become requests to an endpoint."""

    endpoint: Endpoint[Any, Work]
    prompt_fields: Callable[[Any], Json]
    argument: str = "prompts"
    part: type | UnionType = int | float
    """A list of these is a single prompt."""

    def prompts(self, one_or_many: object) -> list[Any]:
        value = as_json(one_or_many, self.argument)
        is_many = isinstance(value, list) and not (value and isinstance(value[0], self.part))
        return value if is_many else [value]

    async def prepare(self, model: ServedModel, prompt: Any, fields: Json) -> Work:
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


def _text_fields(prompt: Any) -> Json:
    if isinstance(prompt, dict) and prompt.keys() == {"prompt_embeds"}:  # vLLM's `EmbedsPrompt`.
        return {"prompt": None, "prompt_embeds": [_saved(prompt["prompt_embeds"])]}
    return {"prompt": [_unwrap(prompt)], "prompt_embeds": None}


def _chat_fields(chat: Any) -> Json:
    return {"messages": [{"role": "user", "content": chat}] if isinstance(chat, str) else chat}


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


GENERATE = Method(registry.TEXT, _text_fields)
CHAT = Method(registry.CHAT, _chat_fields, "messages", part=dict)
LOGITS = Method(logits.LOGITS, lambda prompt: {"prompt": _unwrap(prompt)})
EMBED = Method(embeddings.EMBEDDINGS, lambda prompt: {"input": [_unwrap(prompt)]})
RECOMMEND = Method(recommendations.RECOMMENDATIONS, lambda prompt: {"prompt": _unwrap(prompt)})
SCORE = Method(rerank.RERANK, dict, "documents")
"""Its one prompt has a query and documents."""
