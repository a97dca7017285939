"""Runs a benchmark's function as a command."""

import signal
import sys
from collections.abc import Callable

import typer

from onward_protocol.errors import OnwardError
from onward_protocol.runtime.process import report


def run_command(command: Callable[..., None]) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that its servers are stopped.
    try:
        typer.run(command)
    except OnwardError as error:
        report(error)
        sys.exit(1)
