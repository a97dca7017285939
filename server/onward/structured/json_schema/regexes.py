"""Reads the regexes of JSON Schema, which are JavaScript's, and writes them in Rust's syntax."""

import re
import sys
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache

import regex

Ranges = tuple[tuple[int, int], ...]


class RegexError(Exception):
    """The message completes a sentence about the regex."""


@dataclass(frozen=True, eq=False)
class Chars:
    ranges: Ranges

    def __contains__(self, code: int) -> bool:
        return any(first <= code <= last for first, last in self.ranges)


@dataclass(frozen=True, eq=False)
class Alternation:
    options: tuple["Regex", ...]


@dataclass(frozen=True)
class Repeat:
    body: "Regex"
    least: int
    most: int | None


@dataclass(frozen=True, eq=False)
class Ahead:
    body: "Regex"
    negated: bool


@dataclass(frozen=True, eq=False)
class Behind:
    """Looks back at one character."""

    chars: Chars
    negated: bool


Node = Chars | Alternation | Repeat | Ahead | Behind
Regex = tuple[Node, ...]


def union(ranges: Iterable[tuple[int, int]]) -> Chars:
    merged: list[tuple[int, int]] = []
    for first, last in sorted(ranges):
        if merged and first <= merged[-1][1] + 1:
            merged[-1] = (merged[-1][0], max(last, merged[-1][1]))
        else:
            merged.append((first, last))
    return Chars(tuple(merged))


def _others(chars: Chars) -> Chars:
    ranges = union([*chars.ranges, (0xD800, 0xDFFF)]).ranges  # UTF-8 has no surrogates.
    firsts = [0, *(last + 1 for _, last in ranges)]
    lasts = [*(first - 1 for first, _ in ranges), sys.maxunicode]
    return Chars(tuple((a, b) for a, b in zip(firsts, lasts, strict=True) if a <= b))


def _spans(*spans: str) -> Chars:
    return union((ord(span[0]), ord(span[-1])) for span in spans)


ANY_CHAR = _others(Chars(()))
ANYTHING = Repeat((ANY_CHAR,), 0, None)
START, END = Behind(ANY_CHAR, negated=True), Ahead((ANY_CHAR,), negated=True)

_WORD = _spans("09", "AZ", "az", "_")
_SPACE = _spans("\t\r", "\u2000\u200a", *" \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff")
_CLASSES = {"d": _spans("09"), "w": _WORD, "s": _SPACE}
_CLASSES |= {name.upper(): _others(chars) for name, chars in _CLASSES.items()}
_DOT = _others(_spans(*"\n\r\u2028\u2029"))
_CONTROLS = dict(zip("tnvfrb", "\t\n\v\f\r\b", strict=True))
_ANCHORS: dict[str, Node] = {"^": START, r"\A": START, "$": END, r"\z": END, r"\Z": END}
_ANCHORS |= {
    name: Alternation(tuple((Behind(_WORD, a), Ahead((_WORD,), a != edge)) for a in (False, True)))
    for name, edge in {r"\b": True, r"\B": False}.items()
}
_HEX = "[0-9a-fA-F]"
_ANCHOR = re.compile(r"[$^]|\\[AzZbB]")
_GROUP = re.compile(r"\((?:\?(?:(<?[=!])|P?<\w+>|([imsux]*)([:)])))?")
_QUANTIFIER = re.compile(r"(?:([*+?])|\{(\d+|(?=,\d))(,?)(\d*)\})\??")
_PROPERTY = re.compile(r"\\[pP](?:\{[^}]*\}|\w)")
_POSIX_CLASS = re.compile(r"\[:[a-z]+:\]")
_CODE = re.compile(rf"\\(?:[ux]\{{{_HEX}+\}}|U{_HEX}{{8}}|u{_HEX}{{4}}|x{_HEX}{{2}})")
_OCTAL = re.compile(r"\\(0[0-7]{0,2})")
_LAYOUT = re.compile(r"(?:\s|#.*)*")
_FIRST_BRACKET = re.compile(r"\](?=\[\]|(?:\\.|[^][\\])*\])")
"""In `[^]]`, Python and Rust take it as a member. To JavaScript, `[^]` is any character."""
_SURROGATES = re.compile(rf"\\u([dD][89abAB]{_HEX}{{2}})\\u([dD][c-fC-F]{_HEX}{{2}})")


def parse(source: str) -> Regex:
    parser = _RegexParser(source)
    parsed = parser.choice("")
    if parser.at < len(source):
        raise RegexError("has a ) that closes nothing")
    return parsed


class _RegexParser:
    """Also takes what pydantic's users write for Python and Rust, such as `(?i)` and `\\A`."""

    def __init__(self, source: str) -> None:
        self.source, self.at = source, 0

    def choice(self, flags: str) -> Regex:
        options: list[list[Node]] = [[]]
        while self._next(flags) not in ("", ")"):
            if self._skip("|"):
                options.append([])
            elif not (group := self._take(_GROUP)):
                options[-1] += self._quantified((self._atom(flags),), flags)
            elif group[3] == ")":
                flags += group[2]
            else:
                body = self._group(group[1], flags + (group[2] or ""))
                options[-1] += self._quantified(body, flags)
        return (Alternation(tuple(map(tuple, options))),) if options[1:] else tuple(options[0])

    def _group(self, look: str | None, flags: str) -> Regex:
        body = self.choice(flags)
        if not self._skip(")"):
            raise RegexError("has an unclosed group")
        match look, body:
            case None, _:
                return body
            case "=" | "!", _:
                return (Ahead(body, look == "!"),)
            case _, (Chars() as chars,):
                return (Behind(chars, look == "<!"),)
        raise RegexError("looks behind by more than one character")

    def _quantified(self, body: Regex, flags: str) -> Regex:
        if not (self._next(flags) and (found := self._take(_QUANTIFIER))):
            return body
        sign, least, comma, most = found.groups()
        if sign:
            return (Repeat(body, int(sign == "+"), 1 if sign == "?" else None),)
        least = least or "0"
        if most and int(most) < int(least):
            raise RegexError(f"has the backward range {found[0]}")
        return (Repeat(body, int(least), int(most or least) if most or not comma else None),)

    def _atom(self, flags: str) -> Node:
        if anchor := self._take(_ANCHOR):
            return _ANCHORS[anchor[0]]
        if self._take(_QUANTIFIER):
            is_group = self.source.endswith("(?", 0, self.at)
            fault = "an unsupported kind of group" if is_group else "nothing to repeat"
            raise RegexError(f"has {fault} at character {self.at}")
        if self._skip("."):
            return ANY_CHAR if "s" in flags else _DOT
        bracketed = self._skip("[")
        negated = bracketed and self._skip("^")
        chars = union(self._class() if bracketed else self._char().ranges)
        if "i" in flags:
            swapped = (chr(c).swapcase() for c in range(0x530) if c in chars)
            chars = union(chars.ranges + _spans(*(c for c in swapped if len(c) == 1)).ranges)
        return _others(chars) if negated else _others(_others(chars))

    def _class(self) -> Iterator[tuple[int, int]]:
        if self._take(_FIRST_BRACKET):
            yield from _spans("]").ranges
        while not self._skip("]"):
            posix = self._take(_POSIX_CLASS)
            ranges = (_named(f"(?a)[{posix[0]}]") if posix else self._char()).ranges
            if not self.source.startswith("-]", self.at) and self._skip("-"):
                ranges += self._char().ranges
                if len(ranges) != 2 or any(first != last for first, last in ranges):
                    ranges += _spans("-").ranges  # As in [\w-.]
                elif ranges[0] > ranges[1]:
                    raise RegexError(f"has a backward range at character {self.at}")
                else:
                    ranges = ((ranges[0][0], ranges[1][0]),)
            yield from ranges

    def _char(self) -> Chars:
        if name := self._take(_PROPERTY):
            return _named(name[0])
        if pair := self._take(_SURROGATES):
            return _spans(bytes.fromhex(pair[1] + pair[2]).decode("utf-16-be"))
        if code := self._take(_CODE):
            if (number := int(code[0][2:].strip("{}"), 16)) > sys.maxunicode:
                raise RegexError(f"has the unknown character {code[0]}")
            return _spans(chr(number))
        if octal := self._take(_OCTAL):
            return _spans(chr(int(octal[1], 8)))
        escaped = self._skip("\\")
        if not (char := self.source[self.at : self.at + 1]):
            raise RegexError("ends too soon")
        self.at += 1
        if not escaped:
            return _spans(char)
        if char in "123456789kc":
            raise RegexError(f"has \\{char}, which cannot be enforced")
        return _CLASSES.get(char) or _spans(_CONTROLS.get(char, char))

    def _next(self, flags: str) -> str:
        """The next character, after the spaces and comments of a verbose pattern."""
        if "x" in flags:
            self._take(_LAYOUT)
        return self.source[self.at : self.at + 1]

    def _take(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        if found := pattern.match(self.source, self.at):
            self.at = found.end()
        return found

    def _skip(self, char: str) -> bool:
        found = self.source.startswith(char, self.at)
        self.at += found
        return found


@lru_cache(64)
def _named(name: str) -> Chars:
    everything = array("I", range(sys.maxunicode + 1)).tobytes().decode("utf-32", "surrogatepass")
    try:
        return union((run.start(), run.end() - 1) for run in regex.finditer(f"{name}+", everything))
    except regex.error as error:
        raise RegexError(f"has the unknown class {name}") from error


def nodes(parsed: Regex) -> Iterator[Node]:
    for node in parsed:
        yield node
        match node:
            case Alternation(options):
                for option in options:
                    yield from nodes(option)
            case Repeat(body) | Ahead(body):
                yield from nodes(body)
            case Behind(chars):
                yield chars


def is_plain(parsed: Regex) -> bool:
    """Whether it has no anchor and no look-around."""
    return not any(isinstance(node, Ahead | Behind) for node in nodes(parsed))


def whole_matches(parsed: Regex) -> list[Regex]:
    """A text contains a match if all of it matches one of these, which lack the outer anchors."""
    if parsed and isinstance(first := parsed[0], Alternation) and START in nodes((first,)):
        return [each for option in first.options for each in whole_matches(option + parsed[1:])]
    if parsed and isinstance(last := parsed[-1], Alternation) and END in nodes((last,)):
        return [each for option in last.options for each in whole_matches(parsed[:-1] + option)]
    parsed = parsed if parsed[:1] == (START,) else (ANYTHING, *parsed)
    parsed = parsed if parsed[-1] is END else (*parsed, ANYTHING)
    while parsed[:1] == (START,):
        parsed = parsed[1:]
    while parsed[-1:] == (END,):
        parsed = parsed[:-1]
    return [parsed]


def written(plain: Regex) -> str:
    return "".join(map(_written, plain))


def _written(node: Node) -> str:
    match node:
        case Chars(ANY_CHAR.ranges):
            return "(?s:.)"
        case Chars(ranges):
            if len(ranges) == 1 and ranges[0][0] == ranges[0][1]:
                return _escaped(ranges[0][0])
            spans = ("-".join(map(_escaped, sorted(set(span)))) for span in ranges)
            return f"[{''.join(spans)}]" if ranges else r"[^\s\S]"
        case Alternation(options):
            return f"({'|'.join(map(written, options))})"
        case Repeat(body, least, most):
            single = len(body) == 1 and not isinstance(body[0], Repeat)
            text = written(body) if single else f"({written(body)})"
            return f"{text}{{{least},{'' if most is None else most}}}"
    raise AssertionError(node)


def _escaped(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else f"\\x{{{code:x}}}"
