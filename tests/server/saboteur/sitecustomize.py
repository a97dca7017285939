"""On PYTHONPATH, this makes a worker misbehave at certain tokens, or while a file exists."""

import os
import sys
import time
from pathlib import Path

CRASH, HANG_ONCE, SLOW = 40001, 40002, 40003


def misbehave(batch, limits):
    validate(batch, limits)
    if CRASH in batch.token_ids:
        os._exit(70)
    if HANG_ONCE in batch.token_ids and not (folder / "hung").exists():
        (folder / "hung").touch()
        time.sleep(1000)
    if SLOW in batch.token_ids:
        end = time.monotonic() + 5
        while time.monotonic() < end:
            pass


if "onward_worker" in sys.orig_argv:
    folder = Path(os.environ["SABOTAGE"])
    if (folder / "unstartable").exists():
        os._exit(71)
    from onward_protocol.transport import endpoint

    validate, endpoint.validate = endpoint.validate, misbehave
