"""What the checks share: a tool in its own environment, a server, and a table of verdicts."""

import re
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from engines.base import Setup, spawn

from onward_protocol.errors import OnwardError

ROOT = Path(__file__).parents[2]
CONSTRAINTS = ROOT / "constraints.txt"
ONWARD = str(Path(sys.executable).with_name("onward"))


class Verdict(NamedTuple):
    name: str
    ours: object
    theirs: object
    agrees: bool


def equal(name: str, ours: object, theirs: object) -> Verdict:
    return Verdict(name, ours, theirs, ours == theirs)


def tool(setup: Setup, name: str, requirement: str) -> Path:
    """The program of this name, beside the torch and transformers that onward is tested with."""

    def install(folder: Path) -> None:
        pins = re.findall(r"^(?:torch|transformers)==.*", CONSTRAINTS.read_text(), re.MULTILINE)
        setup.run(sys.executable, "-m", "venv", folder)
        setup.run(folder / "bin" / "pip", "install", requirement, *pins)

    return setup.installed(name, install) / "bin" / name


@contextmanager
def serving(setup: Setup, *flags: str, program: str = ONWARD) -> Iterator[str]:
    """The URL of a server that is ready."""
    log = setup.folder / "server.log"
    with spawn([program, "serve", setup.model.name, "--port", "0", *flags], {}, log) as server:
        while not (ready := re.search(r"serving .+ at (\S+)/v1 ", log.read_text())):
            if server.poll() is not None:
                raise OnwardError(f"the server did not start; see {log}")
            time.sleep(0.1)
        yield ready[1]
