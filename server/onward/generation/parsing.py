"""Turns the text of a choice into events, where it may hold reasoning, tool calls or sets."""

from onward.generation.events import (
    ContentEvent,
    FinishReason,
    ReasoningDelta,
    TextDelta,
    ToolCallDelta,
    ToolCallStart,
)
from onward.structured.chat_format import OutputSpec
from onward.structured.parser import OutputParser
from onward.structured.parts import Parts
from onward.structured.repeats import RepeatFilter, Sets


class EventParser:
    def __init__(self, spec: OutputSpec, sets: Sets | None) -> None:
        self._parser = OutputParser(spec) if spec.needs_parser else None
        self._repeats = RepeatFilter(sets) if sets else None

    def add(self, text: str, *, last: bool) -> list[ContentEvent]:
        """What is now certain."""
        parts = self._parser.add(text, last=last) if self._parser else Parts(content=text)
        if self._repeats:
            parts = self._repeats.apply(parts, last=last)
        events: list[ContentEvent] = [ReasoningDelta(parts.reasoning)] if parts.reasoning else []
        if parts.content:
            events.append(TextDelta(parts.content))
        for call in parts.calls:
            if call.id is not None and call.name is not None:
                events.append(ToolCallStart(call.index, call.id, call.name))
            if call.arguments:
                events.append(ToolCallDelta(call.index, call.arguments))
        return events

    def finish_reason(self, reason: FinishReason) -> FinishReason:
        """Given why the tokens ended. A call or a value that was left open counts as truncated."""
        parser, repeats = self._parser, self._repeats
        if (parser and parser.is_truncated) or (repeats and repeats.is_truncated):
            return "length"
        return "tool_calls" if parser and parser.called and reason == "stop" else reason
