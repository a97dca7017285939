"""Functions, and a way to join the parts of an output, for the tests of tools."""

from onward.structured.parser import OutputParser
from onward.structured.tool_format import ToolSpec

WEATHER = ToolSpec(
    "get_weather",
    {
        "type": "object",
        "properties": {
            "city": {"type": "string", "description": "Its name"},
            "unit": {"type": "string", "enum": ["celsius", "fahrenheit"]},
            "days": {"type": "integer", "minimum": 1, "maximum": 9},
        },
        "required": ["city"],
    },
    strict=True,
)
PLAN = ToolSpec(
    "plan",
    {
        "type": "object",
        "properties": {
            "first step": {"$ref": "#/$defs/step"},
            "code": {"type": "string", "pattern": "^[0-9]{2}$"},
            "note": {"type": ["string", "null"], "maxLength": 3},
            "urgent": {"type": "boolean"},
        },
        "required": ["first step", "code", "note"],
        "$defs": {
            "step": {
                "type": "object",
                "properties": {"next": {"$ref": "#/$defs/step"}},
                "additionalProperties": False,
            }
        },
    },
    strict=True,
)
NOW = ToolSpec("now", {}, strict=True)
FUNCTIONS = [WEATHER, PLAN, NOW]


def parse(form, *pieces):
    """The reasoning, the content and each call's name and arguments, joined as a client does."""
    parser, reasoning, content, calls = OutputParser(form), "", "", []
    for parts in [*map(parser.add, pieces), parser.add("", last=True)]:
        reasoning, content = reasoning + parts.reasoning, content + parts.content
        for piece in parts.calls:
            assert bool(piece.id) == bool(piece.name) == (piece.index == len(calls))
            if piece.name:
                calls.append((piece.name, ""))
            calls[piece.index] = (calls[-1][0], calls[-1][1] + piece.arguments)
    return reasoning, content, calls
