"""A script's command line, its tables and its verdict."""

import functools
import signal
import sys
from collections import Counter
from collections.abc import Callable, Coroutine, Iterable, Sequence
from typing import Annotated, Any

import typer
import uvloop
from typer import Argument, Option

from onward_protocol.errors import OnwardError
from onward_protocol.runtime import process

Model = Annotated[str, Argument(help="A Hugging Face Hub name, or a folder.")]
ServeFlags = Annotated[list[str] | None, Argument(help="After --, flags for onward serve.")]
Seed = Annotated[int, Option(min=0, help="Fixes every random choice.")]

_PROBLEMS_SHOWN = 20


def run(script: Callable[..., Coroutine[Any, Any, list[str]]]) -> None:
    """Runs a script that returns the problems it found, and exits with status 1 on any."""

    @functools.wraps(script)
    def command(**options: Any) -> None:
        try:
            problems = Counter(uvloop.run(script(**options)))
        except OnwardError as error:
            process.report(error)
            sys.exit(1)
        for problem, count in problems.most_common(_PROBLEMS_SHOWN):
            print(f"FAILED: {problem}" + (f" ({count} times)" if count > 1 else ""))
        if problems:
            sys.exit(1)
        print("Passed.")

    # As after Ctrl-C, the script then stops the server that it started.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    app = typer.Typer(add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
    app.command()(command)
    app()


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Markdown, aligned so that it also reads in a terminal."""
    cells = [headings, *([_cell(value) for value in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(map(str.rjust, row, widths)) for row in cells)
    print("", *(f"| {line} |" for line in lines), "", sep="\n")


def _cell(value: object) -> str:
    return f"{value:,.2f}" if isinstance(value, float) else str(value)
