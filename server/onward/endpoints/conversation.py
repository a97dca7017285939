"""The request fields that a chat template renders: messages, tools and reasoning."""

from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from onward.endpoints.schema import Items, Json, ModelRequest, Schema, check_size, check_structure
from onward.endpoints.unsupported_fields import (
    IMAGE_SIZES,
    PROMPT,
    SCHEMA_KEYWORDS,
    never,
    renamed,
    unless,
)
from onward.errors import RequestError
from onward.generation.served_model import Chat
from onward.inputs.chat_template import image_mark
from onward.inputs.prompt_images import ImageLink
from onward.offload import values_in
from onward.structured.chat_format import ToolUse
from onward.structured.tool_format import ToolSpec

MAX_MESSAGES = 10_000
MAX_VALUES = 200_000
"""In all the calls' arguments, or the template's variables. Writing JSON holds the GIL."""
MAX_TOOLS = 512
_CHOICE_TYPES = ("function", "allowed_tools")


class TextPart(Schema):
    harmless: ClassVar = {"cache_control", "prompt_cache_breakpoint"}
    unsupported = never("image_url")

    type: Literal["text"]
    text: str


class RefusalPart(Schema):
    type: Literal["refusal"]
    text: str = Field(alias="refusal")


class ImageUrl(Schema):
    unsupported = IMAGE_SIZES

    url: str
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(Schema):
    harmless = TextPart.harmless
    unsupported = IMAGE_SIZES | unless("", "text") | {"detail": ["auto", "high", "original"]}

    type: Literal["image_url"]
    image_url: ImageUrl

    @field_validator("image_url", mode="before", json_schema_input_type=str | ImageUrl)
    @classmethod
    def _wrap_url(cls, image: Any) -> Any:
        return {"url": image} if isinstance(image, str) else image


Part = Annotated[TextPart | RefusalPart | ImagePart, Field(discriminator="type")]


class FunctionCall(Schema):
    harmless: ClassVar = {"parsed_arguments"}

    name: str
    arguments: Any

    @field_validator("arguments")
    @classmethod
    def _parse_arguments(cls, arguments: Any) -> Any:
        """Templates expect an object. Clients send text, in which a model may have erred."""
        if isinstance(arguments, str):
            check_structure(arguments.encode(), "the text of a call's arguments")
        with suppress(TypeError, ValueError):
            arguments = from_json(arguments or "{}")
        return arguments if isinstance(arguments, dict) else {"arguments": arguments}


class ToolCall(Schema):
    harmless: ClassVar = {"index", "provider_specific_fields"}

    id: str = ""
    type: Literal["function"] = "function"
    function: FunctionCall


class Message(Schema):
    harmless: ClassVar = {
        *("annotations", "cache_control", "parsed", "provider_specific_fields"),
        "context",  # It resembles `content`.
    }
    unsupported = never("audio", "function_call") | unless([], "images", "tools")
    unsupported |= unless(False, "prefix", "partial")

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Items[Part] | None = None
    refusal: str | None = None
    name: str | None = None
    tool_calls: Items[ToolCall] = Field([])
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @field_validator("content", mode="before", json_schema_input_type=str | list[Part] | None)
    @classmethod
    def _list_parts(cls, content: Any) -> Any:
        if not isinstance(content, str | list):
            raise RequestError("content must be a string or a list of parts", "messages")
        return [{"type": "text", "text": content}] if isinstance(content, str) else content

    @model_validator(mode="after")
    def _require_content(self) -> Self:
        if self.content is None and self.role != "assistant":
            raise RequestError(f"a {self.role} message needs content", "messages")
        return self

    def for_template(self, images: list[ImageLink]) -> Json:
        """Its own images are added to `images`."""
        extras = self.model_dump(exclude={"role", "content", "refusal"}, exclude_none=True)
        reasoning = self.reasoning or self.reasoning_content  # Templates read either name.
        extras |= {"reasoning": reasoning, "reasoning_content": reasoning}
        texts, separator = [], "\n"
        for part in self.content or []:
            if isinstance(part, ImagePart):
                texts.append(image_mark(len(images)))
                images.append(ImageLink(part.image_url.url, part.image_url.detail == "low"))
                separator = ""  # As a template for images joins them.
            else:
                texts.append(part.text)
        if self.refusal:
            texts = [*filter(None, texts), self.refusal]
        return {
            "role": "system" if self.role == "developer" else self.role,
            "content": separator.join(texts),
            **{name: value for name, value in extras.items() if value},
        }


class FunctionName(Schema):
    name: str = Field(pattern=r"^[\w.:/-]+$", max_length=128)


class FunctionDefinition(FunctionName):
    unsupported = renamed("parameters", "input_schema", "schema", "arguments", "params")
    unsupported |= SCHEMA_KEYWORDS | unless(False, "defer_loading")

    description: str = ""
    parameters: Json = Field({})
    strict: bool = False

    @field_validator("parameters")
    @classmethod
    def _require_object(cls, parameters: Json) -> Json:
        if parameters.get("type", "object") != "object":
            raise ValueError("the type must be object")
        return parameters


class Tool(Schema):
    harmless: ClassVar = {"cache_control"}
    unsupported = never("parameters", "input_schema") | unless(False, "strict", "defer_loading")

    type: Literal["function"]
    function: FunctionDefinition


class _ObjectToolChoice(Schema):
    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: Any) -> Any:
        """OpenAI's guides also show the Responses API's form, which has one level less."""
        is_flat = isinstance(fields, dict) and fields.keys().isdisjoint(_CHOICE_TYPES)
        if is_flat and (kind := fields.get("type")) in _CHOICE_TYPES:
            return {"type": kind, kind: {key: fields[key] for key in fields.keys() - {"type"}}}
        return fields


class NamedToolChoice(_ObjectToolChoice):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedToolChoice] = Field(max_length=MAX_TOOLS)


class AllowedToolsChoice(_ObjectToolChoice):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ToolChoice = Annotated[NamedToolChoice | AllowedToolsChoice, Field(discriminator="type")]


class ToolRequest(Schema):
    """The fields that offer the model functions to call."""

    unsupported = renamed("tool_choice", "allowed_tools")

    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools", mode="before")
    @classmethod
    def _limit_tools(cls, tools: Any) -> Any:
        check_size(tools, "tools")
        return tools

    def tools_for_template(self) -> list[Json]:
        """A model is not told of those that it may not call, or it would try."""
        tools = self.tools if isinstance(self.tool_choice, NamedToolChoice) else self._callable()
        return [tool.model_dump(exclude_unset=True) for tool in tools]

    def tool_use(self) -> ToolUse | None:
        choice, offered = self.tool_choice, [tool.function for tool in self._callable()]
        functions = [ToolSpec(f.name, f.parameters, f.strict) for f in offered]
        if isinstance(choice, NamedToolChoice):
            return ToolUse(functions, required=True, parallel=False)
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedToolsChoice) else choice
        if mode == "required" and not functions:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        return ToolUse(functions, mode == "required", self.parallel_tool_calls) if offered else None

    def _callable(self) -> list[Tool]:
        choice, names = self.tool_choice, {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        if isinstance(choice, str):
            return [] if choice == "none" else self.tools
        named = choice.allowed_tools.tools if isinstance(choice, AllowedToolsChoice) else [choice]
        allowed = {entry.function.name for entry in named}
        if missing := min(allowed - names, default=None):
            raise RequestError(f"tool_choice names {missing}, which is not in tools", "tool_choice")
        return [tool for tool in self.tools if tool.function.name in allowed]


Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]


class Reasoning(Schema):
    """OpenRouter's."""

    unsupported = never("max_tokens") | unless(False, "exclude")

    effort: Effort | None = None
    enabled: bool | None = None


class Thinking(Schema):
    """Anthropic's and DeepSeek's."""

    unsupported = never("budget_tokens")

    type: Literal["enabled", "adaptive", "disabled"]


class ReasoningRequest(Schema):
    """The fields that turn thinking on or off: OpenAI's, and other APIs' spellings of it."""

    reasoning_effort: Effort | None = None
    reasoning: Reasoning | bool | None = None
    thinking: Thinking | bool | None = None
    think: bool | Effort | None = None
    enable_thinking: bool | None = None

    def effort(self) -> Effort | None:
        reasoning, thinking = self.reasoning, self.thinking
        asked: list[Effort | bool | None] = [
            self.reasoning_effort,
            self.think,
            self.enable_thinking,
            thinking.type != "disabled" if isinstance(thinking, Thinking) else thinking,
        ]
        if isinstance(reasoning, Reasoning):
            asked += [reasoning.effort, reasoning.enabled]
        else:
            asked.append(reasoning)
        if not (thinks := {value not in (False, "none") for value in asked if value is not None}):
            return None
        if len(thinks) > 1:
            raise RequestError("the request turns thinking both on and off", "reasoning_effort")
        level: Effort = "medium" if True in thinks else "none"
        return next((value for value in asked if isinstance(value, str)), level)


class Conversation(ModelRequest, ToolRequest, ReasoningRequest):
    """All that the chat template renders."""

    unsupported = PROMPT | unless("", "prompt") | unless(False, "raw")

    messages: Items[Message] = Field(min_length=1, max_length=MAX_MESSAGES)
    chat_template_kwargs: Json = Field({})
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @model_validator(mode="after")
    def _limit_values(self) -> Self:
        arguments = [call.function.arguments for m in self.messages for call in m.tool_calls]
        free_form = {"messages": arguments, "chat_template_kwargs": self.chat_template_kwargs}
        for param, data in free_form.items():
            if list(islice(values_in(data), MAX_VALUES, MAX_VALUES + 1)):
                raise RequestError(f"{param} has over {MAX_VALUES} keys and values of JSON", param)
        return self

    def chat(self) -> Chat:
        if self.continue_final_message and self.add_generation_prompt:
            message = "continue_final_message excludes add_generation_prompt"
            raise RequestError(message, "continue_final_message")
        images: list[ImageLink] = []
        return Chat(
            [message.for_template(images) for message in self.messages],
            tools=self.tools_for_template(),
            kwargs=self.chat_template_kwargs,
            new_turn=self.add_generation_prompt is not False and not self.continue_final_message,
            continue_turn=self.continue_final_message,
            add_special_tokens=self.add_special_tokens,
            images=images,
            reasoning_effort=self.effort(),
        )
