"""The form that an answer may take: all that its parser and its grammar depend on."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal

from onward.errors import RequestError
from onward.structured.tool_format import Function

MAX_CHARACTERS = 1 << 20
MAX_NESTING = 64

THINK, END_THINK, AFTER_THINKING = "<think>", "</think>", "\n\n"

Thinking = Literal["never", "may", "begun"]


@dataclass(frozen=True)
class Constraint:
    """What the content must match."""

    kind: Literal["json", "regex", "choice", "grammar"]
    value: Any
    param: str
    """The field of the request that it came from."""


@dataclass(frozen=True)
class ToolUse:
    functions: list[Function]
    """Those that may be called."""
    required: bool
    parallel: bool


@dataclass(frozen=True)
class OutputSpec:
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


def check_size(value: Any, param: str) -> None:
    """Raises RequestError if this JSON value is past a limit, without going through all of it."""
    level, size = [value], 0
    for _ in range(MAX_NESTING + 1):
        containers = [entry for entry in level if isinstance(entry, dict | list)]
        size += sum(map(len, containers))
        if not containers or size > MAX_CHARACTERS // 2:
            break
        level = [e for c in containers for e in (c.values() if isinstance(c, dict) else c)]
    else:
        raise RequestError(f"{param} is nested more than {MAX_NESTING} levels deep", param)
    if containers or len(json.dumps(value, ensure_ascii=False)) > MAX_CHARACTERS:
        raise RequestError(f"{param} is longer than {MAX_CHARACTERS} characters as JSON", param)
