"""Sorts generated text into reasoning, content and calls, as it arrives."""

from onward.structured.calls import CallReader, Thoughts, checks_early_calls
from onward.structured.chat_format import AFTER_THINKING, END_THINK, THINK, OutputSpec
from onward.structured.formats import TOOL_FORMATS
from onward.structured.parts import CallCollector, Parts, Prose
from onward.structured.scanner import Scanner, Waits, discard


class OutputParser:
    def __init__(self, form: OutputSpec) -> None:
        self.is_thinking = False
        """Whether the text so far ends in reasoning."""
        self.is_cut = False
        """Whether the whole text ended in the middle of a call, or before one that it owed."""
        self._form, self._scanner = form, Scanner()
        self._reasoning, self._content, self._calls = Prose(), Prose(), CallCollector()
        self._call_reader = CallReader(form, self._scanner, self._calls)
        self._thoughts = None
        if form.tool_use and (checks_early_calls(form) or not form.needs_grammar):
            self._thoughts = Thoughts(form, self._reasoning.write)
        self._reader = self._read()

    @property
    def called(self) -> bool:
        return self._calls.count > 0

    @property
    def in_call(self) -> bool:
        """Whether the text so far ends in what has opened as a call."""
        return self._call_reader.in_call or bool(self._thoughts and self._thoughts.reader.in_call)

    def add(self, text: str, *, last: bool = False) -> Parts:
        """What is now certain. The parts join to the same answer however the text is split."""
        self._advance(text, last=False)
        if last:
            is_in_call = self.called and self._call_reader.in_body
            self._advance("", last=True)
            self.is_cut = is_in_call or (self._form.must_call and not self.called)
        return Parts(self._reasoning.collect(), self._content.collect(), self._calls.collect())

    def _advance(self, text: str, last: bool) -> None:
        self._scanner.add(text, last)
        next(self._reader, None)

    def _read(self) -> Waits[None]:
        thinking, is_closed = self._form.thinking, False
        if thinking == "begun" or (thinking == "may" and (yield from self._thinks())):
            is_closed = yield from self._read_reasoning()
        yield from self._read_answer()
        if self._thoughts and is_closed and self._content.is_blank and not self.called:
            self._scanner.unread(self._thoughts.draft)  # It is all the answer that there is.
            yield from self._read_answer()
        if not self.called:
            self._content.keep_whitespace()

    def _thinks(self) -> Waits[bool]:
        spaces: list[str] = []
        yield from self._scanner.spaces(spaces.append)
        if (yield from self._scanner.take(THINK)):
            return True
        self._content.write("".join(spaces))
        return False

    def _read_reasoning(self) -> Waits[bool]:
        """Whether it was closed. Calls that end it are left for the answer."""
        scanner, thoughts = self._scanner, self._thoughts
        self.is_thinking = True
        yield from scanner.spaces(discard)
        sink = thoughts.add if thoughts else self._reasoning.write
        is_closed = bool((yield from scanner.until((END_THINK,), sink)))
        self.is_thinking = False
        calls = thoughts.finish() if thoughts else ""
        yield from scanner.take(AFTER_THINKING, "\n")
        if calls:
            yield from scanner.take(calls)  # To write them again is not to make them twice.
            scanner.unread(calls)
        return is_closed

    def _read_answer(self) -> Waits[None]:
        if (yield from self._may_call()):
            while (yield from self._call_reader.next_call(self._content.write)):
                pass
        yield from self._scanner.rest(self._content.write)

    def _may_call(self) -> Waits[bool]:
        """Under a constraint, an answer that begins as content is content to its end."""
        form, tool_format = self._form, TOOL_FORMATS[self._form.tool_format]
        if not (form.tool_use and form.constraint) or tool_format.bare:
            return form.tool_use is not None
        opener = yield from self._scanner.take(tool_format.opener, tool_format.body_opener)
        self._scanner.unread(opener)
        return bool(opener)
