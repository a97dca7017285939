"""The schemas that a grammar holds an answer to."""

from dataclasses import replace
from typing import Any

from llguidance import LLMatcher

from onward.errors import RequestError
from onward.text.answer.tool_format import Function
from onward.text.grammar.schemas import ANNOTATIONS, closed, has_finite_value, subschemas

_VALUE_LIMITS = {"pattern", "multipleOf", "minLength", "maxLength"}
_VALUE_LIMITS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def enforced_function(function: Function, required: bool) -> Function:
    """A schema that is not strict is enforced only where the model is made to call."""
    if not (function.strict or required):
        return replace(function, parameters={"type": "object", "additionalProperties": True})
    schema = {"type": "object"} | function.parameters
    if {keyword for keyword in schema if schema[keyword]} <= {"type", *ANNOTATIONS}:
        schema.setdefault("additionalProperties", False)  # It takes no arguments.
    schema = enforced_schema(schema, f"function {function.name}", "tools")
    if not function.strict:
        for part in subschemas(schema):
            _drop_unenforceable(part)
    return replace(function, parameters=schema)


def _drop_unenforceable(schema: dict[str, Any]) -> None:
    """llguidance passes over keywords that it lacks, but not over values that it cannot take."""
    kept = {"type": schema["type"]} if "type" in schema else {}
    for keyword in sorted(schema.keys() & _VALUE_LIMITS):
        trial = kept | {keyword: schema[keyword]}
        fault = LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(trial))
        if fault and not fault.startswith("Unsatisfiable"):
            del schema[keyword]
        else:
            kept = trial


def enforced_schema(schema: dict[str, Any], title: str, param: str) -> dict[str, Any]:
    if not has_finite_value(schema, schema):
        raise RequestError(f"{title}: a value would have to contain itself without end", param)
    return closed(schema)
