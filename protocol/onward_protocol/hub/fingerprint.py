"""Tells one version of a model's files from another, without reading all the weights."""

import hashlib
import os
from collections.abc import Iterable
from pathlib import Path

_SAMPLES = 256
_SAMPLE_BYTES = 4096


def fingerprint(paths: Iterable[Path]) -> str:
    """The samples cover all of a file of up to a megabyte."""
    digest = hashlib.sha256()
    for path in sorted(paths):
        size = path.stat().st_size
        with path.open("rb") as file:
            for sample in range(_SAMPLES):
                digest.update(os.pread(file.fileno(), _SAMPLE_BYTES, size * sample // _SAMPLES))
    return digest.hexdigest()
