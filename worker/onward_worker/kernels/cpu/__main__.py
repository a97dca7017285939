"""Compiles the kernels named on standard input, and answers each with a line of hex."""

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
        module, name, signature = json.loads(order)
        kernel = getattr(importlib.import_module(module), name)
        print(compile_kernel(kernel, signature).hex(), flush=True)
