"""Checks onward with tools that others wrote. docs/bench.md describes each check."""

import signal
import sys
from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from checks import harness, load, packaging
from engines.base import Setup
from typer import Option

from onward_protocol.errors import OnwardError
from onward_protocol.model_files import ModelFiles
from onward_protocol.process import report

CHECKS = {"lm-eval": harness.check, "guidellm": load.check, "install": packaging.check}
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_FOLDER = Path.home() / ".cache" / "onward" / "checks"

Name = StrEnum("Name", list(CHECKS))


def check(
    name: Name,
    tools_dir: Annotated[Path, Option(help="Holds the tools and logs.")] = DEFAULT_FOLDER,
) -> None:
    """Run one check. The status is 1 if onward disagrees with the reference."""
    setup = Setup(tools_dir.resolve(), ModelFiles(MODEL))
    setup.folder.mkdir(parents=True, exist_ok=True)
    with TemporaryDirectory(dir=setup.folder) as scratch:
        verdicts = CHECKS[name](setup, Path(scratch))
    print("||onward|Reference||\n|---|--:|--:|---|")
    for what, ours, theirs, agrees in verdicts:
        print(f"|{what}|{ours}|{theirs}|{'agrees' if agrees else 'DIFFERS'}|")
    if not all(verdict.agrees for verdict in verdicts):
        raise typer.Exit(1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped.
    try:
        typer.run(check)
    except OnwardError as error:
        report(error)
        sys.exit(1)
