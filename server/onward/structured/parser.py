"""Sorts generated text into reasoning, content and calls, as it arrives."""

from onward.structured.chat_format import AFTER_THINKING, END_THINK, THINK, OutputSpec
from onward.structured.formats import TOOL_FORMATS
from onward.structured.parts import CallCollector, Parts, Prose
from onward.structured.scanner import SPACES, Scanner, Sink, Waits, discard


class OutputParser:
    def __init__(self, spec: OutputSpec) -> None:
        self.is_thinking = False
        """Whether the text so far ends in reasoning."""
        self.is_truncated = False
        """Whether the whole text ended in the middle of a call, or before one that it owed."""
        self._spec, self._scanner = spec, Scanner()
        self._reasoning, self._content, self._calls = Prose(), Prose(), CallCollector()
        self._call_reader = _CallReader(spec, self._scanner, self._calls)
        self._thoughts = None
        if spec.tool_use and (spec.checks_early_calls or not spec.needs_grammar):
            self._thoughts = _ReasoningReader(spec, self._reasoning.write)
        self._reader = self._read()

    @property
    def called(self) -> bool:
        return self._calls.count > 0

    @property
    def in_call(self) -> bool:
        """Whether the text so far ends in what has opened as a call."""
        return self._call_reader.in_call or bool(self._thoughts and self._thoughts.reader.in_call)

    def add(self, text: str, *, last: bool = False) -> Parts:
        """What is now certain. The parts join to the same message however the text is split."""
        self._advance(text, last=False)
        if last:
            is_in_call = self.called and self._call_reader.in_body
            self._advance("", last=True)
            self.is_truncated = is_in_call or (self._spec.must_call and not self.called)
        return Parts(self._reasoning.collect(), self._content.collect(), self._calls.collect())

    def _advance(self, text: str, last: bool) -> None:
        self._scanner.add(text, last)
        next(self._reader, None)

    def _read(self) -> Waits[None]:
        thinking, is_closed = self._spec.thinking, False
        if thinking == "begun" or (thinking == "may" and (yield from self._thinks())):
            is_closed = yield from self._read_reasoning()
        yield from self._read_message()
        if self._thoughts and is_closed and self._content.is_blank and not self.called:
            self._scanner.unread(self._thoughts.draft)  # It is all the message that there is.
            yield from self._read_message()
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
        """Whether it was closed. Calls that end it are left for the message."""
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

    def _read_message(self) -> Waits[None]:
        if (yield from self._may_call()):
            while (yield from self._call_reader.next_call(self._content.write)):
                pass
        yield from self._scanner.rest(self._content.write)

    def _may_call(self) -> Waits[bool]:
        """Under a constraint, a message that begins as content is content to its end."""
        spec, tool_format = self._spec, TOOL_FORMATS[self._spec.tool_format]
        if not (spec.tool_use and spec.constraint) or tool_format.bare:
            return spec.tool_use is not None
        opener = yield from self._scanner.take(tool_format.opener, tool_format.body_opener)
        self._scanner.unread(opener)
        return bool(opener)


class _CallReader:
    def __init__(self, spec: OutputSpec, scanner: Scanner, calls: CallCollector) -> None:
        self.in_call = False
        """Whether the text so far ends in what has opened as a call."""
        self.in_body = False
        self._scanner, self._calls = scanner, calls
        self._format = tool_format = TOOL_FORMATS[spec.tool_format]
        self._functions = {f.name: f for f in spec.tool_use.functions} if spec.tool_use else {}
        # A grammar takes that for text, so it would not have checked the arguments.
        self._hint = "" if spec.needs_grammar else tool_format.body_hint
        markers = (tool_format.opener, tool_format.body_opener, self._hint)
        self._markers = tuple(filter(None, markers))
        self._may_be_bare = tool_format.bare

    def next_call(self, prose: Sink) -> Waits[str]:
        """The text of the next call, or "" at the end. `prose` gets all that is not a call."""
        scanner, marker = self._scanner, None
        while self._may_be_bare or (marker := (yield from scanner.before(self._markers, prose))):
            if marker == self._hint and not (yield from self._is_closed_call(prose)):
                continue
            scanner.start_capture()
            is_call = yield from self._read_call()
            self._may_be_bare = is_call and self._format.bare
            if is_call:
                return scanner.end_capture()
            prose(scanner.end_capture())
        return ""

    def _read_call(self) -> Waits[bool]:
        scanner, tool_format = self._scanner, self._format
        self.in_call = bool((yield from scanner.take(tool_format.opener)))
        yield from scanner.spaces(discard)
        self.in_call = self.in_body = True
        is_call = yield from tool_format.read_body(scanner, self._functions, self._calls)
        self.in_body = False
        if is_call:
            yield from scanner.spaces(discard)
            yield from scanner.take(tool_format.closer or tool_format.separator.strip())
        self.in_call = False
        return is_call

    def _is_closed_call(self, prose: Sink) -> Waits[bool]:
        """Whether a body and a closer come next. If not, what was read is prose."""
        scanner, tool_format = self._scanner, self._format
        scanner.start_capture()
        if (yield from tool_format.read_body(scanner, self._functions, CallCollector())):
            yield from scanner.spaces(discard)
            if (yield from scanner.take(tool_format.closer)):
                scanner.unread(scanner.end_capture())
                return True
        prose(scanner.end_capture())
        return False


class _ReasoningReader:
    """Reasoning, less any calls that end it. A call that more reasoning follows is a draft."""

    def __init__(self, spec: OutputSpec, reasoning: Sink) -> None:
        self.draft = ""
        """The text of the last drafted calls."""
        self._reasoning, self._scanner = reasoning, Scanner()
        self.reader = _CallReader(spec, self._scanner, CallCollector())
        self._held: list[str] = []
        self._is_truncated = False
        self._reading = self._read()

    def add(self, text: str) -> None:
        self._scanner.add(text, last=False)
        next(self._reading)

    def finish(self) -> str:
        """The text of the calls that end it."""
        self._is_truncated = self.reader.in_body
        self._scanner.add("", last=True)
        next(self._reading, None)
        return "".join(self._held).rstrip(SPACES)

    def _read(self) -> Waits[None]:
        while call := (yield from self.reader.next_call(self._write)):
            if self._is_truncated:
                self._write(call)
            else:
                self._held.append(call)

    def _write(self, text: str) -> None:
        if self._held and not text.strip(SPACES):
            self._held.append(text)
            return
        if self._held:
            self._reasoning(draft := "".join(self._held))
            self.draft, self._held = draft.rstrip(SPACES), []
        self._reasoning(text)
