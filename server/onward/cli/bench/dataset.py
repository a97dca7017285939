"""Reads the prompts of a load test from a file: lines of text, JSON, JSON Lines or CSV."""

import csv
import json
import re
from collections.abc import Collection, Iterator
from io import TextIOWrapper
from itertools import chain, islice, product
from pathlib import Path
from typing import Any, TextIO

from onward.cli.bench.prompts import Messages, Prompt
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import POINTER_FAULT, POINTER_START

MAX_RECORD_LENGTH = 16_000_000

_SHAREGPT = "conversations"
_FIELDS = ("prompt", "messages", _SHAREGPT, "conversation")
"""Of several, the first counts."""
_OTHER_NAMES = ("question", "query", "instruction", "input", "context", "text")
"""For the prompt. Several are ambiguous."""
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= {"human": "user", "observation": "tool", "function": "tool"}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model", "function_call"), "assistant")
_DELIMITERS = ",;\t|"
_NO_DELIMITER = "\0"
_HEADER_LINES = 20
_CHUNK = 1 << 16
_MESSAGE = rf'\{{\s*"(?:role"\s*:\s*"(?i:{"|".join(_ROLES)})|content|from|value)"'
_OUTER_ARRAY = re.compile(rf"\s*\[(?!\s*{_MESSAGE})")
"""As opposed to the messages of one conversation."""
_LOOKS_LIKE_JSON = re.compile(rf'\[\s*(?:$|\{{)|\{{(?:$|.*"(?:{"|".join(_FIELDS)})"\s*:)')


class _DatasetLineError(Exception):
    def __init__(self, line: int, fault: str) -> None:
        super().__init__(f"line {line} {fault}")


def read_prompts(path: Path, count: int) -> list[Prompt]:
    """The first `count`. The rest of the file is not read."""
    readers = dict.fromkeys((".json", ".jsonl", ".ndjson"), _json) | {".csv": _csv, ".tsv": _csv}
    try:
        with path.open("rb") as raw, TextIOWrapper(raw, "utf-8-sig") as file:
            if raw.peek().startswith(POINTER_START.encode()):
                raise OnwardError(f"{path} {POINTER_FAULT}")
            prompts = list(islice(readers.get(path.suffix.lower(), _text)(file), count))
    except UnicodeDecodeError:
        raise OnwardError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except OSError as error:
        raise OnwardError(f"cannot read {path}: {error.strerror}") from None
    except _DatasetLineError as error:
        raise OnwardError(f"{path}, {error}") from None
    if not prompts:
        raise OnwardError(f"{path} holds no prompts")
    return prompts


def _lines(file: TextIO) -> Iterator[str]:
    for number, line in enumerate(iter(lambda: file.readline(MAX_RECORD_LENGTH + 1), ""), start=1):
        if len(line) > MAX_RECORD_LENGTH:
            raise _DatasetLineError(number, f"is longer than {MAX_RECORD_LENGTH:,} characters")
        if "\0" in line:
            raise _DatasetLineError(number, "holds a NUL character; save the file as UTF-8 text")
        yield line


def _text(file: TextIO) -> Iterator[Prompt]:
    filled = ((n, text) for n, line in enumerate(_lines(file), start=1) if (text := line.strip()))
    for number, first in islice(filled, 1):
        if _LOOKS_LIKE_JSON.match(first):
            raise _DatasetLineError(
                number, "looks like JSON; give the file a name that ends in .json"
            )
        if any(set(_names(first, delimiter)) & set(_FIELDS) for delimiter in _DELIMITERS):
            advice = "give the file a name that ends in .csv, or remove the line"
            raise _DatasetLineError(number, f"looks like the header of a table; {advice}")
        yield first
    yield from (text for _, text in filled)


def _csv(file: TextIO) -> Iterator[Prompt]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_LENGTH))
    lines = _lines(file)
    opening = list(islice(lines, _HEADER_LINES))
    if not "".join(opening).strip():
        return
    above, delimiter, names = _find_header(opening)
    field = _choose_field(names, above)
    if names.count(field) > 1:
        raise _DatasetLineError(above, f"has two columns named {field}")
    width = max(index for index, name in enumerate(names, start=1) if name)
    rows, column, line = chain(opening[above:], lines), names.index(field), above + 1
    reader = csv.reader(rows, delimiter=delimiter, skipinitialspace=True, strict=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and [cell.lower() for cell in cells] != names:
                if len(cells) < width or any(cells[width:]):
                    advice = f"put quotes around a cell that holds {delimiter!r} or a line break"
                    raise _DatasetLineError(
                        line, f"has {len(cells)} cells, and the header {width}; {advice}"
                    )
                # Within quotes, the spaces around a prompt are part of it.
                yield from _from_cell(cells[column] and row[column], field, line)
            line = above + reader.line_num + 1
    except csv.Error as error:
        raise _DatasetLineError(line, f"is not valid CSV; check its quotes ({error})") from None


def _find_header(opening: list[str]) -> tuple[int, str, list[str]]:
    """Its line, the delimiter and the columns' names. A title may stand above it."""
    filled = [(number, line) for number, line in enumerate(opening, start=1) if line.strip()]
    # With one column, a comma in a row is part of its prompt.
    for (number, line), delimiter in product(filled, _NO_DELIMITER + _DELIMITERS):
        known = _FIELDS + _OTHER_NAMES if number == filled[0][0] else _FIELDS
        if set(names := _names(line, delimiter)) & set(known):
            return number, delimiter, names
    number, line = filled[0]
    fault = f"is {line.strip()!r:.80}, not a header with a column named prompt"
    raise _DatasetLineError(number, f"{fault}; add one, or end the name of a plain list in .txt")


def _names(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line[:_CHUNK]], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]


def _from_cell(cell: str, field: str, line: int) -> Iterator[Prompt]:
    if field not in _FIELDS[1:]:
        return _prompt(cell, field, line)
    try:
        return _prompt(json.loads(cell), field, line)
    except (ValueError, RecursionError):
        raise _DatasetLineError(line, f"does not have JSON in its {field} column") from None


def _json(file: TextIO) -> Iterator[Prompt]:
    field = ""
    for line, entry in _json_values(file):
        if not isinstance(entry, dict):
            yield from _prompt(entry, "prompt", line)
            continue
        if isinstance(body := entry.get("body"), dict):  # A line of OpenAI's batch format.
            entry = body | entry
        fields = {key.strip().lower(): value for key, value in entry.items() if value is not None}
        if not field or fields.keys() & _FIELDS:
            field = _choose_field(fields, line)
        yield from _prompt(fields.get(field), field, line)


def _json_values(file: TextIO) -> Iterator[tuple[int, Any]]:
    """An array's elements, or values in a row, with their lines. ShareGPT is too large to load."""
    decoder, text, line = json.JSONDecoder(), file.read(_CHUNK), 1
    outer = _OUTER_ARRAY.match(text)
    gap = re.compile(r"[\s,]*(?:\]\s*\Z)?" if outer else r"\s*")
    counted, at = 0, outer.end() if outer else 0
    while True:
        start = gap.match(text, at).end()  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, at = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # It may only be incomplete.
            if (size := len(text) - start) > MAX_RECORD_LENGTH:
                limit = f"{MAX_RECORD_LENGTH:,} characters"
                raise _DatasetLineError(
                    line, f"is not valid JSON, or is longer than {limit}"
                ) from None
            if more := file.read(max(size, _CHUNK)):
                text, counted, at = text[start:] + more, 0, 0
            elif size:
                raise _DatasetLineError(
                    line, f"is not valid JSON: {error.msg.removesuffix(' at')}"
                ) from None
            else:
                return
        except (ValueError, RecursionError):
            raise _DatasetLineError(
                line, "is nested too deeply, or has too long a number"
            ) from None
        else:
            yield line, value


def _choose_field(names: Collection[str], line: int) -> str:
    known = [name for name in _FIELDS if name in names]
    others = [name for name in _OTHER_NAMES if name in names]
    if known or len(others) == 1:
        return (known or others)[0]
    if others:
        raise _DatasetLineError(line, f"has {' and '.join(others)}; name the one to send prompt")
    raise _DatasetLineError(
        line, f"has no prompt, messages or conversations, only {list(names)!r:.100}"
    )


def _prompt(value: Any, field: str, line: int) -> Iterator[Prompt]:
    if isinstance(value, str) and value and field not in _FIELDS[1:]:
        yield value
        return
    if not isinstance(value, list):
        kind = "a list of messages" if field in _FIELDS[1:] else "some text"
        raise _DatasetLineError(line, f"needs {kind} as its {field}, not {value!r:.40}")
    turns = (_message(each, line) for each in value)
    yield from _first_question(turns) if field == _SHAREGPT else [_up_to_answer([*turns], line)]


def _first_question(turns: Iterator[dict[str, Any]]) -> Iterator[Messages]:
    """As in other benchmarks. ShareGPT has many conversations in which no user speaks."""
    system = []
    for turn in turns:
        if turn["role"] == "system":
            system.append(turn)
        elif turn["role"] == "user" and turn.get("content"):
            yield [*system, turn]
            return


def _up_to_answer(messages: Messages, line: int) -> Messages:
    """The server is to write the last reply."""
    asking = [index for index, each in enumerate(messages) if each["role"] in ("user", "tool")]
    if not asking:
        raise _DatasetLineError(line, "has no message from a user")
    return messages[: asking[-1] + 1]


def _message(given: Any, line: int) -> dict[str, Any]:
    match given:
        case {"role": str(role)}:
            # Tables of messages, as on the hub, fill the fields that one lacks with nulls.
            fields = {key: value for key, value in given.items() if value is not None}
            return fields | {"role": _role(role, line)}
        case {"from": str(role), "value": str(text)}:
            return {"role": _role(role, line), "content": text}
    raise _DatasetLineError(
        line, f"has {given!r:.40}, not a message with role and content, or from and value"
    )


def _role(given: str, line: int) -> str:
    if role := _ROLES.get(given.strip().lower()):
        return role
    raise _DatasetLineError(
        line, f"has the unknown role {given!r:.40}; write system, user or assistant"
    )
