"""The format of Qwen3-Coder and its successors, whose arguments are tags around raw values."""

import json
from typing import Any

from onward.errors import RequestError
from onward.text.answer.parts import Calls
from onward.text.answer.scanner import Scanner, Sink, Waits, discard
from onward.text.answer.tool_format import Function, ToolFormat
from onward.text.grammar.lark import Lark, literal
from onward.text.grammar.schemas import ANNOTATIONS, json_type, property_schema, types_of

_VALUE_ENDS = ("\n</parameter>", "</parameter>")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}  # As templates write them.
_LIST_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


class QwenXml(ToolFormat):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`"""

    names = ("qwen3_xml", "qwen3_coder")
    body_opener = "<function="

    def write_body(self, name: str, arguments: dict[str, Any]) -> str:
        parameters = "".join(_write_parameter(key, value) for key, value in arguments.items())
        return f"<function={name}>\n{parameters}</function>"

    def read_body(
        self, scanner: Scanner, functions: dict[str, Function], calls: Calls
    ) -> Waits[bool]:
        if not (yield from scanner.take(self.body_opener)):
            return False
        name, end = yield from _read_name(scanner)
        if end != ">" or name not in functions:
            return False
        schema, arguments, comma = functions[name].parameters, calls.begin(name), ""
        arguments("{")
        tags = ("<parameter=", "</function>", self.closer)
        while (tag := (yield from scanner.until(tags, discard))) == "<parameter=":
            key, _ = yield from _read_name(scanner)
            arguments(f"{comma}{_quote(key)}: ")
            yield from scanner.take("\n")
            yield from _read_value(scanner, _properties(schema).get(key), schema, arguments)
            comma = ", "
        if tag:  # Arguments that were cut short must not pass for complete ones.
            arguments("}")
        return True

    def body_rule(self, lark: Lark, function: Function) -> str:
        schema, rules = function.parameters, [literal(f"{function.name}>\n")]
        if function.strict and (others := schema.keys() - _LIST_KEYWORDS - ANNOTATIONS):
            message = f"this model's calls cannot follow {min(others)} at the top of a schema"
            raise RequestError(f"function {function.name}: {message}", "tools")
        required = dict.fromkeys(schema.get("required", []), True)
        properties = {key: _properties(schema).get(key) for key in _properties(schema) | required}
        raw_value = lark.through("</parameter>") + ' "\\n"'
        for key, value in properties.items():
            if ">" in key or "\n" in key:
                message = f"this model cannot write the parameter name {key!r}"
                raise RequestError(f"function {function.name}: {message}", "tools")
            if words := _words(value):
                rule = " | ".join(literal(_write_parameter(key, word)) for word in words)
            elif _is_free_text(value):
                rule = literal(f"<parameter={key}>\n") + raw_value
            else:
                rule = literal(f"<parameter={key}>\n")
                rule += lark.arguments(property_schema(schema, key), function.name, function.strict)
                rule += " " + literal("\n</parameter>\n")
            rules.append(f"({rule})" if key in required else f"({rule})?")
        if not properties and not function.strict and schema.get("additionalProperties"):
            rules.append(rf"(/<parameter=[^>\n]+>\n/ {raw_value})*")
        return lark.rule(" ".join([*rules, literal("</function>")]))


def _write_parameter(key: str, value: Any) -> str:
    return (
        f"<parameter={key}>\n{value if isinstance(value, str) else _quote(value)}\n</parameter>\n"
    )


def _read_name(scanner: Scanner) -> Waits[tuple[str, str]]:
    name: list[str] = []
    end = yield from scanner.until((">", "\n"), name.append)
    return "".join(name), end


def _read_value(scanner: Scanner, schema: Any, root: Any, arguments: Sink) -> Waits[None]:
    """Only the schema can tell whether `12` is a string."""
    if _is_free_text(schema) or _words(schema):
        arguments('"')
        yield from scanner.until(_VALUE_ENDS, lambda text: arguments(_quote(text)[1:-1]))
        arguments('"')
        return
    pieces: list[str] = []
    yield from scanner.until(_VALUE_ENDS[:1], pieces.append)  # A JSON string may hold the tag.
    text, types = "".join(pieces), types_of(schema, root)
    as_json = _PYTHON_WORDS.get(text.strip(), text.strip())
    found = json_type(as_json)
    arguments(as_json if found and (found in types or "string" not in types) else _quote(text))


def _properties(schema: dict[str, Any]) -> dict[str, Any]:
    return properties if isinstance(properties := schema.get("properties"), dict) else {}


def _is_free_text(schema: Any) -> bool:
    return _keywords(schema) == {"type": "string"}


def _words(schema: Any) -> list[str]:
    """The strings to choose from, if that is all that the schema says."""
    match _keywords(schema):
        case {"enum": list(words), **rest} if rest in ({}, {"type": "string"}):
            plain = all(isinstance(word, str) and "</parameter>" not in word for word in words)
            return words if plain else []
    return []


def _keywords(schema: Any) -> dict[str, Any]:
    return {k: schema[k] for k in schema.keys() - ANNOTATIONS} if isinstance(schema, dict) else {}


def _quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
