"""What OpenAI's chat and text completions share: most of their fields, and a reply of choices.

The fields include the extensions of vLLM and llama.cpp.
"""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from functools import partial
from itertools import chain
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_core import from_json, to_json

from onward.endpoints.base import DONE, EVENTS, json_chunks
from onward.endpoints.schema import JSON, Items, Json, Schema, TruncatingRequest, check_size
from onward.endpoints.unsupported_fields import GENERATION, SCHEMA_KEYWORDS, never, renamed, unless
from onward.engine.budget import Reservation
from onward.errors import RequestError
from onward.generation.events import ChoiceUpdate
from onward.generation.generation import Generation
from onward.generation.logprobs import ScoredToken
from onward.generation.planning import REST_OF_CONTEXT, GenerationParams
from onward.generation.served_model import ServedModel
from onward.structured.chat_format import Constraint
from onward_protocol.sampling import MAX_LOGPROBS, NO_LOGPROBS

MAX_N = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BIASES = 4096
_ANY_OBJECT = {"type": "object"}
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


def _parse_text(schema: Any) -> Any:
    if isinstance(schema, str):
        check_size(schema := from_json(schema), "schema")
    return schema


NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
TokenKey = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,9})$")]
Bias = Annotated[float, Field(ge=-100, le=100)]
Choices = Annotated[Items[str], Field(min_length=1)]
JsonOrText = Annotated[Json, BeforeValidator(_parse_text, json_schema_input_type=Json | str)]


class JsonSchema(Schema):
    harmless: ClassVar = {"name", "description", "strict"}
    unsupported = renamed("schema", "json_schema", "parameters", "value", "schema_definition")
    unsupported |= SCHEMA_KEYWORDS | unless("object", "type")

    definition: Json = Field(default=_ANY_OBJECT, alias="schema")


class ResponseFormat(Schema):
    unsupported = renamed("json_schema", "schema", "value", "response_schema") | SCHEMA_KEYWORDS
    unsupported |= never("regex", "pattern", "grammar")

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def json_definition(self) -> Json | None:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format must have json_schema exactly when that is its type"
            raise RequestError(message, "response_format")
        return None if self.type == "text" else (self.json_schema or JsonSchema()).definition


class StructuredOutputs(Schema):
    unsupported = renamed("json", "json_schema", "schema") | SCHEMA_KEYWORDS
    unsupported |= unless(False, "disable_any_whitespace", "disable_additional_properties")
    unsupported |= never("whitespace_pattern", "structural_tag", "ebnf", "type")

    definition: JsonOrText | None = Field(default=None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None


class ConstrainedRequest(Schema):
    """The fields that constrain the content, of which a request may give one."""

    response_format: ResponseFormat = ResponseFormat(type="text")
    structured_outputs: StructuredOutputs = Field(default_factory=StructuredOutputs)
    guided_json: JsonOrText | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: Json | None = None
    grammar: str = ""

    @field_validator(
        *("response_format", "structured_outputs", "json_schema", "grammar"),
        *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
        mode="before",
    )
    @classmethod
    def _limit_constraint(cls, value: Any, info: ValidationInfo) -> Any:
        check_size(value, str(info.field_name))
        return value

    def constraint(self) -> Constraint | None:
        outputs = self.structured_outputs
        offered = [
            Constraint("json", self.response_format.json_definition(), "response_format"),
            Constraint("json", outputs.definition, "structured_outputs"),
            Constraint("json", _ANY_OBJECT if outputs.json_object else None, "structured_outputs"),
            Constraint("regex", outputs.regex, "structured_outputs"),
            Constraint("choice", outputs.choice, "structured_outputs"),
            Constraint("grammar", outputs.grammar, "structured_outputs"),
            Constraint("json", self.guided_json, "guided_json"),
            Constraint("regex", self.guided_regex, "guided_regex"),
            Constraint("choice", self.guided_choice, "guided_choice"),
            Constraint("grammar", self.guided_grammar, "guided_grammar"),
            Constraint("json", self.json_schema, "json_schema"),
            Constraint("grammar", self.grammar or None, "grammar"),
        ]
        match [constraint for constraint in offered if constraint.value is not None]:
            case [first, second, *_]:
                message = f"a request can have one constraint, but {first.param} and"
                raise RequestError(f"{message} {second.param} give two", second.param)
            case [only]:
                return only
        return None


class StreamOptions(Schema):
    harmless: ClassVar = {"include_obfuscation"}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class GenerationRequest(TruncatingRequest, ConstrainedRequest):
    """A sampling field that is None takes the model's default."""

    harmless: ClassVar = {
        *("prediction", "prompt_cache_options", "prompt_cache_retention", "service_tier"),
        *("cache_prompt", "id_slot", "store", "request_id", "speed"),
        *("spaces_between_special_tokens", "timings_per_token", "parallel_tool_calls"),
    }
    unsupported = GENERATION

    max_tokens: int | None = Field(None, ge=0)
    max_completion_tokens: int | None = Field(None, ge=0)
    n_predict: int | None = Field(None, ge=REST_OF_CONTEXT)
    min_tokens: int = Field(0, ge=0)
    n: int = Field(1, ge=1, le=MAX_N)
    best_of: int | None = Field(None, ge=1, le=MAX_N)
    use_beam_search: bool = False
    length_penalty: float = Field(1.0, ge=-10, le=10)

    temperature: float | None = Field(None, ge=0, le=2)
    top_k: int | None = Field(None, ge=-1, lt=2**31)
    top_p: float | None = Field(None, ge=0, le=1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    presence_penalty: float = Field(0.0, ge=-2, le=2)
    frequency_penalty: float = Field(0.0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    repeat_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: dict[TokenKey, Bias] = Field({}, json_schema_extra={"additionalProperties": False})
    allowed_token_ids: Items[int] | None = Field(None, min_length=1)

    stop: Items[Stop] = Field([], max_length=MAX_STOPS)
    stop_token_ids: Items[int] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True

    prompt_logprobs: NumLogprobs | None = None
    return_token_ids: bool = False
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)

    @field_validator("stop", mode="before", json_schema_input_type=str | list[Stop])
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        if stop == "":
            return []
        return [stop] if isinstance(stop, str) else stop

    @field_validator("logit_bias", mode="before")
    @classmethod
    def _count_biases(cls, biases: Any) -> Any:
        """Before pydantic would report on each of a million entries."""
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            message = f"logit_bias has {len(biases)} entries; the limit is {MAX_BIASES}"
            raise RequestError(message, "logit_bias")
        return biases

    @field_validator("seed")
    @classmethod
    def _minus_one_is_absent(cls, value: int | None) -> int | None:
        return None if value == -1 else value

    @property
    def token_limit(self) -> int | None:
        """`max_tokens`, under any of its names."""
        given = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        return next((limit for limit in given if limit is not None), None)

    def keep_last(self, model: ServedModel) -> int | None:
        """The tokens to truncate a prompt to. As in vLLM, -1 leaves room to generate one."""
        context = model.engine.limits().max_model_len
        return self.max_prompt_tokens(context, int(self.token_limit != 0))

    def params(self, logprobs: int | None, *, echo: bool = False) -> GenerationParams:
        """Raises RequestError if fields contradict each other."""
        self._check_combination()
        repetition = self.repetition_penalty or self.repeat_penalty
        return GenerationParams(
            max_tokens=self.token_limit,
            min_tokens=self.min_tokens,
            n=self.n,
            temperature=self.temperature,
            top_k=self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            seed=self.seed,
            presence_penalty=self.presence_penalty,
            frequency_penalty=self.frequency_penalty,
            repetition_penalty=repetition,
            logit_bias={int(token): bias for token, bias in self.logit_bias.items()},
            allowed_token_ids=self.allowed_token_ids or (),
            constraint=self.constraint(),
            use_beam_search=self.use_beam_search,
            best_of=self.best_of,
            length_penalty=self.length_penalty,
            stop=self.stop,
            stop_token_ids=self.stop_token_ids,
            ignore_eos=self.ignore_eos,
            include_stop_str_in_output=self.include_stop_str_in_output,
            skip_special_tokens=self.skip_special_tokens,
            echo=echo,
            logprobs=logprobs,
            prompt_logprobs=self.prompt_logprobs,
        )

    def _check_combination(self) -> None:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs is not supported in a stream", "prompt_logprobs")
        if self.use_beam_search:
            for name, neutral in _NEUTRAL_IN_BEAM_SEARCH.items():
                if getattr(self, name) not in neutral:
                    raise RequestError(f"{name} is not supported in a beam search", name)
        elif self.length_penalty != 1:
            raise RequestError("length_penalty needs use_beam_search", "length_penalty")
        elif self.best_of not in (None, 1, self.n):
            raise RequestError("best_of must equal n, except in a beam search", "best_of")


class ChoicesReply(ABC):
    """Writes a generation's updates, as one object or as a server-sent chunk for each."""

    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: GenerationRequest, generation: Generation) -> None:
        self.generation, self.usage = generation, generation.usage
        self.media_type = EVENTS if body.stream else JSON
        self._stream_options = body.stream_options if body.stream else None
        self._with_token_ids = body.return_token_ids
        self._with_logprobs = generation.options.num_logprobs != NO_LOGPROBS
        self._id, self._created = f"{self.id_prefix}-{uuid.uuid4().hex}", int(time.time())

    def chunks(self, reservation: Reservation) -> AsyncGenerator[bytes]:
        if options := self._stream_options:
            return self._events(options, reservation)
        return json_chunks(partial(self._whole, reservation))

    @abstractmethod
    def _content(self, update: ChoiceUpdate) -> Json:
        """The fields of a choice that differ between the APIs."""

    @abstractmethod
    def _logprobs(self, tokens: Collection[ScoredToken]) -> Json: ...

    def _extras(self, first: ChoiceUpdate | None) -> Json:
        """Further fields of a whole reply, given its first choice, or of a stream's first chunk."""
        return {}

    def _openers(self) -> list[Json]:
        """The choices of chunks that come before all others."""
        return []

    async def _whole(self, reservation: Reservation) -> Json:
        updates = await self.generation.whole(reservation)
        first = next(updates)
        return (
            self._header(self.whole_object)
            | self._extras(first)
            | {
                "choices": map(self._choice, chain([first], updates)),
                "usage": self._usage(),
            }
        )

    async def _events(
        self, options: StreamOptions, reservation: Reservation
    ) -> AsyncGenerator[bytes]:
        """All that are ready, joined. The first may be empty, as a generation's first batch is."""
        head, later_head = self._head(self._extras(None)), self._head({})
        tail = b'],"usage":null}' if options.include_usage else b"]}"
        openers, is_first = [(opener, 0) for opener in self._openers()], True

        def write(updates: list[ChoiceUpdate]) -> bytes:
            nonlocal head, tail, openers
            chunks, choices = [], []
            for update in updates:
                if update.content or update.finish or update.logprobs or self._with_token_ids:
                    choices.append((self._choice(update), update.completion_tokens))
            if choices and openers:  # No sooner, or they would pass for the first token.
                choices, openers = openers + choices, []
            for choice, generated in choices:
                if options.continuous_usage_stats:
                    prompt = self.generation.prompts[choice["index"] // self.generation.n]
                    tail = _usage_tail(_token_counts(len(prompt.token_ids), generated))
                chunks.append(b"%b%b%b\n\n" % (head, to_json(choice), tail))
                head = later_head
            updates.clear()  # Or they would last for as long as the client does not read.
            return b"".join(chunks)

        async with aclosing(self.generation.stream(reservation)) as batches:
            async for updates in batches:
                if (chunks := write(updates)) or is_first:
                    is_first = False
                    yield chunks
        usage = b"%b%b\n\n" % (head, _usage_tail(self._usage()))
        yield usage + DONE if options.include_usage else DONE

    def _choice(self, update: ChoiceUpdate) -> Json:
        choice = {
            "index": update.choice,
            **self._content(update),
            "logprobs": self._logprobs(update.logprobs) if self._with_logprobs else None,
            "finish_reason": update.finish and update.finish.reason,
        }
        if self._with_token_ids:
            choice["token_ids"] = update.token_ids
        return choice

    def _header(self, kind: str) -> Json:
        model = self.generation.model.name
        return {"id": self._id, "object": kind, "created": self._created, "model": model}

    def _head(self, extras: Json) -> bytes:
        """A chunk up to its choice, written once however many follow."""
        fields: Json = self._header(self.chunk_object) | extras | {"choices": []}
        return b"data: " + to_json(fields).removesuffix(b"]}")

    def _usage(self) -> Json:
        usage = self.usage
        details = {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
        return _token_counts(usage.prompt_tokens, usage.completion_tokens) | details


def describe_prompt_logprobs(update: ChoiceUpdate) -> Json:
    logprobs = update.finish and update.finish.prompt_logprobs
    return {"prompt_logprobs": iter(logprobs)} if logprobs else {}


def token_label(token: bytes) -> str:
    """Parts of characters are spelled as bytes, so that different tokens keep different labels."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def _token_counts(prompt: int, completion: int) -> Json:
    total = prompt + completion
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}


def _usage_tail(usage: Json) -> bytes:
    return b'],"usage":%b}' % to_json(usage)
