"""The grammar of a whole answer: reasoning, then content or calls."""

from llguidance import regex_to_lark
from llguidance.gbnf_to_lark import any_to_lark

from onward.errors import RequestError
from onward.structured.calls import checks_early_calls
from onward.structured.chat_format import (
    AFTER_THINKING,
    END_THINK,
    THINK,
    Constraint,
    OutputSpec,
    ToolUse,
)
from onward.structured.formats import TOOL_FORMATS
from onward.structured.grammar.enforcing import enforced_function, enforced_schema
from onward.structured.grammar.lark import ANY_TEXT, Lark, literal
from onward.structured.tool_format import ToolFormat

_TEXT_BUT_NO_OBJECT = r"/[ \t\r\n]*([^ \t\r\n{](?s:.*))?/"
_REASONING = rf"/[ \t\r\n]*{THINK}(?s:.*)/"


def answer_rule(lark: Lark, form: OutputSpec) -> str:
    """With a constraint, the answer is content unless it must call. See answers/lookahead.py."""
    answer = _content(lark, form.constraint) if form.constraint and not form.must_call else ""
    calls = (
        _CallRules(lark, form.tool_use, TOOL_FORMATS[form.tool_format]) if form.tool_use else None
    )
    if calls and not answer:
        answer = calls.alone() if form.must_call else calls.after_text(form.thinking == "may")
    if form.thinking == "never":
        return answer
    thought = f"{lark.through(END_THINK)} {literal(AFTER_THINKING)} ({answer})"
    if calls and checks_early_calls(form):
        closing = f'("\\n"? {lark.marker(END_THINK)} {literal(AFTER_THINKING)}?)?'
        thought += f" | ({calls.after_reasoning(form.marker_ids)}) {closing}"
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


class _CallRules:
    """The rules for calls, by what comes before them."""

    def __init__(self, lark: Lark, use: ToolUse, form: ToolFormat) -> None:
        self._lark, self._form = lark, form
        bodies = [
            form.body_rule(lark, function, enforced_function(function, use.required).parameters)
            for function in use.functions
        ]
        body, padding = lark.rule(" | ".join(bodies)), literal(form.padding)
        closer, self._opener = lark.marker(form.closer), lark.marker(form.opener) + "?" * form.bare
        call = lark.rule(f"{padding} {literal(form.body_opener)} {body} {padding} {closer}")
        more = f"({literal(form.separator)} {self._opener} {call})*" if use.parallel else ""
        self._opened = f"{call} {more}"
        self._unopened = f"{body} ({padding} {closer})? {more}"

    def alone(self) -> str:
        return f"{self._opener} {self._opened}"

    def after_text(self, may_think: bool) -> str:
        """Or the text alone. It cannot begin as what the parser would take for reasoning."""
        form, through = self._form, self._lark.through
        text = _TEXT_BUT_NO_OBJECT if form.bare else ANY_TEXT
        if may_think:
            text = self._lark.terminal(f"{text} & ~{_REASONING}")
        rule = f"{text} | {through(form.opener, text)}{'?' * form.bare} {self._opened}"
        return f"{rule} | {self._with_no_opener(text)}" if form.body_opener else rule

    def after_reasoning(self, marker_ids: dict[str, int]) -> str:
        """Reasoning may spell out the opener, and go on."""
        rule, opener = self._with_no_opener(ANY_TEXT), marker_ids.get(self._form.opener)
        return rule if opener is None else f"{rule} | {ANY_TEXT} <[{opener}]> {self._opened}"

    def _with_no_opener(self, text: str) -> str:
        return f"{self._lark.through(self._form.body_opener, text)} {self._unopened}"
