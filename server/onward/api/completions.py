"""`/v1/completions` and `/v1/chat/completions`."""

import secrets

from fastapi import Request, Response

from onward.api.formats import ChatFormat, TextFormat
from onward.api.reading import read_request
from onward.api.reply import Reply
from onward.api.responses import Stream, while_connected
from onward.api.schemas import ChatRequest, CompletionRequest, GenerationRequest
from onward.choice import Generation, Prompt
from onward.errors import ContextError, RequestError
from onward.served_model import ServedModel
from onward_protocol.forward import NO_LOGPROBS
from onward_protocol.requests import SamplingParams

DEFAULT_COMPLETION_TOKENS = 16
MAX_PROMPT_LOGPROBS = 1_000_000


async def complete_text(request: Request) -> Response:
    model, body = await read_request(request, CompletionRequest)
    prompts = await model.encode(body.prompt)
    num_logprobs = NO_LOGPROBS if body.logprobs is None else body.logprobs
    scores = sum(len(prompt.token_ids) for prompt in prompts) * (num_logprobs + 1)
    if body.echo and scores > MAX_PROMPT_LOGPROBS:
        message = f"echo would return {scores} logprobs; the limit is {MAX_PROMPT_LOGPROBS}"
        raise RequestError(message, "logprobs")
    generations = []
    for prompt in prompts:
        max_tokens = _fit(model, prompt, body.max_tokens, DEFAULT_COMPLETION_TOKENS)
        sampling = _sampling(model, body, max_tokens, num_logprobs)
        generations.append(Generation(prompt, sampling, body.stop, body.echo))
    return await _respond(request, body, Reply(model, generations, TextFormat()))


async def complete_chat(request: Request) -> Response:
    model, body = await read_request(request, ChatRequest)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    prompt = await model.encode_chat([message.for_template() for message in body.messages])
    asked = body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
    max_tokens = _fit(model, prompt, asked, model.engine.limits().max_model_len)
    sampling = _sampling(
        model, body, max_tokens, body.top_logprobs if body.logprobs else NO_LOGPROBS
    )
    generations = [Generation(prompt, sampling, body.stop)]
    return await _respond(request, body, Reply(model, generations, ChatFormat()))


def _fit(model: ServedModel, prompt: Prompt, asked: int | None, default: int) -> int:
    """How many tokens to generate. A default shrinks to fit the context; a request does not."""
    context, used = model.engine.limits().max_model_len, len(prompt.token_ids)
    max_tokens = max(min(default, context - used), 1) if asked is None else asked
    if used + max_tokens > context:
        excess = f"the request needs {used} for the prompt and {max_tokens} for the completion"
        raise ContextError(context, excess, "max_tokens")
    return max_tokens


def _sampling(
    model: ServedModel, body: GenerationRequest, max_tokens: int, num_logprobs: int
) -> SamplingParams:
    return SamplingParams(
        max_tokens=max_tokens,
        seed=secrets.randbits(63) if body.seed is None else body.seed,
        temperature=body.temperature,
        top_k=max(body.top_k, 0),
        top_p=body.top_p,
        min_p=body.min_p,
        num_logprobs=num_logprobs,
        stop_token_ids=() if body.ignore_eos else model.tokenizer.stop_token_ids,
    )


async def _respond(request: Request, body: GenerationRequest, reply: Reply) -> Response:
    if body.stream:
        return Stream(reply.events(body.stream_options.include_usage), "text/event-stream")
    return await while_connected(request.receive, reply.whole())
