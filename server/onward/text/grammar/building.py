"""The grammar of a whole answer: reasoning, then content or calls."""

from dataclasses import replace
from typing import Any

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from onward.errors import RequestError
from onward.text.answer.form import (
    AFTER_THINKING,
    END_THINK,
    THINK,
    AnswerForm,
    Constraint,
    ToolUse,
)
from onward.text.answer.formats import TOOL_FORMATS
from onward.text.answer.tool_format import Function, ToolFormat
from onward.text.grammar.lark import ANY_TEXT, Lark, literal
from onward.text.grammar.schemas import ANNOTATIONS, closed, has_finite_value, subschemas

_TEXT_BUT_NO_OBJECT = r"/[ \t\r\n]*([^ \t\r\n{](?s:.*))?/"
_VALUE_LIMITS = {"pattern", "multipleOf", "minLength", "maxLength"}
_VALUE_LIMITS |= {"minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"}


def answer_rule(lark: Lark, form: AnswerForm) -> str:
    use, tool_format = form.tool_use, TOOL_FORMATS[form.tool_format]
    content = None
    if form.constraint and not form.must_call:
        content = _content(lark, form.constraint)
    answer = _content_or_calls(lark, content, use, tool_format) if use else content
    thoughts = f"{lark.through(END_THINK)} {literal(AFTER_THINKING)}"
    first = {"never": "", "may": f"({lark.marker(THINK)} {thoughts})?", "begun": thoughts}
    return f"{first[form.thinking]} ({answer})"


def _content(lark: Lark, constraint: Constraint) -> str:
    value, param = constraint.value, constraint.param
    match constraint.kind:
        case "json":
            return lark.json(_endable(value, param, param), param)
        case "regex":  # To Rust, \d is also a digit of any other script.
            source = f"start: /{regex_to_lark(value, 'd') or '(?:)'}/"
        case "choice":
            choices = " | ".join(literal(choice) or '""' for choice in value)
            source = f"start: CHOICE\nCHOICE: {choices}"
        case "grammar":
            try:
                source = any_to_lark(value)
            except Exception as error:  # The converter raises nothing narrower.
                raise RequestError(f"{param}: neither Lark nor GBNF: {error}", param) from error
    return lark.grammar(source, param)


def _content_or_calls(lark: Lark, content: str | None, use: ToolUse, form: ToolFormat) -> str:
    bodies = [form.body_rule(lark, _as_enforced(f, use.required)) for f in use.functions]
    padding, opener = literal(form.padding), lark.marker(form.opener) + "?" * form.bare
    call = lark.rule(f"{padding} ({' | '.join(bodies)}) {padding} {lark.marker(form.closer)}")
    more = f"({literal(form.separator)} {opener} {call})*" if use.parallel else ""
    calls = lark.rule(f"{call} {more}")
    if use.required:
        return f"{opener} {calls}"
    if content:
        return f"{content} | {opener} {calls}"
    text = _TEXT_BUT_NO_OBJECT if form.bare else ANY_TEXT
    return f"{text} | {lark.through(form.opener, text)}{'?' * form.bare} {calls}"


def _as_enforced(function: Function, required: bool) -> Function:
    """A schema that is not strict is enforced only where the model is made to call."""
    if not (function.strict or required):
        return replace(function, parameters={"type": "object", "additionalProperties": True})
    schema = {"type": "object"} | function.parameters
    if {keyword for keyword in schema if schema[keyword]} <= {"type", *ANNOTATIONS}:
        schema.setdefault("additionalProperties", False)  # It takes no arguments.
    schema = _endable(schema, f"function {function.name}", "tools")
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


def _endable(schema: dict[str, Any], title: str, param: str) -> dict[str, Any]:
    if not has_finite_value(schema, schema):
        raise RequestError(f"{title}: a value would have to contain itself without end", param)
    return closed(schema)
