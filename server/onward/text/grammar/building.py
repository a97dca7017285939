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
    """With a constraint, the answer is content unless it must call. See answers/lookahead.py."""
    use, tool_format = form.tool_use, TOOL_FORMATS[form.tool_format]
    answer = _content(lark, form.constraint) if form.constraint and not form.must_call else ""
    unopened = ""
    if use:
        calls, unopened = _calls(lark, use, tool_format)
        answer = answer or calls
    if form.thinking == "never":
        return answer
    thought = f"{lark.through(END_THINK)} {literal(AFTER_THINKING)} ({answer})"
    if unopened:  # Calls may end the reasoning too. Before them, an opener is only text.
        closing = f'("\\n"? {lark.marker(END_THINK)} {literal(AFTER_THINKING)}?)?'
        thought = f"{thought} | {unopened} {closing}"
        if (opener := form.marker_ids.get(tool_format.opener)) is not None:
            thought = f"({ANY_TEXT} <[{opener}]>)* ({thought})"
    return thought if form.thinking == "begun" else f"{lark.marker(THINK)} ({thought}) | {answer}"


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


def _calls(lark: Lark, use: ToolUse, form: ToolFormat) -> tuple[str, str]:
    """The answer, and text and then calls that begin with no opener, if the format has those."""
    bodies = [form.body_rule(lark, enforced_function(f, use.required)) for f in use.functions]
    body, padding = lark.rule(" | ".join(bodies)), literal(form.padding)
    opener, closer = lark.marker(form.opener) + "?" * form.bare, lark.marker(form.closer)
    call = lark.rule(f"{padding} {literal(form.body_opener)} {body} {padding} {closer}")
    more = f"({literal(form.separator)} {opener} {call})*" if use.parallel else ""
    unopened = ""
    if form.body_opener:
        unopened = lark.rule(
            f"{lark.through(form.body_opener)} {body} ({padding} {closer})? {more}"
        )
    if use.required:
        return f"{opener} {call} {more}", unopened
    text = _TEXT_BUT_NO_OBJECT if form.bare else ANY_TEXT
    opened = f"{lark.through(form.opener, text)}{'?' * form.bare} {call} {more}"
    return " | ".join(filter(None, [text, opened, unopened])), unopened
