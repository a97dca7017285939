"""OpenAI's text completions."""

from collections.abc import Collection
from typing import Any, Self

from pydantic import Field, field_validator, model_validator

from onward.endpoints.base import EVENTS, Endpoint
from onward.endpoints.completions_base import (
    ChoicesReply,
    GenerationRequest,
    NumLogprobs,
    describe_prompt_logprobs,
    token_label,
)
from onward.endpoints.reply_schemas import CompletionResponse
from onward.endpoints.schema import Items, Json, one_or_many
from onward.endpoints.unsupported_fields import unless
from onward.errors import RequestError
from onward.generation.events import ChoiceUpdate, TextDelta
from onward.generation.generation import Generation
from onward.generation.logprobs import ScoredToken
from onward.generation.planning import limit_echo, plan_completion
from onward.generation.served_model import ServedModel
from onward.inputs.prompt import Prompt
from onward.inputs.prompt_embeds import read_embeds
from onward.offload import offload

DEFAULT_MAX_TOKENS = 16
MAX_PROMPTS = 1024


class CompletionRequest(GenerationRequest):
    unsupported = unless([], "context")

    prompt: Items[str | Items[int]] = Field([], max_length=MAX_PROMPTS)
    prompt_embeds: Items[str] = Field([], max_length=MAX_PROMPTS)
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: NumLogprobs | None = None

    _list_prompts = one_or_many("prompt")

    @field_validator("prompt_embeds", mode="before", json_schema_input_type=str | list[str])
    @classmethod
    def _list_embeds(cls, embeds: Any) -> Any:
        return [embeds] if isinstance(embeds, str) else embeds

    @model_validator(mode="after")
    def _check_prompts(self) -> Self:
        if not self.prompt_embeds:
            if not self.prompt:
                raise RequestError("the request needs a prompt, or prompt_embeds", "prompt")
            return self
        for name in ("echo", "return_token_ids"):
            if getattr(self, name):
                raise RequestError(f"{name} needs a prompt's tokens; prompt_embeds has none", name)
        if self.prompt_logprobs is not None:
            message = "prompt_logprobs is not supported with prompt_embeds, which has no tokens"
            raise RequestError(message, "prompt_logprobs")
        if self.prompt == [""]:  # OpenAI's clients insist on a prompt.
            self.prompt = []
        return self


class CompletionReply(ChoicesReply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, body: CompletionRequest, generation: Generation) -> None:
        super().__init__(body, generation)
        self._begun: set[int] = set()
        """The choices that have told their prompt's token ids."""

    def _content(self, update: ChoiceUpdate) -> Json:
        fields: Json = {"text": ""}
        for event in update.content:
            if isinstance(event, TextDelta):
                fields["text"] = event.text
        if self._with_token_ids and update.choice not in self._begun:
            self._begun.add(update.choice)
            prompt = self.generation.prompts[update.choice // self.generation.n]
            fields["prompt_token_ids"] = prompt.token_ids
        return fields | describe_prompt_logprobs(update)

    def _logprobs(self, tokens: Collection[ScoredToken]) -> Json:
        return {
            "tokens": (token_label(scored.token) for scored in tokens),
            "token_logprobs": (scored.logprob for scored in tokens),
            "top_logprobs": map(_top_logprobs, tokens),
            "text_offset": (scored.offset for scored in tokens),
        }


def _top_logprobs(scored: ScoredToken) -> dict[str, float] | None:
    """The likeliest tokens, and always the chosen one."""
    if scored.logprob is None:
        return None
    candidates = [*scored.top, (scored.token, scored.logprob)]
    return {token_label(token): logprob for token, logprob in candidates}


async def completion_reply(
    model: ServedModel, body: CompletionRequest, tenant: str = ""
) -> CompletionReply:
    model.engine.check_room(tenant)  # Before the cost of tokenizing.
    params, keep = body.params(body.logprobs, echo=body.echo), body.keep_last(model)

    def embedded() -> list[Prompt]:
        limits = model.engine.limits()
        return [read_embeds(text, limits, model.tokenizer, keep) for text in body.prompt_embeds]

    prompts = await offload(sum(map(len, body.prompt_embeds)), embedded)
    special = body.add_special_tokens
    prompts += await model.encode(body.prompt, add_special_tokens=special, keep_last=keep)
    if body.return_token_ids and not body.echo:
        limit_echo(prompts, body.n, 0, "return_token_ids")
    generation = await plan_completion(
        model, prompts, params, body.caller(tenant), default_tokens=DEFAULT_MAX_TOKENS
    )
    return CompletionReply(body, generation)


COMPLETIONS = Endpoint(
    "/v1/completions",
    CompletionRequest,
    completion_reply,
    "A continuation of each prompt",
    CompletionResponse,
    EVENTS,
)
