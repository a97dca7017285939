"""The grammar of a whole output (reasoning, then content or calls), and the schemas in it."""

from dataclasses import replace

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from onward.errors import RequestError
from onward.structured.chat_format import (
    AFTER_THINKING,
    END_THINK,
    THINK,
    Constraint,
    OutputSpec,
    ToolUse,
)
from onward.structured.formats import TOOL_FORMATS
from onward.structured.json_schema.branches import KEYWORDS
from onward.structured.json_schema.document import Schema, SchemaError
from onward.structured.json_schema.pruning import subschemas
from onward.structured.json_schema.rewriting import rewritten
from onward.structured.lark import ANY_TEXT, Lark, literal
from onward.structured.repeats import CONTENT, Sets
from onward.structured.tool_format import ToolFormat, ToolSpec

_TEXT_BUT_NO_OBJECT = r"/[ \t\r\n]*([^ \t\r\n{](?s:.*))?/"
_REASONING = rf"/[ \t\r\n]*{THINK}(?s:.*)/"


def output_rule(lark: Lark, spec: OutputSpec) -> str:
    """With a constraint, the message is content unless it must call. See `generation.lookahead`."""
    message = _content(lark, spec.constraint) if spec.constraint and not spec.must_call else ""
    calls = spec.tool_use and _CallRules(lark, spec.tool_use, TOOL_FORMATS[spec.tool_format])
    if calls and not message:
        message = calls.alone() if spec.must_call else calls.after_text(spec.thinking == "may")
    if spec.thinking == "never":
        return message
    thought = f"{lark.through(END_THINK)} {literal(AFTER_THINKING)} ({message})"
    if calls and spec.checks_early_calls:
        closing = f'("\\n"? {lark.marker(END_THINK)} {literal(AFTER_THINKING)}?)?'
        thought += f" | ({calls.after_reasoning(spec.marker_ids)}) {closing}"
    return thought if spec.thinking == "begun" else f"{lark.marker(THINK)} ({thought}) | {message}"


def _content(lark: Lark, constraint: Constraint) -> str:
    value, param = constraint.value, constraint.param
    match constraint.kind:
        case "json":
            return lark.json(_enforced_schema(value, param, param), param)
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


class _CallRules:
    """The rules for calls, by what comes before them."""

    def __init__(self, lark: Lark, use: ToolUse, tool_format: ToolFormat) -> None:
        self._lark, self._tool_format = lark, tool_format
        bodies = [
            tool_format.body_rule(
                lark, function, enforced_function(function, use.required).parameters
            )
            for function in use.functions
        ]
        body, padding = lark.rule(" | ".join(bodies)), literal(tool_format.padding)
        self._opener = lark.marker(tool_format.opener) + "?" * tool_format.bare
        closer = lark.marker(tool_format.closer)
        call = lark.rule(f"{padding} {literal(tool_format.body_opener)} {body} {padding} {closer}")
        more = f"({literal(tool_format.separator)} {self._opener} {call})*" if use.parallel else ""
        self._opened = f"{call} {more}"
        self._unopened = f"{body} ({padding} {closer})? {more}"

    def alone(self) -> str:
        return f"{self._opener} {self._opened}"

    def after_text(self, may_think: bool) -> str:
        """Or the text alone. It cannot begin as what the parser would take for reasoning."""
        tool_format, through = self._tool_format, self._lark.through
        text = _TEXT_BUT_NO_OBJECT if tool_format.bare else ANY_TEXT
        if may_think:
            text = self._lark.terminal(f"{text} & ~{_REASONING}")
        opening = through(tool_format.opener, text) + "?" * tool_format.bare
        rule = f"{text} | {opening} {self._opened}"
        return f"{rule} | {self._with_no_opener(text)}" if tool_format.body_opener else rule

    def after_reasoning(self, marker_ids: dict[str, int]) -> str:
        """Reasoning may spell out the opener, and go on."""
        rule, opener = self._with_no_opener(ANY_TEXT), marker_ids.get(self._tool_format.opener)
        return rule if opener is None else f"{rule} | {ANY_TEXT} <[{opener}]> {self._opened}"

    def _with_no_opener(self, text: str) -> str:
        return f"{self._lark.through(self._tool_format.body_opener, text)} {self._unopened}"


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


def _enforced_schema(schema: Schema, title: str, param: str) -> Schema:
    if "x-guidance" in schema:
        raise RequestError(f"{title}: x-guidance is not supported", param)
    return _rewritten(title, param, schema)


def sets_in(spec: OutputSpec) -> Sets:
    """The schemas that bind the output, if a repeat could break them."""
    schemas: Sets = {}
    if (constraint := spec.constraint) and constraint.kind == "json" and not spec.must_call:
        schemas[CONTENT] = _enforced_schema(constraint.value, constraint.param, constraint.param)
    for function in spec.tool_use.functions if spec.tool_use else ():
        schemas[function.name] = enforced_function(function, spec.must_call).parameters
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
