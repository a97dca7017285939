"""Compiles the kernels named on standard input into the cache, and acknowledges each."""

import importlib
import json
import signal
import sys

from setproctitle import setproctitle

from onward_worker.kernels.cpu.compiler import compile_kernel

if __name__ == "__main__":
    setproctitle("onward-compiler")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # If the worker is gone, go quietly.
    for order in sys.stdin:
        module, name, signature, folder = json.loads(order)
        compile_kernel(getattr(importlib.import_module(module), name), signature, folder)
        print(flush=True)
