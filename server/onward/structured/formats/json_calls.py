"""The formats whose calls are JSON objects."""

import json
import re
from typing import Any

from onward.structured.json_schema.rewriting import moved
from onward.structured.lark import Lark
from onward.structured.parts import CallCollector
from onward.structured.scanner import Scanner, Waits, discard
from onward.structured.tool_format import ToolFormat, ToolSpec

_HEAD = re.compile(
    r'\{\s*(?:"type"\s*:\s*"function"\s*,\s*)?'
    r'"name"\s*:\s*"([^"]*)"\s*,\s*"(?:arguments|parameters)"\s*:\s*\{'
)


class Hermes(ToolFormat):
    """`<tool_call>{"name": "f", "arguments": {"x": 1}}</tool_call>`"""

    arguments_key = "arguments"
    body_hint = '{"name":'

    def write_body(self, name: str, arguments: dict[str, Any]) -> str:
        return json.dumps({"name": name, self.arguments_key: arguments}, ensure_ascii=False)

    def read_body(
        self, scanner: Scanner, functions: dict[str, ToolSpec], calls: CallCollector
    ) -> Waits[bool]:
        if not (yield from scanner.take("{")):
            return False
        body = ["{"]
        if (yield from scanner.through_brace(body.append)) == "{":
            if (head := _HEAD.fullmatch("".join(body))) and head[1] in functions:
                arguments = calls.begin(head[1])
                arguments("{")
                yield from scanner.close_braces(1, arguments)
                yield from scanner.close_braces(1, discard)
                return True
            yield from scanner.close_braces(2, body.append)
        return _read_whole("".join(body), functions, calls)

    def body_rule(self, lark: Lark, function: ToolSpec, schema: dict[str, Any]) -> str:
        arguments = moved(schema, f"/properties/{self.arguments_key}")
        properties = {"name": {"const": function.name}, self.arguments_key: arguments}
        call = {"type": "object", "properties": properties, "required": list(properties)}
        return lark.arguments(call | {"additionalProperties": False}, function.name)


class Llama3(Hermes):
    """`{"name": "f", "parameters": {"x": 1}}`"""

    arguments_key = "parameters"
    body_hint = ""
    opener, closer, padding, separator = "<|python_tag|>", "", "", "; "
    bare = one_call_per_message = True


def _read_whole(body: str, functions: dict[str, ToolSpec], calls: CallCollector) -> bool:
    """Reads a call that cannot be streamed: its name comes last, or it has no arguments."""
    try:
        call = json.loads(body)
        name = call.pop("name")
        arguments = call.pop("arguments", call.pop("parameters", {}))
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        text = json.dumps(arguments, allow_nan=False)
        is_call = name in functions and isinstance(arguments, dict) and set(call) <= {"type"}
    except (ValueError, KeyError, TypeError, RecursionError):
        return False
    if is_call:
        calls.begin(name)(text)
    return is_call
