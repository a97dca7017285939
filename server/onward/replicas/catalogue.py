"""Holds a catalogue as it was at the start, so that an edit cannot make replicas disagree."""

import hashlib
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from io import BufferedReader
from pathlib import Path
from tempfile import TemporaryFile

from onward.replicas.replica import ReplicaConfig
from onward_protocol.errors import OnwardError


@contextmanager
def keep_catalogue(config: ReplicaConfig) -> Iterator[ReplicaConfig]:
    """The copy has no name, and so cannot outlive this process. A cluster's nodes cannot see it."""
    if (path := config.worker.catalogue) is None or config.ray_address:
        yield config
        return
    with ExitStack() as files:
        with _open(path) as original:
            copy, before = files.enter_context(TemporaryFile()), os.fstat(original.fileno())
            shutil.copyfileobj(original, copy)
            copy.flush()
            if os.fstat(original.fileno()).st_mtime_ns != before.st_mtime_ns:
                raise OnwardError(f"the catalogue {path} changed while it was loading: start again")
        worker = replace(config.worker, catalogue_copy=f"/proc/{os.getpid()}/fd/{copy.fileno()}")
        yield replace(config, worker=worker)


def catalogue_version(path: str) -> str:
    """Of every byte, since one item may be all that has changed."""
    with _open(path) as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def _open(path: str) -> Iterator[BufferedReader]:
    try:
        if not stat.S_ISREG(Path(path).stat().st_mode):
            raise OnwardError(f"cannot use the catalogue {path}: it is not a regular file")
        with Path(path).open("rb") as file:
            yield file
    except OSError as error:
        raise OnwardError(f"cannot read or copy the catalogue {path}: {error.strerror}") from None
