"""On PYTHONPATH, this logs each file in which a function runs, once SIGUSR1 has come."""

import os
import signal
import sys
import threading
from pathlib import Path

seen = set()
log = None


def note(frame, event, _):
    if log and event == "call" and (name := frame.f_code.co_filename) not in seen:
        seen.add(name)
        print(name, file=log, flush=True)


def begin(*_):
    global log
    log = Path(os.environ["TRACES"], str(os.getpid())).open("w")  # noqa: SIM115
    sys.setprofile(note)


threading.setprofile(note)
signal.signal(signal.SIGUSR1, begin)
