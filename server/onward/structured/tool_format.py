"""How a family of models writes a call to a tool."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

from onward.structured.lark import Lark
from onward.structured.parts import CallCollector
from onward.structured.scanner import Scanner, Waits


@dataclass(frozen=True)
class ToolSpec:
    name: str
    parameters: dict[str, Any]
    """The JSON schema of its arguments."""
    strict: bool


class ToolFormat(ABC):
    """A call is an opener, a body and a closer. A format writes, reads and constrains the body."""

    opener = "<tool_call>"
    closer = "</tool_call>"
    padding = "\n"
    """Around the body."""
    separator = "\n"
    """Between calls."""
    bare = False
    """Whether the opener may be left out, at the start of the content or after another call."""
    body_opener = ""
    """A start of every body that opens a call even with no opener. `body_rule` leaves it out."""
    body_hint = ""
    """A start of a body that text may have too: with no opener, only a closer makes it a call."""
    one_call_per_message = False
    """Whether that is all that the models' templates take in a history."""

    def write(self, name: str, arguments: dict[str, Any]) -> str:
        body = self.write_body(name, arguments)
        return self.padding.join(["" if self.bare else self.opener, body, self.closer])

    @abstractmethod
    def write_body(self, name: str, arguments: dict[str, Any]) -> str: ...

    @abstractmethod
    def read_body(
        self, scanner: Scanner, functions: dict[str, ToolSpec], calls: CallCollector
    ) -> Waits[bool]:
        """Whether the text is a call."""

    @abstractmethod
    def body_rule(self, lark: Lark, function: ToolSpec, schema: dict[str, Any]) -> str:
        """`schema` is the one to enforce, in place of the function's own."""
