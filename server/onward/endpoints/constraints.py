"""The fields that constrain an answer's content: OpenAI's, vLLM's and llama.cpp's."""

import json
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, ValidationInfo, field_validator
from pydantic_core import from_json

from onward.endpoints.schema import Items, Json, Schema
from onward.endpoints.unsupported_fields import SCHEMA_KEYWORDS, never, renamed, unless
from onward.errors import RequestError
from onward.structured.chat_format import Constraint

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 64

_ANY_OBJECT = {"type": "object"}


def _parse_text(schema: Any) -> Any:
    if isinstance(schema, str):
        check_size(schema := from_json(schema), "schema")
    return schema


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
                message = f"an answer can have one constraint, but {first.param} and"
                raise RequestError(f"{message} {second.param} give two", second.param)
            case [only]:
                return only
        return None


def check_size(value: Any, param: str) -> None:
    """Raises RequestError if this JSON value is past a limit, without going through all of it."""
    level, size = [value], 0
    for _ in range(MAX_NESTING + 1):
        containers = [entry for entry in level if isinstance(entry, dict | list)]
        size += sum(map(len, containers))
        if not containers or size > MAX_CHARACTERS // 2:
            break
        level = [e for c in containers for e in (c.values() if isinstance(c, dict) else c)]
    else:
        raise RequestError(f"{param} is nested more than {MAX_NESTING} levels deep", param)
    if containers or len(json.dumps(value, ensure_ascii=False)) > MAX_CHARACTERS:
        raise RequestError(f"{param} is longer than {MAX_CHARACTERS} characters as JSON", param)
