"""What a schema's keywords ask of a string."""

import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cache
from typing import NamedTuple

from onward.structured.json_schema.automata import Automaton
from onward.structured.json_schema.document import (
    Schema,
    SchemaDocument,
    UnenforceableError,
    compile_fault,
)
from onward.structured.json_schema.regexes import (
    ANY_CHAR,
    ANYTHING,
    END,
    START,
    Ahead,
    Alternation,
    Node,
    Regex,
    RegexError,
    Repeat,
    is_plain,
    parse,
    whole_matches,
    written,
)

_LEAP_YEAR = r"(\d\d(0[48]|[2468][048]|[13579][26])|(0[48]|[2468][048]|[13579][26])00)"
_YEAR = r"([1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])"
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_DATE = f"({_YEAR}-{_DAY}|{_LEAP_YEAR}-02-29)"
_MINUTE = r"([01]\d|2[0-3]):[0-5]\d"
_TIME = rf"{_MINUTE}:[0-5]\d(\.\d+)?([zZ]|[+-]{_MINUTE})"
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_LABEL = "[a-zA-Z0-9]([a-zA-Z0-9-]{0,61}[a-zA-Z0-9])?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]+"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_IPV4 = rf"({_OCTET}\.){{3}}{_OCTET}"
_HEX = "[0-9a-fA-F]"
_H16 = f"{_HEX}{{1,4}}"
_GROUPS = ["", *(f"({_H16}(:{_H16}){{0,{more}}})?" for more in range(7))]
_IPV6 = "|".join([f"({_H16}:){{7}}{_H16}", *(f"{_GROUPS[n]}::{_GROUPS[7 - n]}" for n in range(8))])
_UUID = f"{_HEX}{{8}}-{_HEX}{{4}}-%s{_HEX}{{3}}-%s{_HEX}{{3}}-{_HEX}{{12}}"
_URI_CHAR = rf"([\w.~!$&'()*+,;=%s-]|%%{_HEX}{{2}})"
_AUTHORITY = rf"({_URI_CHAR % ':'}*@)?({_URI_CHAR % ''}*|\[({_IPV6})\])(:\d*)?"
_PATH = f"(//{_AUTHORITY}(/{_URI_CHAR % ':@/'}*)?|/?({_URI_CHAR % ':@'}{_URI_CHAR % ':@/'}*)?)"
_BASE64 = "([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[tT]{_TIME}",
    "duration": rf"P((\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?|{_HOURS}|\d+W)",
    "email": rf"{_ATOM}(\.{_ATOM})*@{_LABEL}(\.{_LABEL})*",
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _IPV6,
    "uri": rf"[a-zA-Z][a-zA-Z0-9+.-]*:{_PATH}(\?{_URI_CHAR % ':@/?'}*)?(#{_URI_CHAR % ':@/?'}*)?",
    "uuid": _UUID % (_HEX, _HEX),
    **{f"uuid{version}": _UUID % (version, "[89abAB]") for version in range(1, 9)},
    "base64": _BASE64,
}
"""Any other format is an annotation."""
_MAX_LENGTH = 1 << 30
_SHORTER = (255, 64, 24)
"""Bounds on the length to try, where a pattern with the schema's own bound is too complex."""


class Pattern(NamedTuple):
    source: str
    place: str


class StringSet(NamedTuple):
    """The strings of these lengths that contain a match of each pattern."""

    patterns: tuple[Pattern, ...]
    least: int = 0
    most: int | None = None

    def shortened(self) -> Iterator["StringSet"]:
        yield self
        if self.most:
            yield from (self._replace(most=n) for n in _SHORTER if self.least <= n < self.most)


def without(source: str) -> str:
    """A pattern for the strings that do not match this one."""
    return rf"^(?![\s\S]*(?:{source}))"


def one_of(words: Iterable[str]) -> str:
    return f"^({'|'.join(map(re.escape, words))})$"


class Strings:
    def __init__(self, document: SchemaDocument, asserts_formats: bool) -> None:
        self._document, self._asserts_formats = document, asserts_formats
        self._automaton = cache(lambda source: Automaton((ANYTHING, *parse(source), ANYTHING)))

    def text(self, parts: Sequence[Schema], *, formats: bool = False) -> StringSet:
        """A format guides what is written, but by the standard it makes no value invalid."""
        document, patterns, formats = self._document, {}, formats or self._asserts_formats
        for part in parts:
            if source := document.get(part, "pattern", str):
                patterns[source] = document.place(part, "pattern")
            if formats and (source := _FORMATS.get(str(part.get("format")))):
                patterns[f"^({source})$"] = document.place(part, "format")
        least, most = document.bounds(parts, "minLength", "maxLength")
        return StringSet(tuple(map(Pattern._make, patterns.items())), least, most)

    def matches(self, pattern: Pattern, string: str) -> bool:
        with _blamed(pattern):
            return self._automaton(pattern.source).accepts(string)

    def admits(self, text: StringSet, string: str) -> bool:
        fits = text.least <= len(string) and (text.most is None or len(string) <= text.most)
        return fits and all(self.matches(pattern, string) for pattern in text.patterns)

    def is_empty(self, text: StringSet) -> bool:
        """True only where that can be shown."""
        if text.most is not None and text.least > text.most:
            return True
        try:
            fault = text.patterns and _fault(self._sources(text), text.least, text.most)
        except UnenforceableError:
            return False
        return str(fault).startswith("Unsatisfiable")

    def schema(self, parts: Sequence[Schema]) -> Schema | None:
        """None if no string fits. A format gives way to the keywords that it cannot go with."""
        bare = self.text(parts)
        if self.is_empty(bare):
            return None
        for text in (self.text(parts, formats=True), bare):
            sources = self._sources(text)
            for _, least, most in text.shortened():
                if not sources or not _fault(sources, least, most):
                    return _schema(sources, least, most)
        raise UnenforceableError(f"{bare.patterns[0].place} is too complex to enforce")

    def one_pattern(self, text: StringSet) -> str:
        """For the names of properties, which can have no other keyword."""
        is_simple = text == StringSet(text.patterns[:1])
        if is_simple and len(sources := self._sources(text)) == 1:
            return sources[0]
        if not text.patterns:
            return f"^{written((Repeat((ANY_CHAR,), text.least, text.most),))}$"
        with _blamed(text.patterns[0]):
            tests = [Ahead((ANYTHING, *parse(each.source)), False) for each in text.patterns]
            *longer, shortest = (Repeat((ANY_CHAR,), t.least, t.most) for t in text.shortened())
            for length in longer:
                with suppress(RegexError):
                    if (length.most or 0) <= _SHORTER[1]:
                        return _anchored(Automaton((*tests, length)).plain())
            return _anchored(Automaton((*tests, shortest)).plain())

    def _sources(self, text: StringSet) -> tuple[str, ...]:
        sources: list[str] = []
        for pattern in text.patterns:
            if isinstance(plain := _plain_or_error(pattern.source), RegexError):
                raise UnenforceableError(f"{pattern.place} {plain}")
            sources += plain
        return tuple(sources)


def forget_patterns() -> None:
    """A request's tools share the work on their patterns. It must not help the next request."""
    _plain_or_error.cache_clear()
    _fault.cache_clear()


@cache
def _plain_or_error(source: str) -> list[str] | RegexError:
    try:
        return _plain(source)
    except RegexError as error:
        return error


@cache
def _fault(sources: tuple[str, ...], least: int, most: int | None) -> str:
    return compile_fault(_schema(sources, least, most))


@contextmanager
def _blamed(pattern: Pattern) -> Iterator[None]:
    try:
        yield
    except RegexError as error:
        raise UnenforceableError(f"{pattern.place} {error}") from error


def _plain(source: str) -> list[str]:
    """Patterns without look-around that together ask what this one does."""
    options = whole_matches(parse(source))
    tests: list[Regex] = []
    if len(options) == 1:  # Apart, they make much smaller automata.
        [rest] = options
        while rest and isinstance(first := rest[0], Ahead) and first is not END:
            body = first.body[first.body[:1] == (START,) :]
            whole = body[:-1] if body[-1:] == (END,) else (*body, ANYTHING)
            tests.append((Ahead(_widened(first.body), True), ANYTHING) if first.negated else whole)
            rest = rest[1:]
        options = [rest]
    tests.append(options[0] if len(options) == 1 else (Alternation(tuple(options)),))
    return [_anchored(test if is_plain(test) else Automaton(test).plain()) for test in tests]


def _widened(parsed: Regex) -> Regex:
    """Matches as much or more, with a smaller automaton."""
    wider: list[Node] = []
    for node in parsed:
        match node:
            case Alternation(options):
                wider.append(Alternation(tuple(map(_widened, options))))
            case Repeat(body, least, most):
                wider.append(Repeat(_widened(body), least, None if (most or 0) > 40 else most))
            case _:
                wider.append(node)
    return tuple(wider)


def _anchored(plain: Regex) -> str:
    return f"^({written(plain)})$"


def _schema(sources: tuple[str, ...], least: int, most: int | None) -> Schema:
    schema: Schema = {"type": "string"}
    if least:
        schema["minLength"] = least
    if most is not None:
        schema["maxLength"] = min(most, _MAX_LENGTH)
    if sources:
        schema["pattern"] = sources[0]
    if sources[1:]:
        schema["allOf"] = [{"type": "string", "pattern": source} for source in sources[1:]]
    return schema
