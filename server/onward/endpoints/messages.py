"""A conversation, and how the chat template is to render it."""

from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator
from pydantic_core import from_json

from onward.endpoints.reasoning import ReasoningRequest
from onward.endpoints.schema import Items, Json, ModelRequest, Schema, check_structure
from onward.endpoints.tools import ToolRequest
from onward.endpoints.unsupported_fields import IMAGE_SIZES, PROMPT, never, unless
from onward.errors import RequestError
from onward.generation.served_model import Chat
from onward.inputs.chat_template import image_mark
from onward.inputs.prompt_images import ImageLink
from onward.offload import values_in

MAX_MESSAGES = 10_000
MAX_VALUES = 200_000
"""In all the calls' arguments, or the template's variables. Writing JSON holds the GIL."""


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


class Function(Schema):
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
    function: Function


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


class Conversation(ModelRequest, ToolRequest, ReasoningRequest):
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
