"""The `onward` command."""

import functools
import gc
import logging
import os
import sys
from collections.abc import Callable
from dataclasses import is_dataclass
from inspect import Parameter, Signature, signature
from typing import Any

import typer

from onward.cli.bench.command import bench
from onward.cli.cache import cache
from onward.cli.offline import batch, chat, generate
from onward.cli.serve import serve
from onward.cli.worker import doctor, worker
from onward.inputs.auto_tokenizer import shut_out_torch
from onward_protocol.errors import OnwardError
from onward_protocol.runtime import logs, process


def _spread_groups(command: Callable[..., None]) -> Callable[..., None]:
    """A parameter whose type is a dataclass becomes a flag for each of its fields."""
    own = signature(command).parameters
    groups: dict[str, Any] = {n: p.annotation for n, p in own.items() if is_dataclass(p.annotation)}
    members = {name: signature(group).parameters for name, group in groups.items()}

    @functools.wraps(command)
    def run(**flags: Any) -> None:
        for name, group in groups.items():
            flags[name] = group(**{field: flags.pop(field) for field in members[name]})
        command(**flags)

    spread = [p for name in own for p in members.get(name, {name: own[name]}).values()]
    parameters = [p.replace(kind=Parameter.KEYWORD_ONLY) for p in spread]
    run.__signature__ = Signature(parameters)  # type: ignore[attr-defined]
    return run


app = typer.Typer(
    help="A fast inference server whose answers do not change with load.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,  # Its tables cut long flag names short.
    pretty_exceptions_enable=False,
)
for _command in (serve, generate, chat, batch, worker, doctor, bench, cache):
    app.command()(_spread_groups(_command))


def _require_utf8(arguments: list[str]) -> None:
    for argument in arguments:
        try:
            argument.encode()
        except UnicodeError:
            shown = os.fsencode(argument).decode(errors="backslashreplace")
            raise OnwardError(f"the argument {shown} is not valid UTF-8") from None


def _log_to_stderr() -> None:
    logs.discard_if_closed(logs.STDERR)
    handler, log = logging.StreamHandler(), logging.getLogger("onward")
    handler.setFormatter(logging.Formatter("onward: %(message)s"))
    log.addHandler(handler)
    log.setLevel(logging.INFO)


def main() -> None:
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # The cores are the worker's.
    shut_out_torch()
    try:
        _log_to_stderr()
        _require_utf8(sys.argv[1:])
        app()
    except OnwardError as error:
        process.report(error)
        sys.exit(1)
    finally:
        gc.freeze()  # Or Python would search all its objects for garbage, only to exit.
