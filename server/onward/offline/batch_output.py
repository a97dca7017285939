"""A file of results in OpenAI's batch format, which a later run can carry on."""

import fcntl
import os
import shutil
from codecs import BOM_UTF8
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import mkstemp
from typing import IO

from pydantic_core import from_json, to_json

from onward.endpoints.base import Failure
from onward.endpoints.schema import Json
from onward.offline.batch_input import ID_PREFIX, Line
from onward_protocol.errors import OnwardError

_OPENING = b'{"id":"' + ID_PREFIX.encode()


class ResultWriter:
    def __init__(self, file: IO[bytes], version: str) -> None:
        self._file, self._version = file, to_json(version)

    def add(self, line: Line, body: bytes) -> None:
        self._write(line, 200, body, None)

    def add_failure(self, line: Line, failure: Failure) -> None:
        body = failure.body()
        code = failure.code or body["error"]["type"]
        error = {"code": code, "message": failure.message, "line": line.number}
        self._write(line, failure.status, to_json(body), error)

    def _write(self, line: Line, status: int, body: bytes, error: object) -> None:
        name, custom_id = to_json(line.id), to_json(line.custom_id)
        response = b'{"status_code":%d,"request_id":%b,"body":%b}' % (status, name, body)
        parts = (name, custom_id, response, to_json(error), self._version)
        record = b'{"id":%b,"custom_id":%b,"response":%b,"error":%b,"model_version":%b}\n'
        self._file.write(record % parts)
        self._file.flush()


@contextmanager
def open_results(path: Path, claim: Callable[[str], bool], version: str) -> Iterator[ResultWriter]:
    """Keeps the file's successes, and drops its failures and a half-written last line.

    `claim` is given the id of each success. Unless it accepts them all, and all are from this
    `version` of the model, the file is left as it was. An earlier release wrote only the part
    of the version before its dash.
    """
    if path.exists() and not path.is_file():
        raise OnwardError(f"cannot write {path}: it is not a regular file")
    with ExitStack() as files:
        file: IO[bytes] = _locked(files.enter_context(path.open("a+b")), path)
        is_whole, versions = True, (version, version.partition("-")[0])
        for number, record in _records(file, path):
            if success := _success(record):
                if not claim(str(success.get("id"))):
                    raise _unrelated(path, number, "answers another request, or used another model")
                if "model_version" not in success:
                    raise _unrelated(path, number, "has no model_version")
                if success["model_version"] not in versions:
                    raise _unrelated(path, number, "was answered before the model's files changed")
            is_whole &= bool(success) and record.endswith(b"\n")
        if not is_whole:
            file = _keep_successes(file, path.resolve(), files)
        yield ResultWriter(file, version)


def _locked(file: IO[bytes], path: Path) -> IO[bytes]:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise OnwardError(f"another run is writing {path}") from None
    return file


def _records(file: IO[bytes], path: Path) -> Iterator[tuple[int, bytes]]:
    file.seek(0)
    if file.read(len(BOM_UTF8)) != BOM_UTF8:
        file.seek(0)
    # The opening is read alone, because an unrelated file may be one enormous line.
    for number, start in enumerate(iter(lambda: file.readline(len(_OPENING)), b""), start=1):
        if start.strip() and not _OPENING.startswith(start):
            raise _unrelated(path, number, "was not written by onward batch")
        yield number, start if start.endswith(b"\n") else start + file.readline()


def _success(record: bytes) -> Json | None:
    with suppress(ValueError):
        fields: Json = from_json(record)
        return None if fields.get("error") else fields
    return None


def _keep_successes(old: IO[bytes], path: Path, files: ExitStack) -> IO[bytes]:
    """The old file stays whole until the new one is."""
    descriptor, name = mkstemp(dir=path.parent, prefix=".onward-")
    files.callback(Path(name).unlink, missing_ok=True)
    new = files.enter_context(os.fdopen(descriptor, "wb"))
    successes = (record for _, record in _records(old, path) if _success(record))
    _locked(new, path).writelines(record.rstrip() + b"\n" for record in successes)
    new.flush()
    os.fsync(new)
    shutil.copymode(path, name)
    Path(name).replace(path)
    return new


def _unrelated(path: Path, number: int, reason: str) -> OnwardError:
    return OnwardError(f"line {number} of {path} {reason}; choose another output, or remove it")
