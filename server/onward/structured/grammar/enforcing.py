"""The schemas that a grammar holds an answer to."""

from dataclasses import replace

from onward.errors import RequestError
from onward.structured.chat_format import OutputSpec
from onward.structured.grammar.json_schema.branches import KEYWORDS
from onward.structured.grammar.json_schema.document import Schema, SchemaError
from onward.structured.grammar.json_schema.pruning import subschemas
from onward.structured.grammar.json_schema.rewriting import rewritten
from onward.structured.repeats import CONTENT, Sets
from onward.structured.tool_format import ToolSpec


def enforced_function(function: ToolSpec, required: bool) -> ToolSpec:
    """A schema that is not strict is enforced only where the model is made to call."""
    if not (function.strict or required):
        return replace(function, parameters={"type": "object", "additionalProperties": True})
    schema = function.parameters
    arguments: Schema = {"type": "object"}
    if "additionalProperties" not in schema and not any(map(schema.get, KEYWORDS - {"type"})):
        arguments["additionalProperties"] = False  # It takes none.
    title = f"function {function.name}"
    parameters = _rewritten(title, "tools", schema, arguments, strict=function.strict)
    return replace(function, parameters=parameters)


def enforced_schema(schema: Schema, title: str, param: str) -> Schema:
    if "x-guidance" in schema:
        raise RequestError(f"{title}: x-guidance is not supported", param)
    return _rewritten(title, param, schema)


def sets_in(form: OutputSpec) -> Sets:
    """The schemas that bind the answer, if a repeat could break them."""
    schemas: Sets = {}
    if (constraint := form.constraint) and constraint.kind == "json" and not form.must_call:
        schemas[CONTENT] = enforced_schema(constraint.value, constraint.param, constraint.param)
    for function in form.tool_use.functions if form.tool_use else ():
        schemas[function.name] = enforced_function(function, form.must_call).parameters
    return {
        name: schema for name, schema in schemas.items() if any(map(_counts, subschemas(schema)))
    }


def _counts(schema: Schema) -> bool:
    return "uniqueItems" in schema or schema.get("minProperties", 0) > 1


def _rewritten(title: str, param: str, *schemas: Schema, strict: bool = True) -> Schema:
    try:
        return rewritten(*schemas, strict=strict)
    except SchemaError as error:
        raise RequestError(f"{title}: {error}", param) from error
