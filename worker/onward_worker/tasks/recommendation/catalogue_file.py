"""Reads a catalogue's items from JSON Lines or CSV, as programs and spreadsheets save them."""

import codecs
import csv
import io
import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, TextIO

from pydantic_core import from_json

from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import POINTER_FAULT, POINTER_START

MAX_ITEM_TOKENS = 64
MAX_ID_CHARACTERS = 1024
MAX_LINE_CHARACTERS = 1 << 17
_OPENING_LINES = 20
_NAMES = ("id", "tokens")
_NUMBERS = r"\s*+(?:-?+[0-9]{1,18}+(?:\.0)?+(?![-0-9])\s*+[,;]?+\s*+)*+"
_TOKEN_LIST = re.compile(rf"\[{_NUMBERS}\]|\({_NUMBERS}\)|{_NUMBERS}", re.ASCII)
_THOUSANDS = re.compile(r"[1-9][0-9]{0,2},[0-9]{3}")
_PUNCTUATION = bytes.maketrans(b"[](),;", b"      ")
_NOT_UTF8 = "it is not UTF-8; save the file as UTF-8 text"

Id = str | int
Item = tuple[int, Id, list[int]]
"""Its line, its id and its tokens."""


class CatalogueLineError(OnwardError):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line}: {fault}")
        self.line = line


_Unchecked = tuple[int, Any, Any] | CatalogueLineError


def read_items(path: Path, vocab_size: int) -> Iterator[Item | CatalogueLineError]:
    """Each line's item or its fault, up to a fault that leaves the rest in doubt."""
    with path.open("rb") as raw:
        is_utf16 = raw.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        file = io.TextIOWrapper(raw, "utf-16" if is_utf16 else "utf-8-sig", "surrogateescape")
        try:
            for row in _parse(_lines(file)):
                if isinstance(row, CatalogueLineError):
                    yield row
                    continue
                line, item_id, tokens = row
                fault = _id_fault(item_id) or _tokens_fault(tokens, vocab_size)
                yield CatalogueLineError(line, fault) if fault else row
        except CatalogueLineError as last:
            yield last


def _lines(file: TextIO) -> Iterator[str]:
    try:
        for line, text in enumerate(iter(lambda: file.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
            if len(text) > MAX_LINE_CHARACTERS:
                limit = f"{MAX_LINE_CHARACTERS:,} characters"
                raise CatalogueLineError(
                    line, f"it is over {limit}; put each item on a line of its own"
                )
            if "\0" in text:
                raise CatalogueLineError(line, _NOT_UTF8)
            yield text
    except UnicodeError as error:
        raise OnwardError(f"it is damaged: {error}") from None


def _parse(lines: Iterator[str]) -> Iterator[_Unchecked]:
    opening = list(islice(lines, _OPENING_LINES))
    start, lines = "".join(opening).lstrip(), chain(opening, lines)
    if start.startswith("{") or not start:
        return _json_rows(lines)
    for (line, text), delimiter in product(enumerate(opening, 1), ",;\t|"):
        names = [name.strip().lower() for name in next(csv.reader([text], **_dialect(delimiter)))]
        if set(_NAMES) <= set(names):
            return _csv_rows(lines, delimiter, line, names)
    if start.startswith(POINTER_START):
        raise OnwardError(f"it {POINTER_FAULT}")
    if start.startswith("["):
        raise OnwardError("it is a JSON array; JSON Lines has one object on each line")
    raise OnwardError("it begins with neither a JSON object nor a CSV header with id and tokens")


def _json_rows(lines: Iterable[str]) -> Iterator[_Unchecked]:
    for line, text in enumerate(lines, 1):
        if not (text := text.strip()):
            continue
        try:
            fields = from_json(text.encode(), cache_strings="keys")
        except UnicodeError:
            raise CatalogueLineError(line, _NOT_UTF8) from None
        except ValueError as error:
            cause = str(error).replace("line 1 column", "column")
            yield CatalogueLineError(line, f"it is not one JSON object: {cause}")
            continue
        if not isinstance(fields, dict):
            yield CatalogueLineError(line, "it is not a JSON object")
            continue
        if "id" not in fields or "tokens" not in fields:
            fields = {name.strip().lower(): value for name, value in fields.items()}
        yield line, fields.get("id"), _token_list(fields.get("tokens"))


def _csv_rows(
    lines: Iterable[str], delimiter: str, header_line: int, names: list[str]
) -> Iterator[_Unchecked]:
    if repeated := [name for name in _NAMES if names.count(name) > 1]:
        raise CatalogueLineError(header_line, f"two columns are named {repeated[0]}")
    id_column, tokens_column = map(names.index, _NAMES)
    width = max(index for index, name in enumerate(names, 1) if name)
    reader, last = csv.reader(lines, strict=True, **_dialect(delimiter)), 0
    try:
        for cells in reader:
            line, last = last + 1, reader.line_num
            cells += [""] * (width - len(cells))
            tokens = _token_list(cells[tokens_column])
            if line <= header_line:  # A title may stand above the header.
                if tokens and isinstance(tokens, list):
                    raise CatalogueLineError(line, f"it is above the header, on line {header_line}")
            elif len(cells) > width and "".join(cells[width:]).strip():
                advice = "quote the tokens, or separate them with spaces"
                yield CatalogueLineError(line, f"it has more cells than the header; {advice}")
            elif tokens or "".join(cells).strip():
                yield line, cells[id_column].strip(), tokens
    except csv.Error as error:
        raise CatalogueLineError(
            last + 1, f"it is not valid CSV; check its quotes ({error})"
        ) from None


def _dialect(delimiter: str) -> dict[str, Any]:
    return {"delimiter": delimiter, "skipinitialspace": True}


def _token_list(value: Any) -> list[int] | str:
    """From a list, or a text such as "[12, 840]" or "12 840". If it is neither, its text."""
    if isinstance(value, list):
        if set(map(type, value)) == {int}:
            return value
        value = ", ".join(map(str, value))
    text = "" if value is None else str(value).strip()
    if not _TOKEN_LIST.fullmatch(text) or _THOUSANDS.fullmatch(text):
        return text
    return list(map(int, text.replace(".0", "").encode().translate(_PUNCTUATION).split()))


def _id_fault(item_id: Any) -> str | None:
    if item_id is None or item_id == "":
        return "it has no id"
    if type(item_id) not in (str, int):
        return f"the id {item_id!r:.100} is neither a string nor an integer"
    if len(text := str(item_id)) > MAX_ID_CHARACTERS:
        return f"the id has over {MAX_ID_CHARACTERS} characters"
    if not text.isascii() and text.encode(errors="replace").decode() != text:
        return _NOT_UTF8
    return None


def _tokens_fault(tokens: list[int] | str, vocab_size: int) -> str | None:
    if isinstance(tokens, str):
        if _THOUSANDS.fullmatch(tokens):
            return f"{tokens} may be one token or two; write [{tokens}] for two"
        return f"tokens must be integers, such as [12, 840], not {tokens!r:.100}"
    if not tokens:
        return "it has no tokens"
    if len(tokens) > MAX_ITEM_TOKENS:
        return f"it has {len(tokens)} tokens; the limit is {MAX_ITEM_TOKENS}"
    for token in tokens:
        if not 0 <= token < vocab_size:
            return f"the token {token!r:.100} is outside the vocabulary, 0 to {vocab_size - 1}"
    return None
