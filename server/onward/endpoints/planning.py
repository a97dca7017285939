"""From a request's fields to a plan, with every check that needs the model."""

import secrets
from dataclasses import replace
from typing import TypeVar

import numpy as np

from onward.endpoints.requests import REST_OF_CONTEXT, ChatRequest, GenerationRequest
from onward.errors import ContextError, RequestError
from onward.generation.beams import BeamSearch
from onward.generation.generation import Generation, Plan, TextOptions
from onward.generation.served_model import ServedModel
from onward.inputs.prompt import Prompt
from onward.offload import offload
from onward.structured.chat_format import OutputSpec
from onward.structured.repeats import Sets
from onward_protocol.arrays import I32
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.sampling import MAX_LOGPROBS, NO_LOGPROBS, SamplerSettings

MAX_CHOICES = 1024
MAX_BEAMS = 16
MAX_BEAM_MEDIA_BYTES = 1 << 30
"""Each beam sends its prompt's media again for every token."""
_NEUTRAL_IN_BEAM_SEARCH: dict[str, list[object]] = {
    "temperature": [None, 0, 1],
    "top_k": [None, 0, -1],
    "top_p": [None, 1],
    "min_p": [None, 0],
    "presence_penalty": [0],
    "frequency_penalty": [0],
    "repetition_penalty": [None, 1],
    "repeat_penalty": [None, 1],
    "logit_bias": [{}],
    "allowed_token_ids": [None],
    "prompt_logprobs": [None],
    "stop": [[]],
}

Value = TypeVar("Value")


async def make_plan(
    model: ServedModel,
    body: GenerationRequest,
    prompts: list[Prompt],
    tenant: str,
    *,
    default_tokens: int,
    num_logprobs: int,
    echo: bool = False,
    form: OutputSpec,
) -> Plan:
    if (choices := len(prompts) * body.n) > MAX_CHOICES:
        raise RequestError(f"the request has {choices} choices; the limit is {MAX_CHOICES}", "n")
    defaults, stop_tokens = model.tokenizer.defaults, _stop_tokens(model, body)
    beams = _beams(body, stop_tokens, max(prompt.media_bytes for prompt in prompts))
    biased = [int(token) for token in body.logit_bias]
    model.check_token_ids(biased, "logit_bias")
    allowed = body.allowed_token_ids or []
    allowed_tokens = await offload(len(allowed), lambda: _allowed_tokens(model, allowed))
    repetition = _first(body.repetition_penalty, body.repeat_penalty, defaults.repetition_penalty)
    is_penalized = body.presence_penalty or body.frequency_penalty or repetition != 1
    grammar, sets = await _grammar(model, body, form, tenant) if form.needs_grammar else (b"", None)
    if sets and echo:
        raise RequestError("echo is not supported with uniqueItems or minProperties", "echo")
    rules = None
    if is_penalized or biased or allowed or grammar or (body.min_tokens and stop_tokens):
        rules = LogitsProcessors(
            prompt_length=0,
            presence_penalty=body.presence_penalty,
            frequency_penalty=body.frequency_penalty,
            repetition_penalty=repetition,
            bias_tokens=np.array(biased, np.int32),
            biases=np.array(list(body.logit_bias.values()), np.float32),
            min_tokens=body.min_tokens,
            stop_tokens=np.array(stop_tokens, np.int32),
            allowed_tokens=allowed_tokens,
            grammar=np.frombuffer(grammar, np.uint8) if grammar else None,
        )
    text = TextOptions(
        [] if form.must_call else body.stop,
        body.min_tokens,
        body.include_stop_str_in_output,
        body.skip_special_tokens,
        echo,
        frozenset(form.marker_ids.values()),
        form if form.tool_use else None,
        num_logprobs,
        _first(body.prompt_logprobs, NO_LOGPROBS),
        sets,
    )

    def generation(prompt: Prompt) -> Generation:
        sampling = SamplerSettings(
            max_tokens=_fit(model, body, prompt, default_tokens),
            seed=_first(body.seed, secrets.randbits(63)),
            temperature=_first(body.temperature, defaults.temperature),
            top_k=max(_first(body.top_k, defaults.top_k), 0),
            top_p=_first(body.top_p, defaults.top_p),
            min_p=_first(body.min_p, defaults.min_p),
            num_logprobs=max(num_logprobs, text.num_prompt_logprobs),
            stop_token_ids=stop_tokens,
        )
        length, is_text = len(prompt.token_ids), all(m.embeddings is None for m in prompt.media)
        own_rules = rules and replace(rules, prompt_length=length, prompt_is_text=is_text)
        return Generation(prompt, sampling, own_rules, text)

    generations = list(map(generation, prompts))
    has_tokens = generations[0].sampling.max_tokens
    return Plan(generations, body.n, body.caller(tenant), beams if has_tokens else None)


def _first(*values: Value | None) -> Value:
    return next(value for value in values if value is not None)


async def _grammar(
    model: ServedModel, body: GenerationRequest, form: OutputSpec, tenant: str
) -> tuple[bytes, Sets]:
    for name in ("use_beam_search", "ignore_eos", "min_tokens"):
        if getattr(body, name):
            raise RequestError(f"{name} is not supported when a grammar binds the answer", name)
    async with body.caller(tenant).in_time():
        return await model.grammars.compile(form, tenant), await model.grammars.sets(form, tenant)


def _stop_tokens(model: ServedModel, body: GenerationRequest) -> tuple[int, ...]:
    model.check_token_ids(body.stop_token_ids, "stop_token_ids")
    own = () if body.ignore_eos else model.tokenizer.stop_token_ids
    vocabulary = range(model.engine.limits().vocab_size)
    return tuple(sorted({token for token in (*own, *body.stop_token_ids) if token in vocabulary}))


def _allowed_tokens(model: ServedModel, token_ids: list[int]) -> I32 | None:
    model.check_token_ids(token_ids, "allowed_token_ids")
    return np.unique(np.array(token_ids, np.int32)) if token_ids else None


def _fit(model: ServedModel, body: GenerationRequest, prompt: Prompt, default: int) -> int:
    """How many tokens to generate: as many of those asked for as the context has room for."""
    context, used = model.engine.limits().max_model_len, len(prompt.token_ids)
    wanted = _first(body.token_limit, max(default, body.min_tokens, 1))
    if wanted == REST_OF_CONTEXT:
        wanted = max(context, body.min_tokens)
    if body.min_tokens > wanted:
        raise RequestError("min_tokens is more than max_tokens", "min_tokens")
    if wanted and used == context:
        param = "messages" if isinstance(body, ChatRequest) else "prompt"
        raise ContextError(context, f"the prompt has {used}, which leaves no room to answer", param)
    if used + body.min_tokens > context:
        excess = f"the request needs {used} for the prompt and {body.min_tokens!s:.20} to answer"
        raise ContextError(context, excess, "min_tokens")
    return min(wanted, context - used)


def _beams(body: GenerationRequest, stop_tokens: tuple[int, ...], media: int) -> BeamSearch | None:
    if not body.use_beam_search:
        if body.length_penalty != 1:
            raise RequestError("length_penalty needs use_beam_search", "length_penalty")
        if body.best_of not in (None, 1, body.n):
            raise RequestError("best_of must equal n, except in a beam search", "best_of")
        return None
    for name, neutral in _NEUTRAL_IN_BEAM_SEARCH.items():
        if getattr(body, name) not in neutral:
            raise RequestError(f"{name} is not supported in a beam search", name)
    width, param = (body.best_of, "best_of") if body.best_of else (body.n, "n")
    if width < body.n:
        raise RequestError("best_of is less than n", "best_of")
    if width > (widest := min(MAX_BEAMS, MAX_LOGPROBS - len(stop_tokens))):
        limit = f"with {len(stop_tokens)} stop tokens the limit is {max(widest, 0)}"
        raise RequestError(f"the search has {width} beams; {limit}", param)
    if width * media > MAX_BEAM_MEDIA_BYTES:
        limit = f"with {media >> 20} MiB of media the limit is {MAX_BEAM_MEDIA_BYTES // media}"
        raise RequestError(f"the search has {width} beams; {limit}", param)
    return BeamSearch(width, body.length_penalty, body.min_tokens)
