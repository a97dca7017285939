"""The grammar of an XML call's parameters, in which every value is read back as it was meant."""

from typing import Any

from onward.errors import RequestError
from onward.structured.formats.xml_values import (
    END_PARAMETER,
    PYTHON_WORDS,
    Parameters,
    ParameterType,
    quote,
)
from onward.structured.json_schema.document import Schema
from onward.structured.json_schema.pruning import DEFINITIONS
from onward.structured.lark import ANY_TEXT, Lark, literal
from onward.structured.tool_format import ToolSpec

_END = literal(f"\n{END_PARAMETER}\n")
_SPACES = r"[ \t\r\n]*"
_ANY_BYTES = r"(~/[^\s\S]/)"
"""Unlike any text, this shows at once that its complement is empty. The proof can be too costly."""
_NUMBER = r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?"
_READ_AS = {
    "null": f"/(null|None){_SPACES}/",
    "boolean": f"/([tT]rue|[fF]alse){_SPACES}/",
    # If a string could go on past the newline, the greedy lexer would never end the number.
    "number": f'/{_NUMBER}/ (/{_SPACES}/ | "\\n" {_ANY_BYTES})',
    "array": f'"[" {_ANY_BYTES}',
    "object": f'"{{" {_ANY_BYTES}',
}
"""A string cannot be spelled so, where the parameter may also have that type."""


class ParameterRules:
    def __init__(self, lark: Lark, function: ToolSpec, enforced: Schema) -> None:
        self._lark, self._name, self._root = lark, function.name, enforced
        self._parameters = Parameters(function.parameters)

    def rule(self) -> str:
        return self._lark.rule(" | ".join(map(self._object, self._branches(self._root))))

    def _branches(self, schema: Any) -> list[Schema]:
        if not isinstance(schema, dict):
            return [{}] if schema else []
        if "$ref" in schema:
            return self._branches(self._root["$defs"][schema["$ref"].removeprefix(DEFINITIONS)])
        options = schema.get("anyOf")
        return [branch for o in options for branch in self._branches(o)] if options else [schema]

    def _object(self, schema: Schema) -> str:
        required = schema.get("required", [])
        rules = {
            key: self._listed(key, value)
            for key, value in schema.get("properties", {}).items()
            if value is not False
        }
        optional = [key for key in rules if key not in required]
        least = max(schema.get("minProperties", 0) - len(required), 0)
        most = schema["maxProperties"] - len(required) if "maxProperties" in schema else None

        def sequence(sure: list[str], maybe: list[str]) -> str:
            kept = {*required, *sure, *maybe}
            return " ".join(rule + "?" * (k in maybe) for k, rule in rules.items() if k in kept)

        # With optional properties, these limits ask for at least one of them, or allow at most one.
        options = [] if least and optional else [sequence([], optional if most is None else [])]
        if most != 0 and (least or most):
            for at, key in enumerate(optional):
                options.append(sequence([key], [] if most else optional[at + 1 :]))
        listed = " | ".join(option or '""' for option in options)
        if most == 0 or not (others := self._unlisted(schema)):
            return f"({listed})"
        return f"({listed}) ({others}){{{0 if optional else least},{most or ''}}}"

    def _listed(self, key: str, schema: Any) -> str:
        if ">" in key or "\n" in key:
            message = f"this model cannot write the parameter name {key!r}"
            raise RequestError(f"function {self._name}: {message}", "tools")
        start = literal(f"<parameter={key}>\n")
        return self._lark.rule(f"{start} {self._value(schema, self._parameters.named(key))}")

    def _unlisted(self, schema: Schema) -> str:
        """The patterns of a rewritten schema do not overlap, and leave it no other properties."""
        names = [r"/[^>\n]+/", *(f"~{literal(key)}" for key in schema.get("properties", ()) if key)]
        kinds = {f"/{p[1:-1]}/": value for p, value in schema.get("patternProperties", {}).items()}
        rules = []
        for pattern, value in (kinds or {ANY_TEXT: schema["additionalProperties"]}).items():
            if value is not False:
                start = self._lexeme(f'"<parameter=" ({" & ".join([*names, pattern])}) ">\\n"')
                rules.append(f"{start} {self._value(value, self._parameters.named(None))}")
        return " | ".join(rules)

    def _value(self, schema: Any, reader: ParameterType) -> str:
        """With the tag that ends it."""
        options = []
        for branch in self._branches(schema):
            if "enum" in branch:
                texts = [text for value in branch["enum"] for text in _spellings(value)]
                options += [literal(f"{text}\n{END_PARAMETER}\n") for text in texts]
            elif branch in ({}, {"type": "string"}) and reader.types == {"string"}:
                options.append(f'{self._lark.through(END_PARAMETER)} "\\n"')
            elif branch.get("type", "string") == "string":
                options.append(self._lexeme(f"({_raw_text(branch, reader)}) {_END}"))
            else:
                whole = branch | {"$defs": self._root["$defs"]} if "$defs" in self._root else branch
                options.append(f"{self._lark.arguments(whole, self._name)} {_END}")
        if not options:
            message = f"this model cannot write a value that holds {END_PARAMETER}"
            raise RequestError(f"function {self._name}: {message}", "tools")
        return f"({' | '.join(options)})"

    def _lexeme(self, body: str) -> str:
        """A lazy rule is one regex, and so may use & and ~."""
        return self._lark.rule(body, "[lazy]")


def _spellings(value: Any) -> list[str]:
    if isinstance(value, str):
        return [] if END_PARAMETER in value else [value]
    text = quote(value)
    return [text, PYTHON_WORDS[text]] if text in PYTHON_WORDS else [text]


def _raw_text(schema: Schema, reader: ParameterType) -> str:
    """A schema with no type takes any text, whatever it is read as."""
    limits = [f"~({_ANY_BYTES} {literal(END_PARAMETER)} {_ANY_BYTES})"]
    least, most = schema.get("minLength", 0), schema.get("maxLength", "")
    limits.append(f"/(?s:.){{{least},{most}}}/")
    parts = [schema, *schema.get("allOf", ())]
    limits += [f"/{part['pattern'][1:-1]}/" for part in parts if "pattern" in part]
    if schema and (others := [regex for name, regex in _READ_AS.items() if name in reader.types]):
        limits.append(f"~(/{_SPACES}/ ({' | '.join(others)}))")
    return " & ".join(limits)
