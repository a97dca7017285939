"""From a completion or chat request to a reply that has yet to be generated."""

from onward.answers.answer import Answer
from onward.bodies.embeds import read_embeds
from onward.bodies.formats import ChatFormat, TextFormat
from onward.bodies.planning import make_plan
from onward.bodies.reply import Reply
from onward.bodies.requests import ChatRequest, CompletionRequest
from onward.errors import RequestError
from onward.offload import offload
from onward.served_model import ServedModel
from onward.text.answer.form import AnswerForm
from onward_protocol.sampling import NO_LOGPROBS

DEFAULT_COMPLETION_TOKENS = 16
MAX_ECHOED = 1_000_000


async def text_reply(model: ServedModel, body: CompletionRequest, tenant: str = "") -> Reply:
    model.engine.check_room(tenant)  # Before the cost of tokenizing.
    embeds = body.prompt_embeds
    prompts = await offload(sum(map(len, embeds)), lambda: [read_embeds(model, e) for e in embeds])
    prompts += await model.encode(body.prompt, add_special_tokens=body.add_special_tokens)
    num_logprobs = NO_LOGPROBS if body.logprobs is None else body.logprobs
    if body.echo or body.return_token_ids:
        per_token = 1 + (body.logprobs or 0) * body.echo
        echoed = sum(len(prompt.token_ids) for prompt in prompts) * body.n * per_token
        if echoed > MAX_ECHOED:
            param = "echo" if body.echo else "return_token_ids"
            message = (
                f"{param} would return {echoed} entries for prompts; the limit is {MAX_ECHOED}"
            )
            raise RequestError(message, param)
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
        form=AnswerForm(body.constraint()),
    )
    return Reply(body, Answer(model, plan), lambda g: TextFormat(g, body.return_token_ids))


async def chat_reply(model: ServedModel, body: ChatRequest, tenant: str = "") -> Reply:
    model.engine.check_room(tenant)
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
    prompt = await model.encode_chat(body.chat(), model.engine.cache_scope(body.caller(tenant)))
    form = model.dialect.answer_form(prompt.text or "", body.constraint(), body.tool_use())
    if body.reasoning_effort and form.thinking != "never":
        message = "reasoning_effort cannot stop this model from thinking; see chat_template_kwargs"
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
    answer = Answer(model, plan)
    return Reply(body, answer, lambda g: ChatFormat(g, body.return_token_ids, form), extras)
