"""Assembles a grammar from rules in Lark's syntax and from parts that a request supplied."""

import json
from dataclasses import dataclass
from typing import Any

from onward.errors import RequestError
from onward.structured.json_schema.rewriting import for_llguidance

ANY_TEXT = "/(?s:.*)/"

_WHITESPACE = r" |\n[ \t]{0,20}"
"""Enough to indent. Given no bound, a small model may write nothing else."""
_NO_FORCING = '%llguidance {"no_forcing": true}'
"""Or llguidance tokenizes text that must follow, and takes a control token's spelling for it."""


@dataclass(frozen=True)
class Part:
    """A grammar of its own, so that nothing in it can reach the rules around it."""

    definition: dict[str, Any]
    title: str
    param: str

    def refusal(self, cause: str) -> RequestError:
        return RequestError(f"{self.title}: {cause}", self.param)


class Lark:
    """Each method returns an expression to use in a rule."""

    def __init__(self, marker_ids: dict[str, int]) -> None:
        self.parts: list[Part] = []
        self._marker_ids = marker_ids
        self._rules: list[str] = []

    def rule(self, body: str, options: str = "") -> str:
        name = f"rule_{len(self._rules)}"
        self._rules.append(f"{name}{options}: {body}")
        return name

    def terminal(self, regex: str) -> str:
        """Unlike a rule, it may use & and ~."""
        name = f"TERMINAL_{len(self._rules)}"
        self._rules.append(f"{name}: {regex}")
        return name

    def marker(self, marker: str) -> str:
        """A marker's own token matches no text in llguidance, so it is named by its id."""
        token = self._marker_ids.get(marker)
        return literal(marker) if token is None else f"(<[{token}]> | {literal(marker)})"

    def through(self, marker: str, text: str = ANY_TEXT) -> str:
        """Text that ends at the first marker, whether that is spelled out or a token."""
        spelled = self.rule(f"{text} {literal(marker)}", "[lazy]")
        token = self._marker_ids.get(marker)
        return spelled if token is None else f"({text} <[{token}]> | {spelled})"

    def grammar(self, source: str, param: str) -> str:
        return self._part({"lark_grammar": source}, param, param)

    def json(self, schema: dict[str, Any], param: str) -> str:
        return self._part(_json_definition(schema), param, param)

    def arguments(self, schema: dict[str, Any], name: str) -> str:
        return self._part(_json_definition(schema), f"function {name}", "tools")

    def finish(self, start: str) -> str:
        top = {"lark_grammar": "\n".join([_NO_FORCING, f"start: {start}", *self._rules])}
        parts = [part.definition for part in self.parts]
        return json.dumps({"grammars": [top, *parts]}, ensure_ascii=False)

    def _part(self, definition: dict[str, Any], title: str, param: str) -> str:
        name = f"part_{len(self.parts)}"
        self.parts.append(Part(definition | {"name": name}, title, param))
        return f"@{name}"


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f") if text else ""


def _json_definition(rewritten: dict[str, Any]) -> dict[str, Any]:
    options = {"whitespace_pattern": _WHITESPACE}
    return {"json_schema": for_llguidance(rewritten) | {"x-guidance": options}}
