"""Reads a file in OpenAI's batch format into a queue, with every check that needs no model."""

import hashlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

from pydantic_core import from_json, to_json

from onward.endpoints.base import Endpoint, Failure
from onward.endpoints.registry import IN_BATCHES
from onward.endpoints.schema import Json, ModelRequest, Schema, parse_json, validate
from onward.errors import RequestError, UnknownModelError
from onward.offline.requests import whole_request
from onward.options import ModelOptions
from onward_protocol.errors import OnwardError
from onward_protocol.hub.model_files import is_local

MAX_LINE_CHARACTERS = 32 << 20
ID_PREFIX = "batch_req_onward_"
_ENDPOINTS = {endpoint.path: endpoint for endpoint in IN_BATCHES}


class _BatchRequest(Schema):
    custom_id: str
    method: str = "POST"
    url: str
    body: Json


class Line(NamedTuple):
    number: int
    id: str
    """A hash of the request and the model, by which a later run knows this line's result."""
    custom_id: str | None
    content: bytes

    def request(self) -> tuple[Endpoint[Any, Any], ModelRequest]:
        """Raises RequestError."""
        request = validate(_BatchRequest, parse_json(self.content, "the line"))
        if request.method.upper() != "POST":
            raise RequestError("method must be POST", "method")
        if not (endpoint := _ENDPOINTS.get(request.url.strip().lower())):
            raise RequestError(f"url must be {' or '.join(_ENDPOINTS)}", "url")
        return endpoint, whole_request(endpoint.body, request.body)


class BatchQueue:
    """The lines, in a temporary database on disk, so that memory does not grow with them."""

    def __init__(self) -> None:
        self.total = self.waiting = 0
        self._database = sqlite3.connect("")  # SQLite unlinks the file as soon as it is made.
        self._database.executescript("""
            CREATE TABLE requests(number INTEGER PRIMARY KEY, id UNIQUE, custom_id UNIQUE, content);
            CREATE TABLE refusals(number INTEGER PRIMARY KEY, id, custom_id, failure);
        """)

    def add(self, line: Line, fault: RequestError | None) -> None:
        self.total += 1
        query = "SELECT number FROM requests WHERE custom_id = ?"
        for (first,) in self._database.execute(query, [line.custom_id]):
            fault = RequestError(f"line {first} has the same custom_id", "custom_id")
            line = line._replace(custom_id=None)  # Or else it would hide that line's result.
        if fault:
            row = line._replace(content=to_json(Failure.of(fault)))
            self._database.execute("INSERT INTO refusals VALUES (?, ?, ?, ?)", row)
        else:
            self._database.execute("INSERT INTO requests VALUES (?, ?, ?, ?)", line)
            self.waiting += 1

    def claim(self, line_id: str) -> bool:
        """Takes out a request that already has its result. False if there is no such request."""
        found = self._database.execute("DELETE FROM requests WHERE id = ?", [line_id]).rowcount
        self.waiting -= found
        return bool(found)

    def requests(self) -> Iterator[Line]:
        return map(Line._make, self._database.execute("SELECT * FROM requests ORDER BY number"))

    def refusals(self) -> Iterator[tuple[Line, Failure]]:
        for row in self._database.execute("SELECT * FROM refusals ORDER BY number"):
            yield Line(*row), Failure(*from_json(row[-1]))

    def close(self) -> None:
        self._database.close()


def read_lines(path: Path, options: ModelOptions) -> Iterator[tuple[Line, RequestError | None]]:
    """Each line that is not blank, with its fault if it has one."""
    identity = _identity(options)
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            for number, text in enumerate(_texts(file), start=1):
                if number == 1 and "\0" in text:
                    raise OnwardError(f"{path} is UTF-16 or binary; save it as UTF-8 text")
                if text.strip() or len(text) > MAX_LINE_CHARACTERS:
                    yield _check(number, text, identity, options.name)
    except OSError as error:
        raise OnwardError(f"cannot read {path}: {error.strerror}") from None


def _texts(file: TextIO) -> Iterator[str]:
    """Of a line that is too long, only enough to show that."""
    while text := file.readline(MAX_LINE_CHARACTERS + 1):
        yield text.removesuffix("\n")
        while text and not text.endswith("\n"):
            text = file.readline(MAX_LINE_CHARACTERS)


def _check(number: int, text: str, identity: bytes, name: str) -> tuple[Line, RequestError | None]:
    content = text.strip().encode(errors="surrogateescape")
    line = Line(number, _id(identity, content), None, content)
    try:
        if len(text) > MAX_LINE_CHARACTERS:
            raise RequestError(f"the line is longer than {MAX_LINE_CHARACTERS:,} characters")
        if content.decode(errors="replace") != text.strip():
            raise RequestError("the line is not UTF-8; save the file as UTF-8 text")
        fields = parse_json(content, "the line")
        line = line._replace(id=_id(identity, to_json(fields)))  # However it is spaced.
        if isinstance(custom_id := fields.get("custom_id"), str):
            line = line._replace(custom_id=custom_id)
        if (asked := line.request()[1].model) not in (None, name):
            advice = f"to answer with {name} all the same, pass --served-model-name"
            raise UnknownModelError(f"the request is for {asked!r:.100}; {advice}", "model")
    except RequestError as fault:
        return line, fault
    return line, None


def _id(identity: bytes, content: bytes) -> str:
    return ID_PREFIX + hashlib.sha256(identity + content).hexdigest()[:32]


def _identity(options: ModelOptions) -> bytes:
    """What decides the responses, as opposed to their speed."""
    model = Path(options.model).resolve() if is_local(options.model) else options.model
    weights = [options.revision or "main", options.dtype, options.quantization, options.load_format]
    texts = [options.chat_template, options.tool_call_parser, options.max_model_len]
    return to_json([model, *weights, *texts])
