"""The fields that offer the model functions to call."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, field_validator, model_validator

from onward.endpoints.constraints import check_size
from onward.endpoints.schema import Items, Json, Schema
from onward.endpoints.unsupported_fields import SCHEMA_KEYWORDS, never, renamed, unless
from onward.errors import RequestError
from onward.structured.chat_format import ToolUse
from onward.structured.tool_format import ToolSpec

MAX_TOOLS = 512
_CHOICE_TYPES = ("function", "allowed_tools")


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


class _Choice(Schema):
    @model_validator(mode="before")
    @classmethod
    def _nest(cls, fields: Any) -> Any:
        """OpenAI's guides also show the Responses API's form, which has one level less."""
        is_flat = isinstance(fields, dict) and fields.keys().isdisjoint(_CHOICE_TYPES)
        if is_flat and (kind := fields.get("type")) in _CHOICE_TYPES:
            return {"type": kind, kind: {key: fields[key] for key in fields.keys() - {"type"}}}
        return fields


class NamedChoice(_Choice):
    type: Literal["function"]
    function: FunctionName


class AllowedTools(Schema):
    mode: Literal["auto", "required"] = "auto"
    tools: Items[NamedChoice] = Field(max_length=MAX_TOOLS)


class AllowedChoice(_Choice):
    type: Literal["allowed_tools"]
    allowed_tools: AllowedTools


ObjectChoice = Annotated[NamedChoice | AllowedChoice, Field(discriminator="type")]


class ToolRequest(Schema):
    unsupported = renamed("tool_choice", "allowed_tools")

    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | ObjectChoice = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools", mode="before")
    @classmethod
    def _limit_tools(cls, tools: Any) -> Any:
        check_size(tools, "tools")
        return tools

    def tools_for_template(self) -> list[Json]:
        """A model is not told of those that it may not call, or it would try."""
        tools = self.tools if isinstance(self.tool_choice, NamedChoice) else self._callable()
        return [tool.model_dump(exclude_unset=True) for tool in tools]

    def tool_use(self) -> ToolUse | None:
        choice, offered = self.tool_choice, [tool.function for tool in self._callable()]
        functions = [ToolSpec(f.name, f.parameters, f.strict) for f in offered]
        if isinstance(choice, NamedChoice):
            return ToolUse(functions, required=True, parallel=False)
        mode = choice.allowed_tools.mode if isinstance(choice, AllowedChoice) else choice
        if mode == "required" and not functions:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        return ToolUse(functions, mode == "required", self.parallel_tool_calls) if offered else None

    def _callable(self) -> list[Tool]:
        choice, names = self.tool_choice, {tool.function.name for tool in self.tools}
        if len(names) < len(self.tools):
            raise RequestError("two tools have the same name", "tools")
        if isinstance(choice, str):
            return [] if choice == "none" else self.tools
        named = choice.allowed_tools.tools if isinstance(choice, AllowedChoice) else [choice]
        allowed = {entry.function.name for entry in named}
        if missing := min(allowed - names, default=None):
            raise RequestError(f"tool_choice names {missing}, which is not in tools", "tool_choice")
        return [tool for tool in self.tools if tool.function.name in allowed]
