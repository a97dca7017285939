"""The request bodies: OpenAI's fields, and the extensions of vLLM and llama.cpp."""

from typing import Annotated, Any, ClassVar, Self

from pydantic import Field, field_validator, model_validator

from onward.endpoints import unsupported_fields
from onward.endpoints.constraints import ConstrainedRequest
from onward.endpoints.messages import Conversation
from onward.endpoints.schema import Items, ModelRequest, Schema, TruncatingRequest, one_or_many
from onward.errors import RequestError
from onward_protocol.sampling import MAX_LOGPROBS

MAX_PROMPTS = 1024
MAX_N = 128
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024
MAX_BIASES = 4096
REST_OF_CONTEXT = -1
"""As `n_predict`."""

NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]
TokenKey = Annotated[str, Field(pattern=r"^(0|[1-9][0-9]{0,9})$")]
Bias = Annotated[float, Field(ge=-100, le=100)]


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
    unsupported = unsupported_fields.GENERATION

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

    @property
    def token_limit(self) -> int | None:
        """`max_tokens`, under any of its names."""
        given = (self.max_completion_tokens, self.max_tokens, self.n_predict)
        return next((limit for limit in given if limit is not None), None)

    @field_validator("seed")
    @classmethod
    def _minus_one_is_absent(cls, value: int | None) -> int | None:
        return None if value == -1 else value


class CompletionRequest(GenerationRequest):
    unsupported = unsupported_fields.unless([], "context")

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


class ChatRequest(GenerationRequest, Conversation):
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0


class TokenizeTextRequest(ModelRequest):
    unsupported: ClassVar = {
        "add_special": "add_special_tokens",
        "with_pieces": "return_token_strs",
        "parse_special": [True],
        "truncate_prompt_tokens": [],
    }

    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChatRequest(Conversation):
    return_token_strs: bool = False


class DetokenizeRequest(ModelRequest):
    unsupported = unsupported_fields.unless(False, "skip_special_tokens")

    tokens: Items[int]
