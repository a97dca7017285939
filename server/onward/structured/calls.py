"""Finds the calls in generated text, whether in the answer or at the end of its reasoning."""

from onward.structured.chat_format import OutputSpec
from onward.structured.formats import TOOL_FORMATS
from onward.structured.parts import CallCollector
from onward.structured.scanner import SPACES, Scanner, Sink, Waits, discard


def checks_early_calls(form: OutputSpec) -> bool:
    """Whether a grammar lets calls end the reasoning. If not, the model must close it first."""
    return bool(TOOL_FORMATS[form.tool_format].body_opener) and not form.must_call


class CallReader:
    def __init__(self, form: OutputSpec, scanner: Scanner, calls: CallCollector) -> None:
        self.in_call = False
        """Whether the text so far ends in what has opened as a call."""
        self.in_body = False
        self._scanner, self._calls = scanner, calls
        self._format = tool_format = TOOL_FORMATS[form.tool_format]
        self._functions = {f.name: f for f in form.tool_use.functions} if form.tool_use else {}
        # A grammar takes that for text, so it would not have checked the arguments.
        self._hint = "" if form.needs_grammar else tool_format.body_hint
        markers = (tool_format.opener, tool_format.body_opener, self._hint)
        self._markers = tuple(filter(None, markers))
        self._may_be_bare = tool_format.bare

    def next_call(self, prose: Sink) -> Waits[str]:
        """The text of the next call, or "" at the end. `prose` gets all that is not a call."""
        scanner, marker = self._scanner, None
        while self._may_be_bare or (marker := (yield from scanner.before(self._markers, prose))):
            if marker == self._hint and not (yield from self._is_closed_call(prose)):
                continue
            scanner.record()
            is_call = yield from self._read_call()
            self._may_be_bare = is_call and self._format.bare
            if is_call:
                return scanner.recorded()
            prose(scanner.recorded())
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
        scanner.record()
        if (yield from tool_format.read_body(scanner, self._functions, CallCollector())):
            yield from scanner.spaces(discard)
            if (yield from scanner.take(tool_format.closer)):
                scanner.unread(scanner.recorded())
                return True
        prose(scanner.recorded())
        return False


class Thoughts:
    """Reasoning, less any calls that end it. A call that more reasoning follows is a draft."""

    def __init__(self, form: OutputSpec, reasoning: Sink) -> None:
        self.draft = ""
        """The text of the last drafted calls."""
        self._reasoning, self._scanner = reasoning, Scanner()
        self.reader = CallReader(form, self._scanner, CallCollector())
        self._held: list[str] = []
        self._is_cut = False
        self._reading = self._read()

    def add(self, text: str) -> None:
        self._scanner.add(text, last=False)
        next(self._reading)

    def finish(self) -> str:
        """The text of the calls that end it."""
        self._is_cut = self.reader.in_body
        self._scanner.add("", last=True)
        next(self._reading, None)
        return "".join(self._held).rstrip(SPACES)

    def _read(self) -> Waits[None]:
        while call := (yield from self.reader.next_call(self._write)):
            if self._is_cut:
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
