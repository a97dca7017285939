"""The grammar of a whole answer: reasoning, then content or calls."""

from llguidance import regex_to_lark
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
from onward.text.answer.tool_format import ToolFormat
from onward.text.grammar.enforcing import enforced_function, enforced_schema
from onward.text.grammar.lark import ANY_TEXT, Lark, literal

_TEXT_BUT_NO_OBJECT = r"/[ \t\r\n]*([^ \t\r\n{](?s:.*))?/"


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
            return lark.json(enforced_schema(value, param, param), param)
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
    bodies = [form.body_rule(lark, enforced_function(f, use.required)) for f in use.functions]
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
