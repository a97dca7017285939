"""onward, from the environment that runs the comparison."""

import sys
from importlib.metadata import version
from pathlib import Path

from engines.base import HttpEngine
from engines.llama_cpp import LlamaCpp


class Onward(HttpEngine):
    """Its format is "auto", or else the type of one of llama.cpp's GGUF files."""

    def install(self) -> str:
        self.setup.checkpoint()
        self.command()
        return version("onward")

    def command(self) -> list[str]:
        program, model = Path(sys.executable).with_name("onward"), self.setup.model.name
        if self.format != "auto":
            model = str(LlamaCpp(self.setup, self.format).gguf(self.format))
        return [str(program), "serve", model]
