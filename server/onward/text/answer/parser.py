"""Sorts generated text into reasoning, content and calls, as it arrives."""

from onward.text.answer.form import AFTER_THINKING, END_THINK, THINK, AnswerForm, ToolUse
from onward.text.answer.formats import TOOL_FORMATS
from onward.text.answer.parts import Calls, Parts, Prose
from onward.text.answer.scanner import Scanner, Waits, discard
from onward.text.answer.tool_format import Function


class AnswerParser:
    def __init__(self, form: AnswerForm) -> None:
        self.in_call = False
        """Whether the text so far ends in what has opened as a call."""
        self.is_cut = False
        """Whether the whole text ended in the middle of a call, or before one that it owed."""
        self._in_body, self._must_call = False, form.must_call
        self._format = TOOL_FORMATS[form.tool_format]
        self._scanner = Scanner()
        self._reasoning, self._content, self._calls = Prose(), Prose(), Calls()
        self._reader = self._read(form)

    @property
    def called(self) -> bool:
        return self._calls.count > 0

    def add(self, text: str, *, last: bool = False) -> Parts:
        """What is now certain. The parts join to the same answer however the text is split."""
        self._advance(text, last=False)
        if last:
            self.is_cut = self._in_body if self.called else self._must_call
            self._advance("", last=True)
        return Parts(self._reasoning.collect(), self._content.collect(), self._calls.collect())

    def _advance(self, text: str, last: bool) -> None:
        self._scanner.add(text, last)
        next(self._reader, None)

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
        self.in_call = bool(opener)
        while (yield from self._read_body(functions, seen)):
            seen = []
            yield from scanner.spaces(discard)
            yield from scanner.take(self._format.closer or self._format.separator.strip())
            if not self._format.bare:
                break
        self.in_call = False
        self._content.write("".join(seen))

    def _read_body(self, functions: dict[str, Function], seen: list[str]) -> Waits[bool]:
        yield from self._scanner.spaces(seen.append)
        self.in_call = self._in_body = True
        is_call = yield from self._format.read_body(self._scanner, functions, self._calls, seen)
        self._in_body = False
        return is_call
