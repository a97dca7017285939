"""Runs a file of requests, or what an earlier run has left of it."""

import asyncio
import hashlib
import os
import sqlite3
import sys
from contextlib import closing, suppress
from pathlib import Path

from tqdm import tqdm

from onward.endpoints.base import Failure
from onward.engine.budget import Reservation
from onward.errors import UnavailableError, printable
from onward.generation.served_model import ServedModel
from onward.offline.batch_input import BatchQueue, Line, read_lines
from onward.offline.batch_output import ResultWriter, open_results
from onward.offline.runtime import for_each, loaded_model
from onward.options import ModelOptions
from onward.replicas.catalogue import catalogue_version
from onward_protocol.errors import OnwardError
from onward_protocol.hub.file_watch import FileWatch
from onward_protocol.hub.fingerprint import fingerprint
from onward_protocol.hub.model_files import ModelFiles

_FAILURES_SHOWN = 20
_MODEL_FILES = ("*.safetensors", "*config.json", "tokenizer.json", "chat_template.*")
_FURTHER_FILES = (
    *("added_tokens.json", "special_tokens_map.json", "modules.json"),
    *("[0-9]_*/*.json", "[0-9]_*/*.safetensors"),
    *("pytorch_model*.bin", "[0-9]_*/pytorch_model*.bin"),
)


def run_batch(options: ModelOptions, source: Path, target: Path) -> None:
    """Raises OnwardError, once the other lines are done, if any line has failed."""
    try:
        if source.exists() and target.exists() and source.samefile(target):
            raise OnwardError(f"the output, {target}, is the input file")
        with closing(BatchQueue()) as queue:
            _fill(queue, source, options)
            watch = FileWatch()
            with open_results(target, queue.claim, _model_version(options, watch)) as results:
                failed = _BatchRun(queue, results, watch).finish(options)
    except OSError as error:
        raise OnwardError(f"cannot use {error.filename or target}: {error.strerror}") from None
    except sqlite3.OperationalError as error:
        raise OnwardError(f"cannot keep a temporary copy of {source}: {error}") from None
    if failed:
        raise OnwardError(f"{failed} of {queue.total} requests failed; {target} has every result")
    _say(f"{target} has all {queue.total} answers")


def _fill(queue: BatchQueue, source: Path, options: ModelOptions) -> None:
    for line, fault in read_lines(source, options):
        queue.add(line, fault)
    if not queue.waiting:
        first = next(queue.refusals(), None)
        cause = f"; {_describe(*first)}" if first else ""
        raise OnwardError(f"{source} holds no valid request{cause}")


def _model_version(options: ModelOptions, watch: FileWatch | None = None) -> str:
    """Behind the same names, a model may have been trained again, or a file edited.

    The part before the dash, from samples of the files, is all that older outputs have.
    """
    paths, commit, watch = [], "", watch or FileWatch()
    files = None
    with suppress(OnwardError):  # Loading the model will say why.
        files = ModelFiles(options.model, options.revision)
    if files and files.gguf:
        ModelFiles(options.model, pin=files.pin, watch=watch)
    elif (folder := Path(options.model)).is_dir():
        paths = [path for pattern in _MODEL_FILES for path in folder.resolve().glob(pattern)]
        for pattern in (*_MODEL_FILES, *_FURTHER_FILES):
            for path in folder.glob(pattern):
                if path.suffix != ".bin" or not any(path.parent.glob("model*.safetensors*")):
                    watch.add(f"{path.relative_to(folder)} of the model", path)
    elif files:
        commit = files.folder.name
    if options.chat_template and os.path.isfile(options.chat_template):  # noqa: PTH113
        paths.append(Path(options.chat_template).resolve())
    items = catalogue_version(options.catalogue) if options.catalogue else ""
    whole = hashlib.sha256("".join(file.digest for file in watch.digests()).encode()).hexdigest()
    return f"{commit[:16]}{fingerprint(paths)[:16]}{items[:16]}-{whole[:16]}"


class _BatchRun:
    def __init__(self, queue: BatchQueue, results: ResultWriter, watch: FileWatch) -> None:
        self._queue, self._results, self._watch, self._failed = queue, results, watch, 0

    def finish(self, options: ModelOptions) -> int:
        """Returns how many lines failed."""
        for line, failure in self._queue.refusals():
            self._fail(line, failure)
        if earlier := self._queue.total - self._queue.waiting - self._failed:
            _say(f"keeping {earlier} answers from an earlier run")
        if self._queue.waiting:
            asyncio.run(self._run_lines(options))
        return self._failed

    async def _run_lines(self, options: ModelOptions) -> None:
        async def run_line(line: Line) -> None:
            try:
                self._results.add(line, await _response_body(model, line))
            except UnavailableError:
                raise  # No later line could succeed.
            except OnwardError as error:
                self._fail(line, Failure.of(error))
            bar.update()

        total, interval = self._queue.total, 0.2 if sys.stderr.isatty() else 10
        done = total - self._queue.waiting
        async with loaded_model(options) as model:
            self._watch.digests()  # Raises unless what has loaded is what the version names.
            with tqdm(total=total, initial=done, unit="request", mininterval=interval) as bar:
                await for_each(model, self._queue.requests(), run_line)

    def _fail(self, line: Line, failure: Failure) -> None:
        self._results.add_failure(line, failure)
        self._failed += 1
        if self._failed <= _FAILURES_SHOWN:
            _say(_describe(line, failure))
        elif self._failed == _FAILURES_SHOWN + 1:
            _say("further failures are only in the output")


async def _response_body(model: ServedModel, line: Line) -> bytes:
    endpoint, body = line.request()
    reply = await endpoint.prepare(model, body, "")
    return b"".join([chunk async for chunk in reply.chunks(Reservation())])


def _describe(line: Line, failure: Failure) -> str:
    return f"line {line.number}: {printable(failure.message)}"


def _say(message: str) -> None:
    tqdm.write(f"onward: {message}", sys.stderr)
