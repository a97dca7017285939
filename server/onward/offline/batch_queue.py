"""A batch's lines, in a temporary database on disk, so that memory does not grow with them."""

import sqlite3
from collections.abc import Iterator

from pydantic_core import from_json, to_json

from onward.endpoints.base import Failure
from onward.errors import RequestError
from onward.offline.batch_input import Line


class BatchQueue:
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
        """Takes out a request that already has its answer. False if there is no such request."""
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
