"""The fields that offer the model functions to call."""

from typing import Any, Literal

from pydantic import Field, field_validator

from onward.bodies.schema import Items, Json, Schema
from onward.errors import RequestError
from onward.text.answer.form import ToolUse, check_size
from onward.text.answer.tool_format import Function

MAX_TOOLS = 512


class FunctionName(Schema):
    name: str = Field(pattern=r"^[\w.:/-]+$", max_length=128)


class FunctionDefinition(FunctionName):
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
    harmless = frozenset({"cache_control"})

    type: Literal["function"]
    function: FunctionDefinition


class NamedChoice(Schema):
    type: Literal["function"]
    function: FunctionName


class ToolRequest(Schema):
    tools: Items[Tool] = Field([], max_length=MAX_TOOLS)
    tool_choice: Literal["none", "auto", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True

    @field_validator("tools", mode="before")
    @classmethod
    def _limit_tools(cls, tools: Any) -> Any:
        check_size(tools, "tools")
        return tools

    def tools_for_template(self) -> list[Json]:
        """A model that must not call is not told of them, or it would try."""
        tools = [] if self.tool_choice == "none" else self.tools
        return [tool.model_dump(exclude_unset=True) for tool in tools]

    def tool_use(self) -> ToolUse | None:
        offered, choice = [tool.function for tool in self.tools], self.tool_choice
        functions = {f.name: Function(f.name, f.parameters, f.strict) for f in offered}
        if len(functions) < len(offered):
            raise RequestError("two tools have the same name", "tools")
        if isinstance(choice, NamedChoice):
            if (name := choice.function.name) not in functions:
                raise RequestError(
                    f"tool_choice names {name}, which is not in tools", "tool_choice"
                )
            return ToolUse([functions[name]], required=True, parallel=False)
        if choice == "required" and not functions:
            raise RequestError("tool_choice is required, but there are no tools", "tool_choice")
        if choice == "none" or not functions:
            return None
        return ToolUse(list(functions.values()), choice == "required", self.parallel_tool_calls)
