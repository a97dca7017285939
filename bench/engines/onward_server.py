"""onward, from the environment that runs the comparison."""

import sys
from importlib.metadata import version
from pathlib import Path

from engines.base import HttpEngine


class Onward(HttpEngine):
    def install(self) -> str:
        self.setup.checkpoint()
        return version("onward")

    def command(self) -> list[str]:
        program = Path(sys.executable).with_name("onward")
        return [str(program), "serve", self.setup.model.name, "--dtype", self.format]
