"""`onward batch`."""

import logging
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from onward.options import ModelOptions
from onward_protocol.runtime import logs


def batch(
    options: ModelOptions,
    requests: Annotated[Path, Argument(help="A request on each line, in OpenAI's batch format.")],
    output: Annotated[Path, Option("--output", "-o", help="For the results.", metavar="FILE")],
) -> None:
    """Answer a file of requests. Run it again to resume."""
    from onward.offline.batch import run_batch

    logs.protect(logs.STDERR)
    try:
        run_batch(options, requests, output)
    except KeyboardInterrupt:
        logging.getLogger("onward").info("interrupted; the same command resumes")
        raise
