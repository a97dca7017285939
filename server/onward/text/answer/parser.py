"""Sorts generated text into reasoning, content and calls, as it arrives."""

from onward.text.answer.form import AFTER_THINKING, END_THINK, THINK, AnswerForm, ToolUse
from onward.text.answer.formats import TOOL_FORMATS
from onward.text.answer.parts import Calls, Parts, Prose
from onward.text.answer.scanner import Scanner, Waits, discard
from onward.text.answer.tool_format import Function


class AnswerParser:
    def __init__(self, form: AnswerForm) -> None:
        self._format = TOOL_FORMATS[form.tool_format]
        self._scanner = Scanner()
        self._reasoning, self._content, self._calls = Prose(), Prose(), Calls()
        self._reader = self._read(form)

    @property
    def called(self) -> bool:
        return self._calls.count > 0

    def add(self, text: str, *, last: bool = False) -> Parts:
        """What is now certain. The parts join to the same answer however the text is split."""
        self._scanner.add(text, last)
        next(self._reader, None)
        return Parts(self._reasoning.collect(), self._content.collect(), self._calls.collect())

    def _read(self, form: AnswerForm) -> Waits[None]:
        if form.thinking == "begun" or (form.thinking == "may" and (yield from self._thinks())):
            yield from self._scanner.spaces(discard)
            yield from self._scanner.until((END_THINK,), self._reasoning.write)
            yield from self._scanner.take(AFTER_THINKING, "\n")
        if form.tool_use:
            yield from self._read_content_and_calls(form.tool_use)
        else:
            yield from self._scanner.rest(self._content.write)
        if not self.called:
            self._content.keep_whitespace()

    def _thinks(self) -> Waits[bool]:
        spaces: list[str] = []
        yield from self._scanner.spaces(spaces.append)
        if (yield from self._scanner.take(THINK)):
            return True
        self._content.write("".join(spaces))
        return False

    def _read_content_and_calls(self, use: ToolUse) -> Waits[None]:
        functions, opener = {f.name: f for f in use.functions}, self._format.opener
        if self._format.bare:
            yield from self._read_calls("", functions)
        while (yield from self._scanner.until((opener,), self._content.write)):
            yield from self._read_calls(opener, functions)

    def _read_calls(self, opener: str, functions: dict[str, Function]) -> Waits[None]:
        """Reads a call, and any bare ones after it. What is not a call becomes content."""
        scanner, seen = self._scanner, [opener]
        yield from scanner.spaces(seen.append)
        while (yield from self._format.read_body(scanner, functions, self._calls, seen)):
            yield from scanner.spaces(discard)
            yield from scanner.take(self._format.closer or self._format.separator.strip())
            if not self._format.bare:
                return
            seen = []
            yield from scanner.spaces(seen.append)
        self._content.write("".join(seen))
