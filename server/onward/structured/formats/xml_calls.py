"""The format of Qwen3-Coder and its successors, whose arguments are tags around raw values."""

from typing import Any

from onward.structured.formats.xml_grammar import ParameterRules
from onward.structured.formats.xml_values import END_PARAMETER, Parameters, ParameterType, quote
from onward.structured.lark import Lark, literal
from onward.structured.parts import CallCollector
from onward.structured.scanner import Scanner, Sink, Waits, discard
from onward.structured.tool_format import ToolFormat, ToolSpec

_VALUE_ENDS = (f"\n{END_PARAMETER}", END_PARAMETER)


class QwenXml(ToolFormat):
    """`<tool_call><function=f><parameter=x>1</parameter></function></tool_call>`"""

    body_opener = "<function="

    def write_body(self, name: str, arguments: dict[str, Any]) -> str:
        parameters = "".join(_write_parameter(key, value) for key, value in arguments.items())
        return f"<function={name}>\n{parameters}</function>"

    def read_body(
        self, scanner: Scanner, functions: dict[str, ToolSpec], calls: CallCollector
    ) -> Waits[bool]:
        if not (yield from scanner.take(self.body_opener)):
            return False
        name, end = yield from _read_name(scanner)
        if end != ">" or name not in functions:
            return False
        if (yield from scanner.spaces(discard)) != "<":  # The text may only mention the tag.
            return False
        parameters, arguments, comma = Parameters(functions[name].parameters), calls.begin(name), ""
        arguments("{")
        tags = ("<parameter=", "</function>", self.closer)
        while (tag := (yield from scanner.until(tags, discard))) == "<parameter=":
            key, _ = yield from _read_name(scanner)
            arguments(f"{comma}{quote(key)}: ")
            yield from scanner.take("\n")
            yield from _read_value(scanner, parameters.named(key), arguments)
            comma = ", "
        if tag:  # Arguments that were cut short must not pass for complete ones.
            arguments("}")
        return True

    def body_rule(self, lark: Lark, function: ToolSpec, schema: dict[str, Any]) -> str:
        start, parameters = literal(f"{function.name}>\n"), ParameterRules(lark, function, schema)
        return lark.rule(f"{start} {parameters.rule()} {literal('</function>')}")


def _write_parameter(key: str, value: Any) -> str:
    text = value if isinstance(value, str) else quote(value)
    return f"<parameter={key}>\n{text}\n{END_PARAMETER}\n"


def _read_name(scanner: Scanner) -> Waits[tuple[str, str]]:
    name: list[str] = []
    end = yield from scanner.until((">", "\n"), name.append)
    return "".join(name), end


def _read_value(scanner: Scanner, value: ParameterType, arguments: Sink) -> Waits[None]:
    if value.types == {"string"}:  # It can be streamed.
        arguments('"')
        yield from scanner.until(_VALUE_ENDS, lambda text: arguments(quote(text)[1:-1]))
        arguments('"')
        return
    pieces: list[str] = []
    end = yield from scanner.until(_VALUE_ENDS, pieces.append)
    if end == END_PARAMETER and value.is_open_json("".join(pieces)):  # A string in it has the tag.
        pieces.append(end)
        yield from scanner.until(_VALUE_ENDS[:1], pieces.append)
    arguments(value.as_json("".join(pieces)))
