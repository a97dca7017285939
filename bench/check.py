"""Checks onward with tools that others wrote. docs/performance.md describes each check."""

from enum import StrEnum
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer
from checks import harness, load, packaging
from engines.base import Setup
from entry import run_command
from typer import Option

from onward_protocol.hub.model_files import ModelFiles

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
    run_command(check)
