"""How a model is told of tools, calls them and thinks, as its chat template shows.

What the template cannot render is written into the messages as plain text.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from typing import TYPE_CHECKING, Any, Literal

from onward.errors import RequestError
from onward.structured.formats import TOOL_FORMATS
from onward.structured.tool_format import ToolSpec

if TYPE_CHECKING:  # The grammar checker's process needs only `OutputSpec`.
    from onward.inputs.chat_template import ChatTemplate

THINK, END_THINK, AFTER_THINKING = "<think>", "</think>", "\n\n"

Thinking = Literal["never", "may", "begun"]
Message = dict[str, Any]

_INSTRUCTIONS = """You can call these functions:

{functions}

To call one, write:
{example}"""

_RESULT, _END_RESULT = "<tool_response>", "</tool_response>"
_QUESTION = {"role": "user", "content": "Hi"}
_TOOL = {
    "name": "probe_tool",
    "description": "",
    "parameters": {"type": "object", "properties": {}},
}
_CALL: dict[str, Any] = {"name": "probe_call", "arguments": {"key": "value"}}


@dataclass(frozen=True)
class Constraint:
    """What the content must match."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str
    """The field of the request that it came from."""


@dataclass(frozen=True)
class ToolUse:
    functions: list[ToolSpec]
    """Those that may be called."""
    required: bool
    parallel: bool


@dataclass(frozen=True)
class OutputSpec:
    """What one request's output may be: all that its parser and its grammar depend on."""

    constraint: Constraint | None = None
    tool_use: ToolUse | None = None
    tool_format: str = "hermes"
    thinking: Thinking = "never"
    marker_ids: dict[str, int] = field(default_factory=dict)
    """For the markers that have a token of their own."""

    @property
    def must_call(self) -> bool:
        return self.tool_use is not None and self.tool_use.required

    @property
    def needs_grammar(self) -> bool:
        if not (use := self.tool_use):
            return self.constraint is not None
        strict = any(function.strict for function in use.functions)
        return bool(self.constraint or use.required or strict or not use.parallel)

    @property
    def needs_parser(self) -> bool:
        return self.tool_use is not None or self.thinking != "never"

    @property
    def checks_early_calls(self) -> bool:
        """Whether a grammar lets calls end the reasoning. If not, the model must close it first."""
        return bool(TOOL_FORMATS[self.tool_format].body_opener) and not self.must_call


class ChatFormat:
    def __init__(self, template: "ChatTemplate", tool_format: str | None) -> None:
        self._template = template
        call = {"id": "123456789", "type": "function", "function": _CALL}
        calling: Message = {"role": "assistant", "content": "", "tool_calls": [call]}
        called = self._probe(_QUESTION, calling)
        written = (n for n, f in TOOL_FORMATS.items() if _squeeze(f.write(**_CALL)) in called)
        known = tool_format or next(written, None)
        self.tool_format = known or "hermes"
        self._format = TOOL_FORMATS[self.tool_format]
        self._renders_tools = bool(known) and "probe_tool" in self._probe(_QUESTION)
        self._renders_calls = bool(known) and "probe_call" in called
        self._tags_results = _RESULT in template.source
        result = {"role": "tool", "content": "", "tool_call_id": call["id"]}
        self._takes_user_after_result = self._shows([_QUESTION, calling, result, _QUESTION], True)
        system = {"role": "system", "content": "probe_system"}
        self._renders_system = "probe_system" in self._probe(system, _QUESTION)
        self._thinks = THINK in template.source or END_THINK in template.source

    def adapt(
        self, messages: list[Message], tools: list[Message] | None
    ) -> tuple[list[Message], list[Message] | None]:
        """The messages and tools to give the template, so that the model sees them all."""
        messages = _order_results(messages)
        as_text = not self._renders_calls or (
            not self._takes_user_after_result
            and ("tool", "user") in pairwise(m["role"] for m in messages if m["role"] != "system")
        )
        if as_text or self._tags_results:
            messages = [_escape_tags(m) if m["role"] == "tool" else m for m in messages]
        if as_text:
            messages = self._spell_out_calls(messages)
        elif self._format.one_call_per_message:
            messages = [part for message in messages for part in _split_calls(message)]
        if tools and not self._renders_tools:
            messages, tools = self._spell_out_tools(messages, tools), None
        return self._arrange(messages, bool(tools)), tools

    def output_spec(
        self, prompt: str, constraint: Constraint | None, tool_use: ToolUse | None
    ) -> OutputSpec:
        thinking: Thinking = "may"
        if not self._thinks or prompt.rstrip().endswith(END_THINK):
            thinking = "never"
        elif prompt.rstrip().endswith(THINK):
            thinking = "begun"
        markers = [] if thinking == "never" else [THINK, END_THINK]
        markers += [self._format.opener, self._format.closer] if tool_use else []
        added = self._template.added_tokens
        marker_ids = {marker: added[marker] for marker in markers if marker in added}
        return OutputSpec(constraint, tool_use, self.tool_format, thinking, marker_ids)

    def _arrange(self, messages: list[Message], has_tools: bool) -> list[Message]:
        """Changed as little as the template needs, if any change helps."""
        options = [messages, *_rearrangements(messages, self._renders_system)]
        if len(options) == 1:
            return messages
        return next((option for option in options if self._shows(option, has_tools)), messages)

    def _shows(self, messages: list[Message], has_tools: bool) -> bool:
        """Whether the template takes roles in this order. Some pass over a message in silence."""
        outline = [message | {"content": f"probe_{n}_"} for n, message in enumerate(messages)]
        shown = set(re.findall("probe_[0-9]+_", self._probe(*outline, has_tools=has_tools)))
        return all(m["content"] in shown for m in outline if m["role"] in ("system", "user"))

    def _probe(self, *messages: Message, has_tools: bool = True) -> str:
        tools = [{"type": "function", "function": _TOOL}] if has_tools else None
        try:
            return _squeeze(self._template.render(list(messages), tools))
        except RequestError:
            return ""

    def _spell_out_tools(self, messages: list[Message], tools: list[Message]) -> list[Message]:
        functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self._format.write("FUNCTION", {"PARAMETER": "VALUE"})
        text, first = _INSTRUCTIONS.format(functions=functions, example=example), messages[0]
        if self._renders_system and first["role"] != "system":
            return [{"role": "system", "content": text}, *messages]
        return [first | {"content": f"{text}\n\n{first['content']}"}, *messages[1:]]

    def _spell_out_calls(self, messages: list[Message]) -> list[Message]:
        spelled = []
        for role, group in groupby(messages, lambda message: message["role"]):
            if role == "tool":  # One turn for them all, since some templates insist on alternation.
                results = (f"{_RESULT}\n{m['content']}\n{_END_RESULT}" for m in group)
                spelled.append({"role": "user", "content": "\n".join(results)})
                continue
            for message in map(dict, group):
                functions = [call["function"] for call in message.pop("tool_calls", ())]
                calls = [self._format.write(f["name"], f["arguments"]) for f in functions]
                text = "\n".join(filter(None, [message["content"], *calls]))
                spelled.append(message | {"content": text})
        return spelled


def with_thinking_switch(variables: dict[str, Any], effort: str | None) -> dict[str, Any]:
    """The effort under every name that templates know, since each passes over the others'."""
    if effort is None:
        return variables
    switches = ("enable_thinking", "thinking")
    is_on = next((variables[name] for name in switches if name in variables), effort != "none")
    levels = {"reasoning_effort": effort} if bool(is_on) == (effort != "none") else {}
    budget = {} if is_on else {"thinking_budget": 0}
    return dict.fromkeys(switches, is_on) | levels | budget | variables


def _order_results(messages: list[Message]) -> list[Message]:
    """In the order of their calls, which is all that most prompts have to pair them by."""
    ordered: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        calls = ordered[-1].get("tool_calls", ()) if is_result and ordered else ()
        places = {call["id"]: place for place, call in enumerate(calls)}
        ordered += sorted(group, key=lambda m: places.get(m.get("tool_call_id"), len(calls)))
    return ordered


def _escape_tags(result: Message) -> Message:
    """So that a result cannot end itself and forge another."""
    text = result["content"]
    for tag in (_RESULT, _END_RESULT):
        text = text.replace(tag[:-1], f"&lt;{tag[1:-1]}")
    return result | {"content": text}


def _split_calls(message: Message) -> list[Message]:
    return [message | {"tool_calls": [call]} for call in message.get("tool_calls", ())] or [message]


def _squeeze(text: str) -> str:
    return "".join(text.split())


def _rearrangements(messages: list[Message], has_system_role: bool) -> Iterator[list[Message]]:
    """For templates that want one system message, and then roles that alternate.

    Each goes further than the last. A chat that is in order has none.
    """
    is_in_order = has_system_role and messages[-1]["role"] != "system"
    for step in (_one_system_message, _no_neighbours, _user_first):
        if (changed := step(messages)) != messages:
            is_in_order = False
            yield (messages := changed)
    # Some templates show the system message only as a part of a user's turn.
    if not is_in_order and (changed := _no_system_message(messages)) != messages:
        yield changed


def _one_system_message(messages: list[Message]) -> list[Message]:
    system = [message for message in messages if message["role"] == "system"]
    others = [message for message in messages if message["role"] != "system"]
    return [_merge(system), *others] if system else others


def _no_neighbours(messages: list[Message]) -> list[Message]:
    merged: list[Message] = []
    for role, group in groupby(messages, lambda message: message["role"]):
        neighbours = list(group)
        merged += neighbours if role == "tool" else [_merge(neighbours)]
    return merged


def _user_first(messages: list[Message]) -> list[Message]:
    """Many chats open with the assistant's greeting."""
    at = int(messages[0]["role"] == "system")
    if [message["role"] for message in messages[at : at + 1]] != ["assistant"]:
        return messages
    return [*messages[:at], {"role": "user", "content": ""}, *messages[at:]]


def _no_system_message(messages: list[Message]) -> list[Message]:
    return _no_neighbours([m | {"role": "user"} if m["role"] == "system" else m for m in messages])


def _merge(messages: list[Message]) -> Message:
    merged = dict(messages[0])
    for key in ("content", "reasoning", "reasoning_content"):
        if texts := [message[key] for message in messages if message.get(key)]:
            merged[key] = "\n\n".join(texts)
    if calls := [call for message in messages for call in message.get("tool_calls", ())]:
        merged["tool_calls"] = calls
    return merged
