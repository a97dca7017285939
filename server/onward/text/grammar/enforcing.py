"""The schemas that a grammar holds an answer to."""

from dataclasses import replace

from onward.errors import RequestError
from onward.text.answer.tool_format import Function
from onward.text.grammar.json_schema.branches import KEYWORDS
from onward.text.grammar.json_schema.document import Schema, SchemaError
from onward.text.grammar.json_schema.rewriting import rewritten


def enforced_function(function: Function, required: bool) -> Function:
    """A schema that is not strict is enforced only where the model is made to call."""
    if not (function.strict or required):
        return replace(function, parameters={"type": "object", "additionalProperties": True})
    schema, arguments = function.parameters, {"type": "object"}
    if "additionalProperties" not in schema and not any(map(schema.get, KEYWORDS - {"type"})):
        arguments = {"type": "object", "additionalProperties": False}  # It takes none.
    parameters = _rewritten(f"function {function.name}", "tools", schema, arguments)
    return replace(function, parameters=parameters)


def enforced_schema(schema: Schema, title: str, param: str) -> Schema:
    if "x-guidance" in schema:
        raise RequestError(f"{title}: x-guidance is not supported", param)
    return _rewritten(title, param, schema)


def _rewritten(title: str, param: str, *schemas: Schema) -> Schema:
    try:
        return rewritten(*schemas)
    except SchemaError as error:
        raise RequestError(f"{title}: {error}", param) from error
