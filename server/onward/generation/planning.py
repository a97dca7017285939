"""From a prompt and parameters to a `Generation`, with every check that needs the model."""

import secrets
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeVar

import numpy as np

from onward.engine.request import Caller
from onward.errors import ContextError, RequestError
from onward.generation.beams import BeamSearch
from onward.generation.generation import Choice, Generation, OutputOptions
from onward.generation.lookahead import LookaheadChoice, compile_lookahead
from onward.generation.served_model import Chat, ServedModel
from onward.inputs.prompt import Prompt
from onward.offload import offload
from onward.structured.chat_format import Constraint, OutputSpec, ToolUse
from onward_protocol.arrays import I32
from onward_protocol.guidance import LogitsProcessors
from onward_protocol.sampling import MAX_LOGPROBS, NO_LOGPROBS, SamplerSettings

REST_OF_CONTEXT = -1
"""As `max_tokens`."""
MAX_CHOICES = 1024
MAX_ECHOED = 1_000_000
MAX_BEAMS = 16
MAX_BEAM_MEDIA_BYTES = 1 << 30
"""Each beam sends its prompt's media again for every token."""

Value = TypeVar("Value")


@dataclass(slots=True, kw_only=True)
class GenerationParams:
    """What any API can ask of a generation, under vLLM's names. None takes the model's default.

    Each value must be within its own range: that is for the API's schema to check.
    """

    max_tokens: int | None = None
    min_tokens: int = 0
    n: int = 1

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    allowed_token_ids: Sequence[int] = ()
    constraint: Constraint | None = None

    use_beam_search: bool = False
    best_of: int | None = None
    length_penalty: float = 1.0

    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    echo: bool = False
    logprobs: int | None = None
    """How many alternatives to give with each token's logprob. None asks for no logprobs."""
    prompt_logprobs: int | None = None


async def plan_chat(
    model: ServedModel,
    chat: Chat,
    params: GenerationParams,
    caller: Caller,
    *,
    tool_use: ToolUse | None = None,
    keep_last: int | None = None,
) -> Generation:
    """For the next assistant message. A prompt with more tokens than `keep_last` is truncated."""
    started = time.monotonic()
    prompt = await model.encode_chat(chat, model.engine.cache_scope(caller), keep_last=keep_last)
    spec = model.chat_format.output_spec(prompt.text or "", params.constraint, tool_use)
    if chat.reasoning_effort == "none" and spec.thinking == "begun":
        message = "reasoning_effort is none, but the chat template makes this model think"
        raise RequestError(message, "reasoning_effort")
    default_tokens = model.tokenizer.defaults.max_new_tokens or model.engine.limits().max_model_len
    caller = _charge(caller, started)
    return await _plan(model, [prompt], "messages", params, caller, spec, default_tokens)


async def plan_completion(
    model: ServedModel,
    prompts: list[Prompt],
    params: GenerationParams,
    caller: Caller,
    *,
    default_tokens: int,
) -> Generation:
    """For a continuation of each prompt, as plain text."""
    spec = OutputSpec(params.constraint)
    return await _plan(model, prompts, "prompt", params, caller, spec, default_tokens)


def limit_echo(prompts: list[Prompt], n: int, alternatives: int, param: str) -> None:
    """For a `param` that returns each prompt token with each of `n` choices."""
    echoed = sum(len(prompt.token_ids) for prompt in prompts) * n * (1 + alternatives)
    if echoed > MAX_ECHOED:
        message = f"{param} would return {echoed} entries for prompts; the limit is {MAX_ECHOED}"
        raise RequestError(message, param)


async def _plan(
    model: ServedModel,
    prompts: list[Prompt],
    prompt_param: str,
    params: GenerationParams,
    caller: Caller,
    spec: OutputSpec,
    default_tokens: int,
) -> Generation:
    started = time.monotonic()
    _check_size(prompts, params)
    stop_tokens, beams = _stop_tokens(model, params), None
    if params.use_beam_search:
        beams = _beam_search(params, stop_tokens, max(prompt.media_bytes for prompt in prompts))
    grammar, sets, lookahead = b"", None, None
    if spec.needs_grammar:
        for name in ("use_beam_search", "ignore_eos", "min_tokens"):
            if getattr(params, name):
                raise RequestError(
                    f"{name} is not supported when a grammar constrains the output", name
                )
        async with caller.in_time():
            grammar = await model.grammars.compile(spec, caller.tenant)
            sets = await model.grammars.sets(spec, caller.tenant)
            lookahead = await compile_lookahead(model.grammars, spec, grammar, caller.tenant)
    if sets and params.echo:
        raise RequestError("echo is not supported with uniqueItems or minProperties", "echo")
    processors = await _logits_processors(model, params, stop_tokens, grammar)
    options = OutputOptions(
        spec=spec,
        sets=sets,
        stops=() if spec.must_call else params.stop,
        min_tokens=params.min_tokens,
        include_stop=params.include_stop_str_in_output,
        skip_special_tokens=params.skip_special_tokens,
        echo=params.echo,
        num_logprobs=_or(params.logprobs, NO_LOGPROBS),
        num_prompt_logprobs=_or(params.prompt_logprobs, NO_LOGPROBS),
    )
    defaults, context = model.tokenizer.defaults, model.engine.limits().max_model_len
    samplings = [
        SamplerSettings(
            max_tokens=_max_tokens(params, default_tokens, context, prompt, prompt_param),
            seed=_or(params.seed, secrets.randbits(63)),
            temperature=_or(params.temperature, defaults.temperature),
            top_k=max(_or(params.top_k, defaults.top_k), 0),
            top_p=_or(params.top_p, defaults.top_p),
            min_p=_or(params.min_p, defaults.min_p),
            num_logprobs=max(options.num_logprobs, options.num_prompt_logprobs),
            stop_token_ids=stop_tokens,
        )
        for prompt in prompts
    ]
    return Generation(
        model,
        _charge(caller, started),
        prompts,
        samplings,
        params.n,
        options,
        processors,
        beams if samplings[0].max_tokens else None,
        partial(LookaheadChoice, lookahead) if lookahead else Choice,
    )


def _charge(caller: Caller, started: float) -> Caller:
    """Planning counts against the timeout."""
    if caller.timeout is None:
        return caller
    return replace(caller, spent=caller.spent + time.monotonic() - started)


def _or(value: Value | None, default: Value) -> Value:
    return default if value is None else value


def _check_size(prompts: list[Prompt], params: GenerationParams) -> None:
    if params.echo:
        limit_echo(prompts, params.n, params.logprobs or 0, "echo")
    if params.prompt_logprobs is not None:
        limit_echo(prompts, params.n, params.prompt_logprobs, "prompt_logprobs")
    if (choices := len(prompts) * params.n) > MAX_CHOICES:
        raise RequestError(f"the request has {choices} choices; the limit is {MAX_CHOICES}", "n")


def _stop_tokens(model: ServedModel, params: GenerationParams) -> tuple[int, ...]:
    model.check_token_ids(params.stop_token_ids, "stop_token_ids")
    own = () if params.ignore_eos else model.tokenizer.stop_token_ids
    vocabulary = range(model.engine.limits().vocab_size)
    return tuple(sorted({token for token in (*own, *params.stop_token_ids) if token in vocabulary}))


async def _logits_processors(
    model: ServedModel, params: GenerationParams, stop_tokens: tuple[int, ...], grammar: bytes
) -> LogitsProcessors | None:
    """For any prompt: each sequence fills in what describes its own."""
    bias, allowed = params.logit_bias, params.allowed_token_ids
    repetition = _or(params.repetition_penalty, model.tokenizer.defaults.repetition_penalty)
    is_penalized = params.presence_penalty or params.frequency_penalty or repetition != 1
    if not (is_penalized or bias or allowed or grammar or (params.min_tokens and stop_tokens)):
        return None

    def allowed_tokens() -> I32 | None:
        model.check_token_ids(allowed, "allowed_token_ids")
        return np.unique(np.array(allowed, np.int32)) if allowed else None

    model.check_token_ids(bias, "logit_bias")
    return LogitsProcessors(
        prompt_length=0,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        repetition_penalty=repetition,
        bias_tokens=np.array(list(bias), np.int32),
        biases=np.array(list(bias.values()), np.float32),
        min_tokens=params.min_tokens,
        stop_tokens=np.array(stop_tokens, np.int32),
        allowed_tokens=await offload(len(allowed), allowed_tokens),
        grammar=np.frombuffer(grammar, np.uint8) if grammar else None,
    )


def _max_tokens(
    params: GenerationParams, default: int, context: int, prompt: Prompt, prompt_param: str
) -> int:
    """As many of those asked for as the context has room for."""
    used, min_tokens = len(prompt.token_ids), params.min_tokens
    wanted = _or(params.max_tokens, max(default, min_tokens, 1))
    if wanted == REST_OF_CONTEXT:
        wanted = max(context, min_tokens)
    if min_tokens > wanted:
        raise RequestError("min_tokens is more than max_tokens", "min_tokens")
    if wanted and used == context:
        excess = f"the prompt has {used}, which leaves no room to answer"
        raise ContextError(context, excess, prompt_param)
    if used + min_tokens > context:
        excess = f"the request needs {used} for the prompt and {min_tokens!s:.20} to answer"
        raise ContextError(context, excess, "min_tokens")
    return min(wanted, context - used)


def _beam_search(params: GenerationParams, stop_tokens: tuple[int, ...], media: int) -> BeamSearch:
    if params.echo and params.logprobs is not None:
        raise RequestError("echo with logprobs is not supported in a beam search", "echo")
    width, param = (params.best_of, "best_of") if params.best_of else (params.n, "n")
    if width < params.n:
        raise RequestError("best_of is less than n", "best_of")
    if width > (widest := min(MAX_BEAMS, MAX_LOGPROBS - len(stop_tokens))):
        limit = f"with {len(stop_tokens)} stop tokens the limit is {max(widest, 0)}"
        raise RequestError(f"the search has {width} beams; {limit}", param)
    if width * media > MAX_BEAM_MEDIA_BYTES:
        limit = f"with {media >> 20} MiB of media the limit is {MAX_BEAM_MEDIA_BYTES // media}"
        raise RequestError(f"the search has {width} beams; {limit}", param)
    return BeamSearch(width, params.length_penalty, params.min_tokens)
