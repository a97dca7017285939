"""onward, from the environment that runs the comparison."""

import sys
from importlib.metadata import version
from pathlib import Path

from engines.base import HttpEngine
from engines.llama_cpp import LlamaCpp


class Onward(HttpEngine):
    """Its format is a `--dtype`, or else the type of one of llama.cpp's quantized files."""

    def install(self) -> str:
        self.setup.checkpoint()
        self.command()
        return version("onward")

    def command(self) -> list[str]:
        serve = [str(Path(sys.executable).with_name("onward")), "serve"]
        if self.format.startswith("q"):
            return [*serve, str(LlamaCpp(self.setup, self.format).gguf(self.format))]
        return [*serve, self.setup.model.name, "--dtype", self.format]
