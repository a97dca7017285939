"""The request bodies. A field that is not here is refused by name, never ignored."""

import json
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator
from pydantic_core import from_json

from onward.errors import RequestError
from onward_protocol.forward import MAX_LOGPROBS

MAX_PROMPTS = 1024
MAX_MESSAGES = 10_000
MAX_STOPS = 64
MAX_STOP_CHARACTERS = 1024

Item = TypeVar("Item")
Items = Annotated[list[Item], Field(fail_fast=True)]
"""A list of a million wrong items gets one error."""
NumLogprobs = Annotated[int, Field(ge=0, le=MAX_LOGPROBS)]
Stop = Annotated[str, Field(min_length=1, max_length=MAX_STOP_CHARACTERS)]


class Schema(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    harmless: ClassVar[frozenset[str]] = frozenset()
    """Fields that cannot affect the answer."""
    neutral: ClassVar[dict[str, list[Any]]] = {}
    """Fields that we cannot honour, with the values that ask for nothing."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        known = cls.model_fields
        given = {name: value for name, value in fields.items() if value is not None}
        for name, value in given.items():
            allowed = cls.neutral.get(name, [])
            if name not in known and name not in cls.harmless and value not in allowed:
                unless = f", except as {json.dumps(allowed[0])}" if allowed else ""
                raise RequestError(f"{name:.100} is not supported{unless}", name[:100])
        return given


class ModelRequest(Schema):
    harmless = frozenset({"user", "metadata", "safety_identifier", "prompt_cache_key"})

    model: str | None = None


class StreamOptions(Schema):
    neutral: ClassVar = {"continuous_usage_stats": [False], "include_obfuscation": [False]}

    include_usage: bool = False


class GenerationRequest(ModelRequest):
    neutral: ClassVar = {
        "n": [1],
        "best_of": [1],
        "presence_penalty": [0],
        "frequency_penalty": [0],
        "repetition_penalty": [1],
        "logit_bias": [{}],
        "min_tokens": [0],
        "suffix": [""],
        "response_format": [{"type": "text"}],
        "tools": [[]],
        "tool_choice": ["none", "auto"],
        "parallel_tool_calls": [True, False],
        "functions": [[]],
        "function_call": ["none", "auto"],
        "modalities": [["text"]],
        "service_tier": ["auto", "default"],
        "store": [False],
    }

    max_tokens: int | None = Field(None, ge=0)
    temperature: float = Field(1.0, ge=0, le=2)
    top_k: int = Field(0, ge=-1, lt=2**31)
    top_p: float = Field(1.0, ge=0, le=1)
    min_p: float = Field(0.0, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**63)
    stop: Items[Stop] = Field([], max_length=MAX_STOPS)
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @field_validator("stop", mode="before")
    @classmethod
    def _list_stops(cls, stop: Any) -> Any:
        if stop == "":
            return []
        return [stop] if isinstance(stop, str) else stop


class CompletionRequest(GenerationRequest):
    prompt: Items[str | Items[int]] = Field(min_length=1, max_length=MAX_PROMPTS)
    echo: bool = False
    logprobs: NumLogprobs | None = None

    @field_validator("prompt", mode="before")
    @classmethod
    def _list_prompts(cls, prompt: Any) -> Any:
        is_token_ids = isinstance(prompt, list) and prompt and isinstance(prompt[0], int)
        return [prompt] if isinstance(prompt, str) or is_token_ids else prompt


class TextPart(Schema):
    type: Literal["text"]
    text: str


class Function(Schema):
    name: str
    arguments: Any

    @field_validator("arguments")
    @classmethod
    def _parse_arguments(cls, arguments: Any) -> Any:
        """Clients send JSON text where templates expect an object."""
        with suppress(TypeError, ValueError):
            return from_json(arguments)
        return arguments


class ToolCall(Schema):
    harmless = frozenset({"index"})

    id: str = ""
    type: Literal["function"] = "function"
    function: Function


class Message(Schema):
    harmless = frozenset({"annotations"})

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[TextPart] | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = []
    tool_call_id: str | None = None

    @field_validator("content", mode="before")
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise RequestError("content must be a string or a list of text parts", "messages")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _require_content(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise RequestError(f"a {self.role} message needs content", "messages")
        return self

    def for_template(self) -> dict[str, Any]:
        extras = self.model_dump(exclude={"role", "content"}, exclude_none=True)
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": "\n".join(part.text for part in self.content or []),
            **{name: value for name, value in extras.items() if value},
        }


class ChatRequest(GenerationRequest):
    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    max_completion_tokens: int | None = Field(None, ge=0)
    logprobs: bool = False
    top_logprobs: NumLogprobs = 0


class LogitsRequest(ModelRequest):
    prompt: str | Items[int]
    all_positions: bool = False
    encoding_format: Literal["float", "base64"] = "float"
