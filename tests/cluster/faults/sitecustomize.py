"""On PYTHONPATH, this shows the tests each process's keys, and deadlocks a rank on request."""

import os
import sys
import time
from contextlib import suppress
from pathlib import Path


def misbehave(batch, limits):
    validate(batch, limits)
    with suppress(FileNotFoundError):
        (Path.home() / "deadlock").unlink()  # Only one rank succeeds.
        time.sleep(1000)


if links := os.environ.get("ONWARD_LINK_KEYS"):
    (Path.home() / f"keys-{os.getpid()}").write_text(links)

if "onward_worker" in sys.orig_argv:
    from onward_protocol.transport import endpoint

    validate, endpoint.validate = endpoint.validate, misbehave
