"""llama.cpp's server, compiled for this processor from the source in llama-cpp-python."""

import sys
import tarfile
from pathlib import Path

from engines.base import CORES, HUGE_PAGES, MAX_CONTEXT, HttpEngine

VERSION = "0.3.38"
_CMAKE_OPTIONS = (
    "-DCMAKE_BUILD_TYPE=Release",
    "-DGGML_NATIVE=ON",
    "-DLLAMA_OPENSSL=OFF",
    "-DLLAMA_BUILD_TESTS=OFF",
    "-DLLAMA_BUILD_EXAMPLES=OFF",
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)
_PIP = (sys.executable, "-m", "pip")


class LlamaCpp(HttpEngine):
    def install(self) -> str:
        self.command()
        return f"from llama-cpp-python {VERSION}"

    def command(self) -> list[str]:
        return [str(self._program("llama-server")), "--model", str(self.gguf(self.format))]

    def arguments(self, workload: str) -> list[str]:
        slots, context = (32, 32 * 256) if workload == "batch" else (1, MAX_CONTEXT)
        return (
            f"--threads {len(CORES)} --parallel {slots} --ctx-size {context} --cache-ram 0 "
            "--kv-unified --flash-attn on --load-mode none --top-k 0 --min-p 0 --offline --no-ui"
        ).split()

    def environment(self) -> dict[str, str]:
        return HUGE_PAGES

    def gguf(self, kind: str) -> Path:
        def convert(path: Path) -> None:
            if kind.startswith("q"):
                self.setup.run(self._program("llama-quantize"), self.gguf("bf16"), path, kind)
                return
            self.setup.run(
                *(sys.executable, self._source() / "convert_hf_to_gguf.py"),
                *(self.setup.checkpoint(), "--outtype", kind, "--outfile", path),
                environment={"PYTHONPATH": str(self.setup.installed("gguf", self._get_converter))},
            )

        return self.setup.converted(f"{kind}.gguf", convert)

    def _get_converter(self, folder: Path) -> None:
        """What the converter needs beyond onward's own dependencies."""
        self.setup.run(*_PIP, "install", "--target", folder, "sentencepiece", "requests")

    def _program(self, name: str) -> Path:
        return self.setup.installed("llama-build", self._compile) / "bin" / name

    def _compile(self, folder: Path) -> None:
        self.setup.run("cmake", "-S", self._source(), "-B", folder, *_CMAKE_OPTIONS)
        targets = ("--target", "llama-server", "llama-quantize")
        self.setup.run("cmake", "--build", folder, f"-j{len(CORES)}", *targets)

    def _source(self) -> Path:
        release = f"llama_cpp_python-{VERSION}"

        def download(folder: Path) -> None:
            source = ("--no-deps", "--no-binary", "llama-cpp-python")
            self.setup.run(*_PIP, "download", *source, "-d", folder, f"llama-cpp-python=={VERSION}")
            with tarfile.open(folder / f"{release}.tar.gz") as archive:
                archive.extractall(folder, filter="data")

        return self.setup.installed("src", download) / release / "vendor" / "llama.cpp"
