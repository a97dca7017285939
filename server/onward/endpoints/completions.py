"""From a completion or chat request to a reply that has yet to be generated."""

from dataclasses import replace

from onward.endpoints.formats import ChatWriter, CompletionWriter
from onward.endpoints.planning import make_plan
from onward.endpoints.reply import Reply
from onward.endpoints.requests import ChatRequest, CompletionRequest, GenerationRequest
from onward.errors import RequestError
from onward.generation.answer import Answer
from onward.generation.lookahead import with_lookahead
from onward.generation.served_model import ServedModel
from onward.inputs.prompt import Prompt
from onward.inputs.prompt_embeds import read_embeds
from onward.offload import offload
from onward.structured.chat_format import OutputSpec
from onward_protocol.sampling import NO_LOGPROBS

DEFAULT_COMPLETION_TOKENS = 16
MAX_ECHOED = 1_000_000


async def text_reply(model: ServedModel, body: CompletionRequest, tenant: str = "") -> Reply:
    model.engine.check_room(tenant)  # Before the cost of tokenizing.
    embeds, keep = body.prompt_embeds, _most_prompt_tokens(model, body)
    size, special = sum(map(len, embeds)), body.add_special_tokens
    prompts = await offload(
        size,
        lambda: [
            read_embeds(text, model.engine.limits(), model.tokenizer, keep) for text in embeds
        ],
    )
    prompts += await model.encode(body.prompt, add_special_tokens=special, keep_last=keep)
    num_logprobs = NO_LOGPROBS if body.logprobs is None else body.logprobs
    if body.echo:
        _limit_echo(body, prompts, "echo", body.logprobs or 0)
    elif body.return_token_ids:
        _limit_echo(body, prompts, "return_token_ids", 0)
    _check_prompt_logprobs(body, prompts)
    if body.use_beam_search and body.echo and body.logprobs is not None:
        raise RequestError("echo with logprobs is not supported in a beam search", "echo")
    plan = await make_plan(
        model,
        body,
        prompts,
        tenant,
        default_tokens=DEFAULT_COMPLETION_TOKENS,
        num_logprobs=num_logprobs,
        echo=body.echo,
        form=OutputSpec(body.constraint()),
    )
    return Reply(body, Answer(model, plan), lambda g: CompletionWriter(g, body.return_token_ids))


async def chat_reply(model: ServedModel, body: ChatRequest, tenant: str = "") -> Reply:
    model.engine.check_room(tenant)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    scope, keep = model.engine.cache_scope(body.caller(tenant)), _most_prompt_tokens(model, body)
    prompt = await model.encode_chat(body.chat(), scope, keep_last=keep)
    _check_prompt_logprobs(body, [prompt])
    form = model.chat_format.output_spec(prompt.text or "", body.constraint(), body.tool_use())
    if body.effort() == "none" and form.thinking == "begun":
        message = "reasoning_effort is none, but the chat template makes this model think"
        raise RequestError(message, "reasoning_effort")
    default_tokens = model.tokenizer.defaults.max_new_tokens or model.engine.limits().max_model_len
    plan = await make_plan(
        model,
        body,
        [prompt],
        tenant,
        default_tokens=default_tokens,
        num_logprobs=body.top_logprobs if body.logprobs else NO_LOGPROBS,
        form=form,
    )
    extras = {"prompt_token_ids": prompt.token_ids} if body.return_token_ids else {}
    if form.needs_grammar:
        async with plan.caller.in_time():
            plan = await with_lookahead(model, plan, form, tenant)
    answer = Answer(model, replace(plan, caller=body.caller(tenant)))
    return Reply(body, answer, lambda g: ChatWriter(g, body.return_token_ids, form), extras)


def _most_prompt_tokens(model: ServedModel, body: GenerationRequest) -> int | None:
    """As in vLLM, -1 leaves room for one token of the answer."""
    return body.most_prompt_tokens(model.engine.limits().max_model_len, int(body.token_limit != 0))


def _check_prompt_logprobs(body: GenerationRequest, prompts: list[Prompt]) -> None:
    if body.prompt_logprobs is None:
        return
    if body.stream:
        raise RequestError("prompt_logprobs is not supported in a stream", "prompt_logprobs")
    _limit_echo(body, prompts, "prompt_logprobs", body.prompt_logprobs)


def _limit_echo(body: GenerationRequest, prompts: list[Prompt], param: str, others: int) -> None:
    """`param` returns each prompt token for each choice, with this many others."""
    echoed = sum(len(prompt.token_ids) for prompt in prompts) * body.n * (1 + others)
    if echoed > MAX_ECHOED:
        message = f"{param} would return {echoed} entries for prompts; the limit is {MAX_ECHOED}"
        raise RequestError(message, param)
